"""A GPU played by the CPU. It notes what would make the host wait, and checks the use of the side stream."""

from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_READS = {
    *(aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal),
    *(aten.nonzero, aten.masked_select, aten.bincount, aten._unique2, aten.unique_consecutive),
}
_INDEXING = {aten.index, aten.index_put, aten.index_put_}
_HOST = torch.device('cpu')  # What a tensor on the host gives as its device. Only `is` tells it from others.


def on_device(value):
    return isinstance(value, Tensor) and hasattr(value.untyped_storage(), 'on_device')


def place(tensor):
    tensor.untyped_storage().on_device = True
    return tensor


def _record_stream(tensor, stream):
    tensor.untyped_storage().needs.discard('record_stream')


class Stream:
    """An event is the list of the copies that were queued before it."""

    def record_event(self):
        return list(self.copies)

    def wait_event(self, copies):
        for copy in copies:
            copy.untyped_storage().needs.discard('wait_event')


class Device:
    """Memory is on it if it was placed or sent there, or computed from any that is.

    Attributes:
        events: In order: ``'wait: ...'``, and ``'copy'`` or ``'side copy'`` for each tensor that is sent.
    """

    def __init__(self, monkeypatch):
        self.events, self.on_side = [], False
        self.side = Stream()
        monkeypatch.setattr('imoe.engine.prefetch._side_stream', lambda device: self.side)
        monkeypatch.setattr('torch.cuda.stream', self._using)
        monkeypatch.setattr('torch.cuda.current_stream', lambda device: Stream())
        monkeypatch.setattr(Tensor, 'record_stream', _record_stream)

    @contextmanager
    def _using(self, stream):
        self.on_side, self.side.copies = stream is self.side, []
        yield
        self.on_side = False

    @contextmanager
    def holding(self, model):
        for tensor in (*model.parameters(), *model.buffers()):
            place(tensor)
        with _Methods(self), _Operators(self):
            yield


class _Methods(TorchFunctionMode):
    """A ``torch.device`` as the target of ``to`` means the device, unless it is a host tensor's."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        device, kwargs, there = self.device, kwargs or {}, bool(args) and on_device(args[0])
        if there and func == Tensor.is_cpu.__get__:
            return False
        if func == Tensor.device.__get__ and not there:
            return _HOST
        target = args[1] if func is Tensor.to and len(args) > 1 else None
        if there and (func in (Tensor.cpu, Tensor.tolist, Tensor.numpy) or target == 'cpu'):
            device.events.append(f'wait: {func.__name__}')
            args = (args[0].clone(), *args[1:])
            del args[0].untyped_storage().on_device
        elif isinstance(target, torch.device) and target is not _HOST and not there:
            copy = place(func(*args, **kwargs).clone())
            if device.on_side:
                copy.untyped_storage().needs = {'wait_event', 'record_stream'}
                device.side.copies.append(copy)
            kind = 'side copy' if device.on_side else 'copy'
            device.events.append(kind if kwargs.get('non_blocking') else 'wait: blocking copy')
            return copy
        return func(*args, **kwargs)


class _Operators(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, op = func(*args, **kwargs or {}), func.overloadpacket
        if inputs := list(filter(on_device, tree_leaves((args, kwargs)))):
            assert not any(getattr(x.untyped_storage(), 'needs', None) for x in inputs), (
                f'{func} is too early'
            )
            masks = op in _INDEXING and any(i is not None and i.dtype == torch.bool for i in args[1])
            if masks or op in _READS:
                self.device.events.append(f'wait: {op.__name__}')
            for tensor in tree_leaves(result):
                if isinstance(tensor, Tensor):
                    place(tensor)
        return result
