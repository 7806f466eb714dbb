"""``python -m imoe.cli``, which is what the launcher starts on each rank."""

import os
import sys
import traceback

from imoe.cli import main
from imoe.cli.ranks import stop_with_launcher

if __name__ == '__main__':
    stop_with_launcher()
    try:
        status = main()
    except Exception:
        traceback.print_exc()
        status = 1
    if status in (1, 2) and 'RANK' in os.environ:
        # A background save may still wait for the other ranks, and an orderly exit would abort in it.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)
