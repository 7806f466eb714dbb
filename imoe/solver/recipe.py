"""One optimizer class with its arguments, and the reading of an ``optimizer`` config into such recipes."""

import copy
import inspect
from dataclasses import dataclass, field
from typing import Annotated, Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from imoe.arguments import (
    NonNegativeFactor,
    check_arguments,
    check_value,
    construct,
    join_keys,
    parameters_of,
    satisfies,
    under_key,
)
from imoe.errors import ConfigError, suggest
from imoe.registry import OPTIMIZER_BUILDERS, OPTIMIZERS
from imoe.solver.lr_config import check_group_scheduler, is_subclass
from imoe.solver.optimizers.base import Betas, ShardedOptimizer
from imoe.solver.optimizers.closure import requires_closure
from imoe.solver.optimizers.composite import GroupScheduler
from imoe.solver.optimizers.muon import Muon

_REFUSED: dict[Any, str] = {
    torch.optim.SparseAdam: 'it takes only sparse gradients, and clipping and sharding need dense ones',
}
_UNSHARDED_ONLY = (
    torch.optim.Adafactor,
    torch.optim.LBFGS,
    torch.optim.Rprop,
)  # They use ops that DTensor lacks.

_TORCH_OPTIMIZERS = {name: cls for name, cls in vars(torch.optim).items() if is_subclass(cls, Optimizer)}

for _name, _class in _TORCH_OPTIMIZERS.items():
    if _name not in ('Optimizer', 'Muon'):
        OPTIMIZERS.register_module(_name, module=_class)


@dataclass(eq=False)
class Recipe:
    """How to build one optimizer.

    Attributes:
        key: Where the config describes it.
        patterns: The parameters that it claims, or None for all that are left.
        fallback: Muon's companion, for the parameters that are not hidden matrices.
        policy: Its own ``lr_config``, if it has one.
    """

    target: Any
    arguments: dict[str, Any]
    key: str
    name: Any
    patterns: list[str] | None = None
    fallback: 'Recipe | None' = None
    policy: GroupScheduler | None = None

    @property
    def cfg(self) -> dict[str, Any]:
        """The config that a constructor is given. It always holds ``lr``, if the class has a default."""
        default = parameters_of(self.target)[0].get('lr')
        rate = {'lr': default.default} if default and isinstance(default.default, float) else {}
        return {'type': self.name, **rate, **self.arguments}

    def check(self) -> None:
        for refused, reason in _REFUSED.items():
            if is_subclass(self.target, refused):
                raise ConfigError(
                    join_keys(self.key, 'type'), f'{refused.__name__} cannot be used: {reason}.'
                )
        first = list(inspect.signature(self.target).parameters)[:1]
        check_arguments(self.target, self.arguments, self.key, supplied=['params', *first])
        if self._is_torchs and 'betas' in self.arguments:
            check_value(self.arguments['betas'], Betas, join_keys(self.key, 'betas'))
        if self._is_torchs or is_subclass(self.target, ShardedOptimizer):
            for name in ('lr', 'weight_decay'):
                if isinstance(self.arguments.get(name), float):
                    check_value(self.arguments[name], NonNegativeFactor, join_keys(self.key, name))
            self.build([{'params': [torch.zeros(2, 2)]}])  # The ranges are checked by the class itself.

    def build(self, groups: list[dict[str, Any]]) -> Optimizer:
        params = [param for group in groups for param in group['params']]
        if self.target in _UNSHARDED_ONLY and any(isinstance(param, DTensor) for param in params):
            problem = f"torch's {self.target.__name__} cannot update sharded parameters. Choose another."
            raise ConfigError(join_keys(self.key, 'type'), problem)
        with under_key(self.key):
            try:
                optimizer = self.target(groups, **self.arguments | self._fused_or_foreach(params))
            except (RuntimeError, TypeError, IndexError) as error:  # How torch refuses some arguments.
                if self._is_torchs:
                    raise ValueError(str(error)) from error
                raise
            if not hasattr(optimizer, 'param_groups'):
                raise ConfigError(
                    'type', f'{self.target.__name__} must call super().__init__(params, defaults).'
                )
        return optimizer

    def adopt(self, optimizer: Optimizer) -> 'Recipe':
        """The recipe of an optimizer that a user's constructor made from this one's config."""
        target = type(optimizer)
        same = target is self.target
        arguments = self.arguments if same else {}
        # Defaults are compared with defaults, since a config may spell an argument in another way.
        unchanged = self.build([{'params': []}]).defaults if same else {}
        accepted, open_ended = parameters_of(target)
        changed = {
            argument: value
            for argument, value in optimizer.defaults.items()
            if (open_ended or argument in accepted) and value not in (None, unchanged.get(argument))
        }
        recipe = Recipe(
            target, arguments | changed, self.key, self.name if same else target, policy=self.policy
        )
        recipe.check()
        return recipe

    @property
    def _is_torchs(self) -> bool:
        return self.target in _TORCH_OPTIMIZERS.values()

    def _fused_or_foreach(self, params: list[torch.Tensor]) -> dict[str, bool]:
        """The argument that selects torch's fastest implementation, unless the config has chosen."""
        chosen = self.arguments.get('foreach') is not None or self.arguments.get('fused')
        if not self._is_torchs or chosen or self.arguments.get('differentiable'):
            return {}
        # Fused SGD fails if a parameter gets its first gradient late, as an expert may.
        if (
            self.target in (torch.optim.Adam, torch.optim.AdamW)
            and self.arguments.get('fused') is None
            and all(p.is_floating_point() and p.is_contiguous() for p in params)
            and all(p.device.type in ('cpu', 'cuda', 'meta') for p in params)
        ):
            return {'fused': True}
        # Adafactor is chosen to save memory, which foreach would spend.
        suits = self.target is not torch.optim.Adafactor and 'foreach' in parameters_of(self.target)[0]
        return {'foreach': True} if suits else {}


