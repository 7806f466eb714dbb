"""Read other projects' pickles and ``torch.save`` files without running any code that they name.

A pickle is a program that calls whatever it imports. Here it imports nothing: the names of tensors, arrays
and plain containers lead to the functions below, and every other name to an inert ``Foreign`` record.
``torch.load`` cannot do that: even with ``safe_globals``, it refuses subclasses of list and dict.
"""

import io
import os
import pickle
from collections.abc import Callable, Iterable
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor
from torch.serialization import MAGIC_NUMBER, StorageType

from imoe.errors import UserError


class Foreign:
    """Stands for an object of a class, or the result of a function, that was never imported.

    Attributes:
        name: The dotted name of that class or function.
        args: What it would have been called with.
        state: What would have been set on it: usually a dict of attributes.
        contents: What would have been put into it, as a dict. A list's keys are positions.
    """

    name = ''
    args: tuple
    state: Any = None
    contents: dict

    def __new__(cls, *args: Any, **_: Any) -> 'Foreign':
        self = super().__new__(cls)
        self.args = args
        self.contents = {}
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.contents[key] = value

    def extend(self, values: Iterable) -> None:
        self.contents.update(enumerate(values, len(self.contents)))

    def __repr__(self) -> str:
        return f'<{self.name}>'


def read_pickle(path: str | os.PathLike) -> Any:
    """The content of a pickle, or of a ``torch.save`` file in either format.

    Tensors are on the CPU. Argparse namespaces and OmegaConf configs become plain dicts and lists, with
    interpolations left as text. Any other object becomes a ``Foreign``.
    """
    try:
        with open(path, 'rb') as file:
            zipped = file.read(4) == b'PK\x03\x04'
            file.seek(0)
            return _plain(_load_zip(path) if zipped else _load_stream(file), {})
    except OSError as error:
        raise UserError(f'Cannot read {path}: {error.strerror or error}.') from None
    except Exception as error:  # A damaged pickle can fail in any way.
        raise UserError(
            f'{path} is damaged, or not a pickle of plain data and tensors: {error!r:.200}'
        ) from None


class _Unpickler(pickle.Unpickler):
    """A storage is a flat tensor, whose bytes ``fetch(key, size)`` gives."""

    def __init__(self, file: IO[bytes], fetch: Callable[[str, int], Tensor] | None = None) -> None:
        super().__init__(file, encoding='latin1')  # As NumPy's arrays from Python 2 need.
        self._fetch = fetch
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace('numpy.core', 'numpy._core').replace('__builtin__', 'builtins')
        if function := _FUNCTIONS.get(f'{module}.{name}'):
            return lambda *args: function(*args)  # A pickle can set attributes on what it gets.
        return type('Foreign', (Foreign,), {'name': f'{module}.{name}'})

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] == 'module':
            return identity[1]
        _, kind, key, _, count, *view = identity
        if self._fetch is None or any(view):
            raise ValueError('a storage in an unknown form')
        dtype = StorageType(kind.name.rpartition('.')[2]).dtype
        if key not in self.storages:
            self.storages[key] = self._fetch(key, count * dtype.itemsize).view(dtype)
        return self.storages[key]


def _load_zip(path: str | os.PathLike) -> Any:
    def fetch(key: str, size: int) -> Tensor:
        return _fill(_allocate(key, size), io.BytesIO(archive.get_record(f'data/{key}')))

    archive = torch.PyTorchFileReader(os.fsencode(path))  # type: ignore[call-overload]
    if archive.has_record('byteorder') and archive.get_record('byteorder') != b'little':
        raise ValueError('it was saved on a big-endian machine')
    return _Unpickler(io.BytesIO(archive.get_record('data.pkl')), fetch).load()


def _load_stream(file: IO[bytes]) -> Any:
    """A plain pickle, or torch's older format: three pickles of heading, the content, keys and storages."""
    first = _Unpickler(file).load()
    if not (isinstance(first, int) and first == MAGIC_NUMBER):
        return first
    for _ in range(2):
        _Unpickler(file).load()
    unpickler = _Unpickler(file, _allocate)
    content = unpickler.load()
    for key in _Unpickler(file).load():
        file.read(8)  # The number of elements, again.
        _fill(unpickler.storages[key].view(torch.uint8), file)
    return content


def _allocate(key: str, size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device='cpu')


def _fill(target: Tensor, file: Any) -> Tensor:
    if len(target) and file.readinto(target.numpy().data) != len(target):
        raise EOFError('it ends in the middle of a tensor')
    return target


class _Dict(dict):
    """Unlike a dict, this takes the attributes that a state dict carries."""


class _Array(np.ndarray):
    def __setstate__(self, state: Any) -> None:
        *_, shape, dtype, fortran, data = state
        super().__setstate__((1, shape, _dtype(dtype), fortran, data))


def _dtype(record: Foreign) -> np.dtype:
    """Numbers and text only: the bytes of an array of objects would be taken for pointers."""
    dtype = np.dtype(str(record.args[0])).newbyteorder(record.state[1])
    if dtype.kind not in 'biufcSU':
        raise ValueError(f'an array of {dtype}')
    return dtype


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    '_codecs.encode': lambda text, _: text.encode('latin1'),
    'builtins.bytes': lambda: b'',
    'builtins.frozenset': frozenset,
    'builtins.set': set,
    'collections.OrderedDict': _Dict,
    'collections.defaultdict': lambda *_: _Dict(),
    'numpy._core.multiarray._reconstruct': lambda *_: _Array(0),
    'numpy._core.multiarray.scalar': lambda dtype, data: np.frombuffer(data, _dtype(dtype)).item(),
    'numpy._core.numeric._frombuffer': lambda data, dtype, shape, order: (
        np.frombuffer(data, _dtype(dtype)).reshape(shape, order=order).copy().view(_Array)
    ),
    'torch.Size': tuple,
    'torch._utils._rebuild_parameter': lambda tensor, *_: tensor,
    'torch._utils._rebuild_parameter_with_state': lambda tensor, *_: tensor,
    'torch._utils._rebuild_tensor_v2': lambda flat, start, shape, strides, *_: Tensor.as_strided(
        flat, shape, strides, start
    ),
    'torch.storage._load_from_bytes': lambda data: _load_stream(io.BytesIO(data)),
}


def _plain(value: Any, done: dict[int, Any]) -> Any:
    """``value`` without the wrappers of argparse and OmegaConf. What was shared stays shared."""
    if id(value) in done:
        return done[id(value)]
    result = value
    if isinstance(value, dict):
        result = done[id(value)] = {}
        result.update((key, _plain(item, done)) for key, item in value.items())
    elif isinstance(value, list):
        result = done[id(value)] = []
        result.extend(_plain(item, done) for item in value)
    elif isinstance(value, tuple):
        result = done[id(value)] = tuple(_plain(item, done) for item in value)
    elif isinstance(value, _Array):
        result = np.asarray(value)
    elif isinstance(value, Foreign) and isinstance(value.state, dict):
        if value.name == 'argparse.Namespace':
            result = _plain(value.state, done)
        elif value.name.startswith('omegaconf.'):
            result = _plain(value.state.get('_content', value.state.get('_val')), done)
    return result
