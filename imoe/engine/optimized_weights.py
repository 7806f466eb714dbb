"""Which weights the run's optimizer holds, as hooks unfreeze them or call ``add_param_group``."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from imoe.data.snapshot import THOROUGH, Snapshot
from imoe.errors import UserError
from imoe.layers.frozen import list_matrices
from imoe.layers.modules import copied_modules
from imoe.logs import logger
from imoe.solver.build import Reserve
from imoe.solver.optimizers.composite import CompositeOptimizer

if TYPE_CHECKING:
    from imoe.engine.runner import Runner

_USE_FREEZE_HOOK = 'Leave it trainable in the config, and freeze it with FreezeHook.'


class OptimizedWeights:
    """Gives the optimizer the weights that are unfrozen, and gives it the same ones on resuming.

    Args:
        reserve: The optimizer's groups for the weights that were frozen when it was built.
    """

    def __init__(self, runner: 'Runner', reserve: Reserve) -> None:
        self._model = runner.model
        self._optimizer = runner.optimizer
        self._reserve = reserve
        self._hooks = [hook for hook in runner.hooks if hook.watched]
        self._run_id = id(runner)
        optimized = _parameters_of(runner.optimizer)
        self._left_out = {
            name: parameter
            for name, parameter in runner.model.named_parameters()
            if not parameter.requires_grad and parameter not in optimized
        }
        self._joined: dict[str, nn.Parameter] = {}
        self._left_to_hooks: list[str] = []
        self._inserted: dict[
            str, str
        ] = {}  # What a hook has put into ``param_groups`` by hand, and the hook.
        self._added: list[dict[str, Any]] = []  # The groups from ``add_param_group``.
        self._restored: set[str] = set()  # The parameters of those that came from a checkpoint.
        if self._hooks:
            self._add_to_optimizer = runner.optimizer.add_param_group
            vars(runner.optimizer)['add_param_group'] = self._add_group
            runner.resources.callback(vars(runner.optimizer).pop, 'add_param_group', None)

    def take_unfrozen(self, hook: str, is_repeated: bool) -> None:
        """Optimize what ``hook`` has unfrozen, unless an optimizer of a hook or of the model does."""
        unfrozen = {name: each for name, each in self._left_out.items() if each.requires_grad}
        if not unfrozen:
            return
        copies = {each for module in copied_modules(self._model) for each in module.parameters()}
        compressed = {matrix.weight for matrix in list_matrices(self._model) if matrix.is_compressed}
        optimized = _parameters_of(self._optimizer)
        taken = self._in_any_optimizer()
        for name, parameter in unfrozen.items():
            if parameter in optimized:
                del self._left_out[name]
                if not is_repeated:
                    self._note_inserted(hook, name)
            elif parameter in taken or parameter in copies:  # A teacher gets no gradients in any case.
                del self._left_out[name]
                self._left_to_hooks.append(name)
            elif parameter in compressed:
                raise compressed_error(hook, name)
            elif parameter in self._reserve:
                self._join(name)
            else:
                problem = 'for which the optimizer was built without a group.'
                raise UserError(f'{hook} has unfrozen {name}, {problem} {_USE_FREEZE_HOOK}')

    def state_dict(self) -> dict[str, Any]:
        """Names are keys, since pipeline stages have different ones. LrUpdaterHook saves groups' settings."""
        groups = [group['param_names'] for group in self._added if group['param_names']]
        return {
            'joined': dict.fromkeys(self._joined),
            'added': {names[0]: dict.fromkeys(names) for names in groups},
            'inserted': dict(self._inserted),
            'left_to_hooks': dict.fromkeys(self._left_to_hooks),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """It precedes the optimizer's state."""
        for name, hook in state.get('inserted', {}).items():
            raise UserError(f'{_describe_inserted(hook, name)} Then start a new run with --load-from.')
        for name in state['joined']:
            if name in self._left_out and self._left_out[name] in self._reserve:
                self._join(name)
        for name in state.get('left_to_hooks', ()):
            if self._left_out.pop(name, None) is not None:
                self._left_to_hooks.append(name)
        for names in state['added'].values():
            if missing := {name: self._left_out[name] for name in names if name in self._left_out}:
                self._add_group({'params': list(missing.values())})
                self._restored.update(missing)

    def _note_inserted(self, hook: str, name: str) -> None:
        if not self._inserted:
            logger.warning(_describe_inserted(hook, name))
        self._inserted[name] = hook

    def _join(self, name: str) -> None:
        parameter = self._joined[name] = self._left_out.pop(name)
        self._reserve.join(self._optimizer, parameter, name)

    def _add_group(self, group: dict[str, Any]) -> None:
        """The optimizer's ``add_param_group``. It names the parameters, as checkpoints need."""
        if isinstance(self._optimizer, CompositeOptimizer):
            raise UserError(
                'add_param_group cannot tell which of several optimizers is meant. Call only '
                'requires_grad_(True), and the weights join the optimizer that the config gives them.'
            )
        given = [group['params']] if isinstance(group['params'], Tensor) else group['params']
        parameters = {each[1] if isinstance(each, tuple) else each: None for each in given}
        name_of: dict[Tensor, str] = {parameter: name for name, parameter in self._model.named_parameters()}
        if not parameters.keys() <= name_of.keys():
            raise UserError(
                "add_param_group was given a tensor that is not among the model's parameters, so a "
                'checkpoint has no name for it. Give it an optimizer of its own, which the hook saves.'
            )
        names = [name_of[parameter] for parameter in parameters]
        if names and self._restored.issuperset(names):  # A resumed hook may add its group again.
            return
        for name in self._joined.keys() & set(names):  # They were unfrozen in an earlier call.
            self._reserve.leave(self._optimizer, self._joined.pop(name), name)
        group.update(params=list(parameters), param_names=names)
        self._add_to_optimizer(group)
        self._added.append(group)
        for name in names:
            self._left_out.pop(name, None)

    def _in_any_optimizer(self) -> set[nn.Parameter]:
        held = Snapshot([self._model, *self._hooks], THOROUGH, {self._run_id}).objects()
        return {each for value in held if isinstance(value, Optimizer) for each in _parameters_of(value)}


def compressed_error(hook: str, name: str) -> UserError:
    return UserError(f'{hook} has unfrozen {name}, which frozen_dtype has compressed. {_USE_FREEZE_HOOK}')


def _describe_inserted(hook: str, name: str) -> str:
    return (
        f'{hook} has put {name} into optimizer.param_groups by hand, so the run cannot be resumed. Have it '
        'call only requires_grad_(True), or add_param_group as well.'
    )


def _parameters_of(optimizer: Optimizer) -> set[nn.Parameter]:
    return {parameter for group in optimizer.param_groups for parameter in group['params']}