Patterns = Annotated[list[str], satisfies(bool, 'a list of one or more patterns')]


@dataclass
class Options:
    """The keys of an ``optimizer`` config that do not go to the optimizer's class."""

    constructor: str = 'DefaultOptimizerConstructor'
    paramwise_cfg: dict | None = None
    training_encoder_lr_multiply: NonNegativeFactor = 1.0
    frozen: list[str] = field(default_factory=list)
    groups: dict[str, dict] = field(default_factory=dict)
    trainable: Patterns | None = None

    def make_constructor(self, recipe: Recipe) -> Any:
        target = OPTIMIZER_BUILDERS.require(self.constructor, 'constructor')
        return target(recipe.cfg, copy.deepcopy(self.paramwise_cfg))  # Constructors often pop keys.


def read_config(cfg: Any, key: str) -> tuple[Options, list[Recipe]]:
    """Check an ``optimizer`` config. Returns its options, and its recipes with the main one first."""
    check_value(cfg, dict, key)
    names = list(parameters_of(Options)[0])
    options = construct(Options, {name: value for name, value in cfg.items() if name in names}, key)
    recipes = [_read_recipe({name: value for name, value in cfg.items() if name not in names}, key, names)]
    for name, group in options.groups.items():
        where = join_keys(key, f'groups.{name}')
        group = dict(group)
        patterns = group.pop('params', None)
        check_value(patterns, Patterns, f'{where}.params')
        policy = group.pop('lr_config', None)
        recipe = _read_recipe(group, where, ['params', 'lr_config'])
        recipe.patterns = patterns
        if policy is not None:
            recipe.policy = GroupScheduler(policy, f'{where}.lr_config')
            check_group_scheduler(recipe.policy)
            if recipe.fallback:
                recipe.fallback.policy = recipe.policy
        recipes.append(recipe)
    for recipe in recipes:
        if options.groups and is_subclass(recipe.target, Optimizer) and requires_closure(recipe.target):
            problem = f'{recipe.target.__name__} needs a closure, so it must be the only optimizer.'
            raise ConfigError(join_keys(recipe.key, 'type'), f'{problem} Remove {join_keys(key, "groups")}.')
    with under_key(key):
        options.make_constructor(recipes[0])
    return options, recipes


def _read_recipe(cfg: dict[str, Any], key: str, other_keys: list[str]) -> Recipe:
    target, arguments = OPTIMIZERS.lookup(cfg, key)
    recipe = Recipe(target, arguments, key, cfg['type'])
    if is_subclass(target, Muon):
        where = join_keys(key, 'adamw')
        own = arguments.pop('adamw', {})
        check_value(own, dict, where)
        recipe.check()
        shared = {name: value for name, value in recipe.cfg.items() if name in ('lr', 'weight_decay')}
        recipe.fallback = _read_recipe({'type': 'AdamW', **shared, **own}, where, [])
    accepted, open_ended = parameters_of(target)
    for name in arguments:
        if name not in accepted and not open_ended:  # Here, so that a misspelt option is suggested too.
            valid = [*list(accepted)[1:], *other_keys]
            raise ConfigError(join_keys(key, str(name)), f'unknown key. {suggest(name, valid)}')
    recipe.check()
    return recipe
