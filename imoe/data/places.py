"""Name a value inside a dataset by the attributes and keys that lead to it, and read or set it there."""

import functools
import logging
import threading
from collections import deque
from collections.abc import Container
from enum import Enum
from pathlib import PurePath
from types import CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

# The way to a value: a string is the name of an attribute, and a tuple holds a key or an index.
Step = str | tuple[Any]
Place = tuple[Step, ...]

CONSTANTS = (PurePath, Enum, range, np.generic, np.dtype, torch.dtype, torch.device)
OPAQUE = (*CONSTANTS, ModuleType, logging.Logger, threading.Thread)


class Missing(Enum):
    """The value of an attribute or key that does not exist."""

    MISSING = 0


MISSING = Missing.MISSING


def attributes_of(value: Any) -> dict[str, Any]:
    """Those in its ``__dict__`` and its slots, and its class. No property is run."""
    if isinstance(value, type):
        return dict(vars(value))
    own = slots_of(value)
    found = dict(vars(value), __class__=type(value)) if type(value).__dictoffset__ else {}
    for name, descriptor in own.items():
        try:
            found[name] = descriptor.__get__(value)
        except (AttributeError, ValueError):  # It is empty.
            continue
    return found


def find(root: Any, place: Place) -> Any:
    """The value at a place. Raises ``LookupError`` or ``TypeError`` if there is none.

    A place may come from a stranger's checkpoint, so like a snapshot it leads into no module or class.
    """
    for step in place:
        if isinstance(root, type):
            raise LookupError(step)
        root = attributes_of(root)[step] if isinstance(step, str) else root[step[0]]
        if isinstance(root, OPAQUE):
            raise LookupError(step)
    return root


def put(holder: Any, step: Step, value: Any) -> None:
    """Set an attribute or an item, or with ``MISSING`` remove it. No property is run."""
    if not isinstance(step, str):
        items, key = holder, step[0]
    elif isinstance(holder, type) or step in slots_of(holder):
        base: Any = type if isinstance(holder, type) else object
        if value is MISSING:
            base.__delattr__(holder, step)
        else:
            base.__setattr__(holder, step, value)
        return
    else:
        items, key = vars(holder), step
    if value is MISSING:
        items.pop(key, None)
    else:
        items[key] = value


def fill(target: Any, content: Any) -> None:
    """Give an array or a container other content, for all that hold it."""
    if isinstance(target, np.ndarray | Tensor):
        with torch.no_grad():
            target[...] = content
    else:
        target.clear()
        (target.extend if isinstance(target, list | deque) else target.update)(content)


def is_within(place: Place, others: Container[Place]) -> bool:
    """Whether it is one of the others, or lies inside one."""
    return any(place[:length] in others for length in range(len(place) + 1))


def spell(place: Place) -> str:
    """A place as it is written in Python."""
    return ''.join(f'.{step}' if isinstance(step, str) else f'[{step[0]!r}]' for step in place)


def slots_of(value: Any) -> dict[str, Any]:
    cls: Any = type(value)
    return _slots_of_class(cls)


@functools.cache
def _slots_of_class(cls: type) -> dict[str, Any]:
    """They also hold the arguments of a partial, the object of a method and the variables of a closure."""
    if cls is CellType:
        return {'cell_contents': vars(cls)['cell_contents']}
    if cls is FunctionType:
        return {name: vars(cls)[name] for name in ('__closure__', '__defaults__', '__kwdefaults__')}
    members = (member for base in cls.__mro__ for member in vars(base).items())
    return {
        name: member
        for name, member in members
        if isinstance(member, MemberDescriptorType) and name not in ('__dict__', '__vectorcalloffset__')
    }
