"""``python -m imoe.cli``, which launchers can start where the ``imoe`` script is not on the path."""

import sys

from imoe.cli import main

if __name__ == '__main__':
    sys.exit(main())
