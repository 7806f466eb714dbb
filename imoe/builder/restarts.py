"""Tell a launch that has been restarted, or that Slurm has requeued, from a new one.

The count of restarts cannot: a launch that was refused a work directory is restarted too, and must be
refused again. So a run that does start leaves the identity of its launch behind.
"""

import os
import socket
from pathlib import Path

from imoe import storage
from imoe.checkpoint.folder import checkpoints
from imoe.signals import LAUNCH, SUBMISSION


def note_launch(work_dir: Path) -> None:
    if identities := _identities(with_slurm_job=True):
        with storage.atomic_write(work_dir / '.launch') as partial:
            partial.write_text('\n'.join(identities))


def is_restart(work_dir: Path) -> bool:
    """Whether this launch has saved here before. Until it has, it starts as its command says."""
    note = work_dir / '.launch'
    if not (note.is_file() and checkpoints(work_dir / 'checkpoints')):
        return False
    # Unless it was requeued, a job that comes here again is running a second command.
    requeued = os.environ.get('SLURM_RESTART_COUNT', '0') != '0'
    noted = note.read_text().splitlines()
    return any(identity in noted for identity in _identities(with_slurm_job=requeued))


def _identities(with_slurm_job: bool) -> list[str]:
    identities = [name for variable in (LAUNCH, SUBMISSION) if (name := os.environ.get(variable))]
    if os.environ.get('TORCHELASTIC_MAX_RESTARTS', '0') != '0':  # Under torchrun alone.
        log_folder = os.environ.get('TORCHELASTIC_ERROR_FILE', '').partition('attempt_')[0]  # A random name.
        identities.append(f'{socket.gethostname()} {os.getppid()} {log_folder}')
    if with_slurm_job and (job := os.environ.get('SLURM_JOB_ID')):
        identities.append(f'Slurm job {job}')
    return identities
