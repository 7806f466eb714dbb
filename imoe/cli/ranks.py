"""Say a thing once, however many ranks run the command."""

import hashlib
import os
import sys
from pathlib import Path

REPORTED = 'IMOE_REPORTED'  # The launcher's folder, with an empty file for each message printed so far.


def is_first_rank() -> bool:
    return os.environ.get('RANK', '0') == '0'


def print_error(message: str) -> None:
    if folder := os.environ.get(REPORTED):
        try:
            Path(folder, hashlib.sha256(message.encode(errors='replace')).hexdigest()).touch(exist_ok=False)
        except FileExistsError:
            return
        except OSError:
            pass
    print(f'error: {message}', file=sys.stderr, flush=True)
