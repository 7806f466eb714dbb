"""The warm-ups and decays from which the LR schedulers are made. Each gives a factor of the base LR."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import Annotated, Literal

from imoe.arguments import satisfies
from imoe.errors import ConfigError

BertCurve = Literal['warmup_linear', 'warmup_constant', 'warmup_cosine']
BertWarmup = Annotated[
    float, satisfies(lambda x: x == -1 or 0 <= x < 1, 'a fraction below 1, or -1 for none')
]
BertLength = Annotated[int, satisfies(lambda n: n == -1 or n >= 1, 'an integer of 1 or more, or -1')]


def ramp(step: float, length: float, start: float = 0.0) -> float:
    """A line from ``start`` that reaches 1 at ``length`` and stays there."""
    return start + (1 - start) * step / length if step < length else 1.0


def progress(step: int, start: int, end: int) -> float:
    """0 until ``start``, 1 at ``end``, and more afterwards."""
    return max(0, step - start) / max(1, end - start)


def linear(x: float) -> float:
    return max(0.0, 1 - x)


def linear_after(step: int, start: int, end: int) -> float:
    """1 before ``start``, then a line that reaches 0 at ``end``."""
    return 1.0 if step < start else max(0, end - step) / max(1, end - start)


def cosine(x: float) -> float:
    return 0.5 * (1 + math.cos(math.pi * x))


def stairs(step: int, milestones: Sequence[int], ratio: float) -> float:
    return ratio ** bisect_right(milestones, step)


def bert_factor(step: int, length: int, warmup: float, curve: BertCurve) -> float:
    """BERT's schedules, whose ``warmup`` is a fraction of ``length``. A length of -1 means no schedule."""
    if length == -1:
        return 1.0
    x, warmup = step / length, max(0.0, warmup)
    if x < warmup or curve == 'warmup_constant':
        return ramp(x, warmup)
    return cosine(x) if curve == 'warmup_cosine' else linear((x - warmup) / (1 - warmup))


def steps_or_ratio(name: str, steps: int | None, ratio: float | None, length: int) -> int:
    if steps is not None and ratio is not None:
        raise ConfigError(
            f'{name}_ratio', f'found {ratio} as well as {name}_steps={steps}, expected only one.'
        )
    return max(0, steps or 0) if ratio is None else int(ratio * length)
