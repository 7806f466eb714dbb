"""Trees of plain data as JSON, with their tensors set apart under keys."""

import base64
import json
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from imoe.errors import ConfigError

TreePath = tuple[str | int, ...]

_DICTS: dict[str, Any] = {'dict': dict, 'OrderedDict': OrderedDict, 'Counter': Counter}
_SEQUENCES: dict[str, Any] = {'tuple': tuple, 'Size': torch.Size, 'set': set, 'frozenset': frozenset}
_NAMES = {kind: name for name, kind in {**_DICTS, **_SEQUENCES, 'deque': deque}.items()}
_DTYPES = {
    *('bool', 'uint8', 'uint16', 'uint32', 'uint64', 'int8', 'int16', 'int32', 'int64'),
    *('float8_e4m3fn', 'float8_e5m2', 'float16', 'bfloat16', 'float32', 'float64', 'complex64', 'complex128'),
}
_ACCEPTED = (
    'Accepted: None, bool, int, float, str, bytes, tensors, numpy arrays and scalars, and lists, tuples, '
    'sets, deques and dicts of these.'
)
_MAX_DEPTH = 100


def check_state(tree: Any, key: str) -> None:
    """Checks that a checkpoint can hold ``tree`` and give it back exactly. Needs no other rank.

    Args:
        tree: What a ``state_dict()`` returned.
        key: What to call the tree in an error.

    Raises:
        ConfigError: Names the path of the first value that cannot be stored.
    """
    encode(tree, key, {})


def describe(root: str, path: TreePath) -> str:
    """A path as it is written in Python."""
    return root + ''.join(f'[{step!r}]' for step in path)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix('torch.')


def encode(value: Any, root: str, tensors: dict[str, torch.Tensor], path: TreePath = ()) -> Any:
    """The JSON form of a tree called ``root``. Its tensors are added to ``tensors``, uncopied."""
    # Exact types only: a subclass would come back as its base class, and fail long after the save.
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {'type': 'float', 'value': repr(value)}
    if kind is bytes:
        return {'type': 'bytes', 'base64': base64.b64encode(value).decode()}
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested or dtype_name(value.dtype) not in _DTYPES:
            problem = (
                f'a checkpoint holds dense tensors of ordinary dtypes, not {value.layout} {value.dtype}.'
            )
            raise ConfigError(describe(root, path), problem)
        key = _key(root, path)
        tensors[key] = value
        return {'type': 'tensor', 'key': key}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in 'biufcmMSU':
        if kind is not np.ndarray:
            return {'type': 'scalar', 'dtype': value.dtype.str, 'hex': value.tobytes().hex()}
        key = _key(root, path)
        tensors[key] = torch.from_numpy(np.frombuffer(bytearray(value.tobytes()), np.uint8))
        return {'type': 'ndarray', 'dtype': value.dtype.str, 'shape': list(value.shape), 'key': key}
    if kind is not list and kind not in _NAMES:
        found = f'numpy data of dtype {value.dtype}' if kind is np.ndarray else f'a {kind.__name__}'
        raise ConfigError(describe(root, path), f'a checkpoint cannot hold {found}. {_ACCEPTED}')
    if len(path) > _MAX_DEPTH:
        raise ConfigError(describe(root, path[:3]), f'contains itself, or is over {_MAX_DEPTH} levels deep.')

    if isinstance(value, dict):
        for name in value:
            if type(name) not in (str, int):
                raise ConfigError(describe(root, path), f'has the key {name!r}. Accepted: str and int keys.')
        pairs = [[name, encode(item, root, tensors, (*path, name))] for name, item in value.items()]
        return {'type': _NAMES[kind], 'items': pairs}
    items = [encode(item, root, tensors, (*path, index)) for index, item in enumerate(value)]
    if kind is list:
        return items
    if kind in (set, frozenset):
        items.sort(key=json.dumps)  # Their order differs from process to process.
    return {'type': _NAMES[kind], 'items': items, **({'maxlen': value.maxlen} if kind is deque else {})}


def decode(
    node: Any,
    read: Callable[[str, TreePath], torch.Tensor],
    skip: Container[TreePath] = (),
    path: TreePath = (),
) -> Any:
    """The tree that ``node`` encodes, without the dict entries at ``skip``.

    ``read(key, path)`` supplies each tensor.
    """
    if isinstance(node, list):
        return [decode(item, read, skip, (*path, index)) for index, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    kind = node['type']
    if kind == 'float':
        return float(node['value'])
    if kind == 'bytes':
        return base64.b64decode(node['base64'])
    if kind == 'tensor':
        return read(node['key'], path)
    if kind == 'scalar':
        return np.ndarray((), node['dtype'], bytes.fromhex(node['hex']))[()]
    if kind == 'ndarray':
        return np.ndarray(node['shape'], node['dtype'], read(node['key'], path).numpy().tobytes()).copy()
    if kind in _DICTS:
        wanted = [(name, item) for name, item in node['items'] if (*path, name) not in skip]
        return _DICTS[kind]({name: decode(item, read, skip, (*path, name)) for name, item in wanted})
    items = decode(node['items'], read, skip, path)
    return deque(items, node['maxlen']) if kind == 'deque' else _SEQUENCES[kind](items)


def entries(node: Any) -> dict[Any, Any]:
    """The encoded values of an encoded dict by key; empty for any other node."""
    return dict(node['items']) if _kind(node) in _DICTS else {}


def tensor_key(node: Any) -> str | None:
    """The key of an encoded tensor; None for any other node."""
    return node['key'] if _kind(node) == 'tensor' else None


def merge(first: Any, second: Any, conflicts: list[TreePath], path: TreePath = ()) -> Any:
    """Unites the dicts of two encoded trees. Where values differ, keeps the first and notes the path."""
    if first == second:
        return first
    if _kind(first) in _DICTS and _kind(second) in _DICTS:
        united = entries(first)
        for name, item in second['items']:
            united[name] = merge(united[name], item, conflicts, (*path, name)) if name in united else item
        return {**first, 'items': [list(pair) for pair in united.items()]}
    if _kind(first) == _kind(second) and _kind(first) in ('tuple', 'deque'):
        return {**first, 'items': merge(first['items'], second['items'], conflicts, path)}
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        pairs = enumerate(zip(first, second, strict=True))
        return [merge(one, other, conflicts, (*path, index)) for index, (one, other) in pairs]
    conflicts.append(path)
    return first


def walk(value: Any, path: TreePath = ()) -> Iterator[tuple[TreePath, Any]]:
    """Every value of a tree that is not encoded, containers included, with its path."""
    yield path, value
    if isinstance(value, Mapping | list | tuple | deque):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for step, item in items:
            yield from walk(item, (*path, step))


def _kind(node: Any) -> str | None:
    return node['type'] if isinstance(node, dict) else None


def _key(root: str, path: TreePath) -> str:
    """A key that depends on the path alone, so that all ranks choose the same one."""
    steps = [
        f'#{step}'
        if isinstance(step, int)
        else step.replace('%', '%25').replace('/', '%2F').replace('#', '%23')
        for step in path
    ]
    # Weights keep their bare names, which makes one process's file an ordinary state dict.
    return '/'.join(steps if root == 'model' else [root, *steps])
