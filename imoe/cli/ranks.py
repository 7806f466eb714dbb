"""How the ranks of a launch behave: they say a thing once, and do not outlive their launcher."""

import hashlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

REPORTED = 'IMOE_REPORTED'  # The launcher's folder, with an empty file for each message printed so far.
LAUNCHER = 'IMOE_LAUNCHER'  # Its process id.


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


def stop_with_launcher() -> None:
    """A launcher that gets SIGKILL cannot pass it on, and its ranks would keep the work directory."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.05)  # A later signal would end a rank that the others have stopped already.
        os.kill(os.getpid(), signal.SIGTERM)

    if os.environ.get(LAUNCHER) == str(parent):
        threading.Thread(target=watch, daemon=True).start()
