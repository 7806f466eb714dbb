"""Renames tensors: by a ``WeightAdapter``'s table in either direction, or by patterns for an import."""

import re
from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from imoe.errors import UserError
from imoe.pretrained.lazy import LazyTensor, Tensors, stack, unbind

Names = Mapping[str, str | tuple[str, ...]]


def stored_templates(table: Names, name: str) -> list[str]:
    """The stored names of one of the model's tensors. A ``{}`` that remains stands for an expert's number."""
    for own, stored in table.items():
        if match := _match(own, name):
            *numbers, rest = match.groups('')
            return [template.format(*numbers, '{}') + rest for template in _as_tuple(stored)]
    return [name]


def to_stored_names(table: Names, tensors: Tensors) -> Tensors:
    result: Tensors = {}
    for name, tensor in tensors.items():
        templates = stored_templates(table, name)
        experts = unbind(tensor) if '{}' in templates[0] else [tensor]
        for number, expert in enumerate(experts):
            parts = unbind(expert) if len(templates) > 1 else [expert]
            for template, part in zip(templates, parts, strict=True):
                stored = template.format(number)
                if stored in result:
                    raise UserError(f"The adapter's names store {name} as {stored}, which is taken already.")
                result[stored] = part
    return result


def to_own_names(table: Names, stored: Tensors) -> Tensors:
    expert_counts: dict[str, int] = defaultdict(int)  # It stays 0 for what is not stored expert by expert.
    result: Tensors = {}
    for name, tensor in stored.items():
        if found := _own_name(table, name):
            own, count = found
            expert_counts[own] = max(expert_counts[own], count)
        else:
            result[name] = tensor
    for own, count in expert_counts.items():
        templates = stored_templates(table, own)
        experts: Tensors = {}
        for number in range(max(count, 1)):
            parts = [template.format(number) for template in templates]
            for part in parts:
                if part not in stored:
                    raise UserError(f'tensor {part} is missing.')
            experts[parts[0]] = _stack(stored, parts) if len(parts) > 1 else stored[parts[0]]
        result[own] = _stack(experts, list(experts)) if count else experts[templates[0]]
    return result


def apply_rules(name: str, rules: Mapping[str, str]) -> str:
    """Replace each regular expression in turn."""
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def split_qkv(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each fused projection ``.qkv.`` becomes ``.q.``, ``.k.`` and ``.v.``."""
    result = {}
    for name, tensor in tensors.items():
        if '.qkv.' in name and tensor.ndim:
            for letter, part in zip('qkv', tensor.tensor_split(3), strict=True):
                result[name.replace('.qkv.', f'.{letter}.')] = part
        else:
            result[name] = tensor
    return result


def _own_name(table: Names, name: str) -> tuple[str, int] | None:
    """The model's name for a stored tensor, and how many experts its number implies."""
    for own, stored in table.items():
        for template in _as_tuple(stored):
            if match := _match(template, name):
                *numbers, rest = match.groups('')
                is_expert = len(numbers) > own.count('{}')
                return own.format(*numbers) + rest, int(numbers[-1]) + 1 if is_expert else 0
    return None


def _match(template: str, name: str) -> re.Match[str] | None:
    """The groups are the numbers, and then what follows a module's name."""
    pattern = re.escape(template).replace(r'\{\}', '(0|[1-9][0-9]{0,8})')
    return re.fullmatch(rf'{pattern}(\..+)?', name)


def _as_tuple(stored: str | tuple[str, ...]) -> tuple[str, ...]:
    return (stored,) if isinstance(stored, str) else stored


def _stack(tensors: Tensors, names: list[str]) -> LazyTensor:
    expected = list(tensors[names[0]].shape)
    for name in names:
        if list(tensors[name].shape) != expected:
            raise UserError(
                f'tensor {name} has shape {list(tensors[name].shape)}, but {names[0]} has {expected}.'
            )
    return stack([tensors[name] for name in names])
