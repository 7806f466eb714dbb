"""Finds the lines at which the host waits for the device, on a card and on the simulated device alike."""

import sys
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

WARNING = 'called a synchronizing CUDA operation'
_ROOT = Path(__file__).parents[2]


@contextmanager
def recording_syncs():
    """Yields a list that gains the place of each host sync, in any thread."""
    syncs = []
    show_other = warnings.showwarning

    def show(message, *details):
        if WARNING in str(message):
            syncs.append(_place())
        else:
            show_other(message, *details)

    def recorded(synchronize):
        def call(*args, **kwargs):
            before = len(syncs)
            synchronize(*args, **kwargs)
            if len(syncs) == before:  # torch warns of only some of them.
                syncs.append(_place())

        return call

    with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warnings.filterwarnings('always', WARNING)
        warnings.filterwarnings('ignore', 'Synchronization debug mode is a prototype')
        patch.setattr(warnings, 'showwarning', show)
        for owner in (torch.cuda, torch.cuda.Stream, torch.cuda.Event):
            patch.setattr(owner, 'synchronize', recorded(owner.synchronize))
        torch.cuda.set_sync_debug_mode('warn')
        try:
            yield syncs
        finally:
            torch.cuda.set_sync_debug_mode('default')


def _place():
    """The line that waits, and the project's nearest lines that led to it, innermost first."""
    frames = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = Path(frame.f_code.co_filename)
        if file == Path(__file__) or file.name == 'warnings.py':
            continue
        is_ours = file.is_relative_to(_ROOT / 'imoe') or file.is_relative_to(_ROOT / 'tests')
        if is_ours or not frames:
            name = file.relative_to(_ROOT) if is_ours else file
            frames.append(f'{name}:{line} {frame.f_code.co_name}')
    return ' < '.join(frames[:3])
