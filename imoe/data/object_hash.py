"""Hashes by which a resumed run tells whether a hook has made the same objects again."""

import hashlib
import math
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imoe.data.places import CONSTANTS, attributes_of
from imoe.data.snapshot import (
    SCALARS,
    SEQUENCES,
    SETS,
    SMALL,
    ArrayNode,
    AttributesNode,
    Detail,
    Snapshot,
    spaced,
)

_HASHED = Detail(objects=2**15, branches=2**14, items=2**21, array_bytes=2**27)  # Checkpoints depend on it.


def stable_hash(value: Any, names: Mapping[int, str]) -> str:
    """``describe`` for a checkpoint. An object with ``built_from`` counts by that text alone.

    imoe's own objects have it, so that a later release, in which they may hold other things, can resume.
    """
    objects = [node for node in Snapshot(value, _HASHED, names).nodes if isinstance(node, AttributesNode)]
    texts = {id(node.value): node.seen.get('built_from') for node in objects}
    built = {key: text for key, text in texts.items() if isinstance(text, str)}
    return describe(value, {**names, **built})[0]


def describe(value: Any, names: Mapping[int, str]) -> tuple[str, bool]:
    """A hash that is equal for objects that were made alike, and whether it covers all that they hold.

    Args:
        names: By id, what stands for an object that is not to be looked into.
    """
    digest = hashlib.blake2b(_token(value, names).encode(), digest_size=8)
    is_complete = _is_transparent(value)
    snapshot = Snapshot(value, _HASHED, names)
    for node in snapshot.nodes:
        if isinstance(node.value, type):
            continue
        members = node.members()
        tokens: list[Any] = [(step, _token(item, names)) for step, item in members]
        if isinstance(node, ArrayNode):
            tokens = [node.value.shape, _content(node.value)]
            is_complete &= math.prod(node.value.shape) <= SMALL
        elif isinstance(node.value, SETS):  # Their order differs between processes.
            tokens = sorted(_token(item, names) for item in node.value)
        else:
            is_complete &= node.is_whole and len(members) == len(node.seen)
            is_complete &= all(_is_transparent(item) for _, item in members)
        digest.update(repr((node.place, tokens)).encode())
    return digest.hexdigest(), is_complete and len(snapshot.places) < _HASHED.objects


def _content(array: np.ndarray | Tensor) -> str:
    if isinstance(array, Tensor):
        if array.layout != torch.strided or array.is_nested or array.is_meta:
            return ''
        array = array.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
    return '' if array.dtype.hasobject else hashlib.blake2b(spaced(array, 2**24).tobytes()).hexdigest()


def _token(value: Any, names: Mapping[int, str]) -> str:
    if type(value) in SCALARS or isinstance(value, CONSTANTS):
        return repr(value)
    if id(value) in names:
        return names[id(value)]
    if type(value) is tuple:  # A saved config may have a list in its place.
        return 'list'
    named = value if isinstance(value, type | FunctionType) else type(value)
    return named.__qualname__


def _is_transparent(value: Any) -> bool:
    """Whether all of its state can be seen. That of a random generator or a lambda cannot."""
    if isinstance(value, FunctionType):
        return False
    seen_whole = (*CONSTANTS, dict, *SEQUENCES, *SETS, np.ndarray, Tensor, type)
    if type(value) in SCALARS or isinstance(value, seen_whole):
        return True
    return type(value).__new__ is object.__new__ and bool(attributes_of(value))
