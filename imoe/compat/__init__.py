"""Other projects' YAML configs, translated into native ones."""

from imoe.compat.translation import Translation, translate_file

__all__ = ['Translation', 'translate_file']
