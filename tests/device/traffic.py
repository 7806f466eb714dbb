"""Watches the copies to the simulated device, and checks the use of the side stream that makes them early."""

from contextlib import contextmanager

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.device.syncs import recording_syncs


@contextmanager
def watching_traffic():
    """Yields a list that gains, in order, ``'copy'``, ``'side copy'`` and the place of each host sync.

    A side copy raises if it is used before its stream was waited for, or without ``record_stream``.
    """
    with recording_syncs() as events, pytest.MonkeyPatch.context() as patch, _Copies(events) as copies:
        # An event is the list of the side copies that were queued before it.
        patch.setattr(torch.cuda.Stream, 'record_event', lambda stream: list(copies.on_side))
        patch.setattr(torch.cuda.Stream, 'wait_event', lambda stream, event: _settle(event, 'wait_event'))
        patch.setattr(Tensor, 'record_stream', lambda copy, stream: _settle([copy], 'record_stream'))
        yield events


def _needs(tensor):
    return getattr(tensor.untyped_storage(), 'needs', set())


def _settle(copies, call):
    for copy in copies:
        _needs(copy).discard(call)


class _Copies(TorchDispatchMode):
    def __init__(self, events):
        super().__init__()
        self._events, self.on_side = events, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        for argument in tree_leaves((args, kwargs)):
            if isinstance(argument, Tensor) and _needs(argument):
                raise RuntimeError(f'{func} uses a side copy before {sorted(_needs(argument))}')
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten._to_copy.default and args[0].is_cpu and result.is_cuda:
            self._note(result)
        return result

    def _note(self, copy):
        if torch.cuda.current_stream() is torch.cuda.default_stream():
            self._events.append('copy')
            return
        self._events.append('side copy')
        copy.untyped_storage().needs = {'wait_event', 'record_stream'}
        self.on_side.append(copy)
