"""Other projects' YAML configs, translated into native ones."""
