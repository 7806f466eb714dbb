"""The same program as ``imoe test``."""

import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])  # The checkout, so that imoe need not be installed.

from imoe.cli import main

if __name__ == '__main__':
    sys.exit(main(['test', *sys.argv[1:]]))
