"""From an ``optimizer`` config and a model to an optimizer.

Groups are planned by name on the whole model, then filled with whichever parameters a rank holds.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer

from imoe.arguments import join_keys, under_key
from imoe.errors import ConfigError
from imoe.layers.frozen import list_matrices
from imoe.layers.modules import copied_modules
from imoe.logs import logger
from imoe.protocols import HasEncoder, offers
from imoe.solver.optimizers.composite import CompositeOptimizer
from imoe.solver.parameters import Entry, hidden_matrices, list_parameters, select
from imoe.solver.recipe import Options, Recipe, read_config


@dataclass
class Group:
    """Parameters with equal settings.

    Attributes:
        recipe: Their optimizer.
        settings: What differs from that optimizer's arguments, such as ``lr``.
        names: Their names. A tied parameter is listed under each of its names.
        frozen: The names of those that join the group if a hook unfreezes them.
    """

    recipe: Recipe
    settings: dict[str, Any]
    names: list[str] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)


class Reserve:
    """For each frozen parameter of ``model``, its place in the optimizer that was built from ``groups``."""

    def __init__(self, model: nn.Module | None = None, groups: list[Group] | None = None) -> None:
        self._places: dict[nn.Parameter, tuple[int, Group]] = {}
        for index, (group, entries) in enumerate(_fill(model, groups) if model and groups else []):
            frozen = set(group.frozen)
            self._places |= {entry.param: (index, group) for entry in entries if entry.names[0] in frozen}

    def __contains__(self, parameter: nn.Parameter) -> bool:
        return parameter in self._places

    def join(self, optimizer: Optimizer, parameter: nn.Parameter, name: str) -> None:
        """Add it to its group, whose learning rate has followed the schedule all along."""
        index, group = self._places[parameter]
        alone = group.recipe.build([{'params': [parameter], **group.settings}])
        optimizer.state.update(alone.state)  # Adagrad makes its state when it is built.
        optimizer.param_groups[index]['params'].append(parameter)
        optimizer.param_groups[index].setdefault('param_names', []).append(name)

    def leave(self, optimizer: Optimizer, parameter: nn.Parameter, name: str) -> None:
        """Take it out of the group that it has joined."""
        group = optimizer.param_groups[self._places[parameter][0]]
        index = group['param_names'].index(name)
        del group['params'][index], group['param_names'][index]


def check_optimizer(cfg: Mapping[str, Any], key: str = 'optimizer') -> None:
    """Raise ``ConfigError`` for every mistake that shows without a model."""
    read_config(cfg, key)


def freeze(model: nn.Module, cfg: Mapping[str, Any], key: str = 'optimizer') -> None:
    """Turn off the gradients that ``frozen`` names or ``trainable`` leaves out. Call it before sharding."""
    options, _ = read_config(cfg, key)
    entries = list_parameters(model)
    select(entries, options.frozen, join_keys(key, 'frozen'))  # Both refuse a pattern that matches nothing.
    select(entries, options.trainable or (), join_keys(key, 'trainable'))
    for entry in entries:
        if _is_frozen(entry, cfg):
            entry.param.requires_grad_(False)


def _is_frozen(entry: Entry, cfg: Mapping[str, Any]) -> bool:
    chosen = any(map(entry.matches, cfg.get('trainable') or ['*']))
    return not chosen or any(map(entry.matches, cfg.get('frozen', ())))


def plan_groups(
    model: nn.Module, cfg: Mapping[str, Any], key: str = 'optimizer', reserve: bool = False
) -> list[Group]:
    """Freeze, then group the trainable parameters of the whole model, which may be on the meta device.

    Groups follow the model's order, except that one with the config's own learning rate comes first.

    Args:
        reserve: Also plan for frozen parameters. Settings that only they have give empty groups at the end.
    """
    freeze(model, cfg, key)
    options, recipes = read_config(cfg, key)
    entries = list_parameters(model)
    recipe_of = _assign_recipes(model, entries, recipes)
    with under_key(key):
        encoder = _encoder_parameters(model, options)
        chosen = {
            recipe: _run_constructor(model, options, recipe) for recipe in dict.fromkeys(recipe_of.values())
        }
    groups: dict[tuple[Recipe, str], Group] = {}
    trainable = [entry for entry in entries if entry.param.requires_grad]
    for entry in trainable + (_could_be_trained(model, entries) if reserve else []):
        recipe, settings_of = chosen[recipe_of[entry]]
        if entry.param not in settings_of:
            if entry.param.requires_grad:
                logger.warning(f'{options.constructor} put {entry.names[0]} in no group, so it is frozen.')
            entry.param.requires_grad_(False)
            continue
        given, settings = recipe.cfg, dict(settings_of[entry.param])
        if entry.param in encoder:
            rate = settings.get('lr', given.get('lr'))
            if rate is None:
                raise ConfigError(f'{recipe.key}.lr', 'is required, since the encoder multiplies it.')
            settings['lr'] = rate * options.training_encoder_lr_multiply
        settings = {k: v for k, v in sorted(settings.items()) if k not in given or v != given[k]}
        group = groups.setdefault((recipe, repr(settings)), Group(recipe, settings))
        (group.names if entry.param.requires_grad else group.frozen).extend(entry.names)
    used = [group for group in groups.values() if group.names]
    if not used:
        raise ConfigError(key, 'the model has no parameter left to train.')
    plain = min(used, key=lambda group: (group.recipe.key != key, 'lr' in group.settings))
    return sorted(groups.values(), key=lambda group: group is not plain)


def _could_be_trained(model: nn.Module, entries: list[Entry]) -> list[Entry]:
    """The frozen parameters, except those of a teacher and those that are compressed."""
    never = {param for module in copied_modules(model) for param in module.parameters()}
    never |= {matrix.weight for matrix in list_matrices(model) if matrix.is_compressed}
    return [entry for entry in entries if not (entry.param.requires_grad or entry.param in never)]


def build_optimizer(
    model: nn.Module, cfg: Mapping[str, Any], key: str = 'optimizer', groups: list[Group] | None = None
) -> Optimizer:
    """Build the optimizer that ``cfg``, found under the config key ``key``, describes.

    Args:
        groups: The result of ``plan_groups``, if ``model`` is only a part of the planned one. Group i of the
            optimizer holds what ``model`` has of ``groups[i]``, which may be nothing. Where a group spans
            device meshes, those after the first get further groups at the end: torch cannot mix them.
    """
    groups = plan_groups(model, cfg, key) if groups is None else groups
    trained = {name for group in groups for name in group.names}
    for entry in list_parameters(model):
        if entry.names[0] in trained:
            continue
        if _is_frozen(entry, cfg):
            entry.param.requires_grad_(False)
        elif entry.param.requires_grad:
            raise ConfigError(key, f'the parameter {entry.names[0]} is in none of the planned groups.')
    filled = _fill(model, groups)
    return _instantiate([(group, [e for e in held if e.names[0] in trained]) for group, held in filled])


def _fill(model: nn.Module, groups: list[Group]) -> list[tuple[Group, list[Entry]]]:
    """The optimizer's groups, each with the parameters that it holds or may come to hold."""
    index_of = {name: index for index, group in enumerate(groups) for name in group.names + group.frozen}
    by_mesh: list[dict[Any, list[Entry]]] = [{} for _ in groups]
    for entry in list_parameters(model):
        if entry.names[0] in index_of:
            mesh = getattr(entry.param, 'device_mesh', None)
            by_mesh[index_of[entry.names[0]]].setdefault(mesh, []).append(entry)
    parts = [(group, list(meshes.values()) or [[]]) for group, meshes in zip(groups, by_mesh, strict=True)]
    filled = [(group, lists[0]) for group, lists in parts]
    return filled + [(group, entries) for group, lists in parts for entries in lists[1:]]


