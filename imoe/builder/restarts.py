"""Tell ranks that torchrun has restarted from ranks that a user has launched.

The count of restarts cannot: a launch that was refused a work directory is restarted too, and must be
refused again. So a run that does start leaves the identity of its launch behind.
"""

import os
import socket
from pathlib import Path

from imoe.checkpoint.folder import checkpoints


def note_launch(work_dir: Path) -> None:
    if identity := _identity():
        (work_dir / '.launch').write_text(identity)


def is_restart(work_dir: Path) -> bool:
    """Whether this launch has saved here before. Until it has, it starts as its command says."""
    note = work_dir / '.launch'
    return note.is_file() and note.read_text() == _identity() and bool(checkpoints(work_dir / 'checkpoints'))


def _identity() -> str:
    """The machine, torchrun's process and its log folder, whose name is random. Empty without restarts."""
    if os.environ.get('TORCHELASTIC_MAX_RESTARTS', '0') == '0':
        return ''
    log_folder = os.environ.get('TORCHELASTIC_ERROR_FILE', '').partition('attempt_')[0]
    return f'{socket.gethostname()} {os.getppid()} {log_folder}'
