"""The default optimizer constructor, which turns ``paramwise_cfg`` into settings for each parameter."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

from torch import nn

from imoe.arguments import NonNegativeFactor, arguments_of, construct, satisfies
from imoe.errors import ConfigError
from imoe.registry import OPTIMIZER_BUILDERS
from imoe.solver.parameters import Entry, depths_from_top, list_parameters, select


@dataclass
class Multipliers:
    """One value of ``custom_keys``."""

    lr_mult: NonNegativeFactor = 1.0
    decay_mult: NonNegativeFactor = 1.0


@dataclass
class Rules:
    """The keys of ``paramwise_cfg``, which docs/solver.md describes."""

    custom_keys: dict[str, Annotated[dict, arguments_of(Multipliers)] | None] = field(default_factory=dict)
    bias_lr_mult: NonNegativeFactor = 1.0
    bias_decay_mult: NonNegativeFactor | None = None
    norm_decay_mult: NonNegativeFactor | None = None
    dwconv_decay_mult: NonNegativeFactor | None = None
    flat_decay_mult: NonNegativeFactor = 1.0
    layer_decay: Annotated[float, satisfies(lambda x: 0 < x <= 1, 'a number above 0, up to 1')] = 1.0
    bypass_duplicate: bool = False

    @cached_property
    def patterns(self) -> dict[str, dict]:
        """``custom_keys`` without those that are None, which takes out a pattern of a base config."""
        return {pattern: value for pattern, value in self.custom_keys.items() if value is not None}

    def multipliers(self, entry: Entry) -> Multipliers:
        found = [pattern for pattern in sorted(self.patterns) if entry.matches(pattern)]
        if found:
            return Multipliers(**self.patterns[max(found, key=len)])
        if entry.in_norm:
            decay = self.norm_decay_mult
        elif entry.in_depthwise_conv:
            decay = self.dwconv_decay_mult
        else:
            decay = self.bias_decay_mult if entry.is_bias else None
        if decay is None:
            decay = self.flat_decay_mult if entry.param.ndim <= 1 or entry.is_bias else 1.0
        return Multipliers(self.bias_lr_mult if entry.is_bias and not entry.in_norm else 1.0, decay)


@OPTIMIZER_BUILDERS.register_module()
class DefaultOptimizerConstructor:
    """Gives each parameter a learning rate and a weight decay. A user's class has the same two methods.

    Args:
        optimizer_cfg: ``type`` and the optimizer's own arguments.
        paramwise_cfg: The rules.
    """

    def __init__(self, optimizer_cfg: dict[str, Any], paramwise_cfg: dict[str, Any] | None = None) -> None:
        self.optimizer_cfg = optimizer_cfg
        self.rules = construct(Rules, paramwise_cfg or {}, 'paramwise_cfg')

    def __call__(self, model: nn.Module) -> list[dict[str, Any]]:
        """One group for each parameter. Equal ones are merged later."""
        rules = self.rules
        entries = list_parameters(model)
        if rules.bypass_duplicate:
            entries = [Entry(entry.param, entry.names[:1], entry.modules[:1]) for entry in entries]
        select(entries, rules.patterns, 'paramwise_cfg.custom_keys')
        depths = [0] * len(entries)
        if rules.layer_decay != 1:
            depths = depths_from_top(model, entries, 'paramwise_cfg.layer_decay')
        groups = []
        for entry, depth in zip(entries, depths, strict=True):
            multipliers = rules.multipliers(entry)
            rate = self._scaled('lr', multipliers.lr_mult * rules.layer_decay**depth)
            decay = self._scaled('weight_decay', multipliers.decay_mult)
            groups.append({'params': [entry.param], **rate, **decay})
        return groups

    def _scaled(self, name: str, multiplier: float) -> dict[str, float]:
        if multiplier == 1:
            return {}
        if name not in self.optimizer_cfg:
            raise ConfigError(name, 'is required, since paramwise_cfg multiplies it.')
        return {name: self.optimizer_cfg[name] * multiplier}
