"""Other projects' configs, translated into native ones."""

from imoe.compat.loading import load_config
from imoe.compat.translation import Translation, translate_file

__all__ = ['Translation', 'load_config', 'translate_file']
