"""MMEngine projects: the translation of their configs, and adapters for their classes."""