def _instantiate(filled: list[tuple[Group, list[Entry]]]) -> Optimizer:
    by_recipe: dict[Recipe, list[dict[str, Any]]] = {}
    for group, entries in filled:
        held = {'params': [e.param for e in entries], 'param_names': [e.names[0] for e in entries]}
        by_recipe.setdefault(group.recipe, []).append({**held, **group.settings})
    built = {recipe: recipe.build(groups) for recipe, groups in by_recipe.items()}
    policies = {optimizer: recipe.policy for recipe, optimizer in built.items() if recipe.policy}
    if len(built) == 1 and not policies:
        return next(iter(built.values()))
    remaining = {recipe: iter(optimizer.param_groups) for recipe, optimizer in built.items()}
    owned = [(next(remaining[group.recipe]), built[group.recipe]) for group, _ in filled]
    return CompositeOptimizer(owned, policies)


def _assign_recipes(model: nn.Module, entries: list[Entry], recipes: list[Recipe]) -> dict[Entry, Recipe]:
    """The first of ``groups`` to claim a parameter gets it; the main optimizer gets the others."""
    recipe_of: dict[Entry, Recipe] = {}
    for recipe in [*recipes[1:], recipes[0]]:
        where = join_keys(recipe.key, 'params')
        matched = entries if recipe.patterns is None else select(entries, recipe.patterns, where)
        claimed = [entry for entry in matched if entry not in recipe_of]
        if recipe.patterns and not claimed:
            raise ConfigError(where, 'earlier groups have taken every parameter that it matches.')
        recipe_of.update(dict.fromkeys(claimed, recipe))
        if recipe.fallback:
            hidden = hidden_matrices(model, claimed)
            if not hidden:
                raise ConfigError(join_keys(recipe.key, 'type'), 'Muon found no hidden matrix to train.')
            recipe_of.update({entry: recipe.fallback for entry in claimed if entry not in hidden})
    return recipe_of


def _encoder_parameters(model: nn.Module, options: Options) -> set[nn.Parameter]:
    multiplier = options.training_encoder_lr_multiply
    if multiplier == 1:
        return set()
    encoder = model.encoder if offers(model, HasEncoder) else None
    params = set(encoder.parameters()) if isinstance(encoder, nn.Module) else set()
    if not params:
        raise ConfigError(
            'training_encoder_lr_multiply',
            f'found {multiplier}, but {type(model).__name__} has no submodule named encoder with parameters. '
            'Leave it at 1, and name the parameters in paramwise_cfg.custom_keys.',
        )
    return params


def _run_constructor(
    model: nn.Module, options: Options, recipe: Recipe
) -> tuple[Recipe, dict[nn.Parameter, dict[str, Any]]]:
    """The constructor's settings for each parameter. An optimizer that it builds gives the recipe."""
    result = options.make_constructor(recipe)(model)
    defaults = {}
    if isinstance(result, Optimizer):
        recipe = recipe.adopt(result)
        defaults, result = result.defaults, result.param_groups
    if not isinstance(result, list) or not all(isinstance(g, dict) and 'params' in g for g in result):
        raise ConfigError(
            'constructor',
            f'{options.constructor} returned a {type(result).__name__}, '
            'expected an optimizer or a list of parameter groups.',
        )
    settings_of = {}
    for group in result:
        params = group['params']
        settings = {k: v for k, v in group.items() if k not in defaults or v != defaults[k]}
        settings = {k: v for k, v in settings.items() if k not in ('params', 'param_names')}
        for param in [params] if isinstance(params, nn.Parameter) else params:
            settings_of[param[1] if isinstance(param, tuple) else param] = settings
    return recipe, settings_of
