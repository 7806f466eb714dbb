"""Print an error once, however many ranks meet it."""

import hashlib
import os
import sys
from pathlib import Path

REPORTED = 'IMOE_REPORTED'  # The launcher's folder, with an empty file for each message printed so far.


def report(message: str) -> None:
    if folder := os.environ.get(REPORTED):
        try:
            Path(folder, hashlib.sha256(message.encode(errors='replace')).hexdigest()).touch(exist_ok=False)
        except FileExistsError:
            return
        except OSError:
            pass
    print(f'error: {message}', file=sys.stderr, flush=True)
