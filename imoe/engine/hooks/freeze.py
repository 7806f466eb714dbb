"""Freeze weights for a part of the run."""

from typing import Annotated, Any

from torch import nn

from imoe.arguments import NonNegativeInt, PositiveInt, satisfies
from imoe.engine.hook import Hook, idempotent
from imoe.engine.runner import Runner
from imoe.errors import ConfigError
from imoe.protocols import ignores_weights
from imoe.registry import HOOKS
from imoe.solver import matching_parameters

_Patterns = Annotated[list[str], satisfies(lambda given: given and all(given), 'one or more patterns')]


@HOOKS.register_module()
class FreezeHook(Hook):
    """Keeps parameters frozen from ``begin`` until ``end``. Where such hooks overlap, frozen prevails.

    Args:
        params: Patterns, as in ``optimizer.frozen``.
        begin: The number of updates after which they are frozen.
        end: The number after which they train again; by default, never.
        by_epoch: Count both in epochs.
        eval_mode: Keep the modules whose parameters are all frozen in evaluation mode, so that BatchNorm's
            statistics stay as they are, and dropout is off.
    """

    def __init__(
        self,
        params: _Patterns,
        begin: NonNegativeInt = 0,
        end: PositiveInt | None = None,
        by_epoch: bool = False,
        eval_mode: bool = False,
    ) -> None:
        if end is not None and end <= begin:
            raise ConfigError('end', f'found {end}, expected a number above begin ({begin}).')
        self._wanted: dict[str, Any] = {'params': list(params), 'eval_mode': eval_mode}
        self._begin, self._end = begin, end
        self._by_epoch = by_epoch
        self._applied: dict[str, Any] | None = None  # The settings that are in force.
        self.frozen: set[nn.Parameter | nn.Module] = set()

    @ignores_weights
    def prepare(self, runner: Runner) -> None:
        self._model = runner.model
        groups = runner.optimizer.param_groups
        self._trained = {parameter for group in groups for parameter in group['params']}
        for pattern in self._wanted['params']:
            found = self._trained.intersection(matching_parameters(runner.model, pattern))
            if not runner.world.max(bool(found)):  # A pipeline stage holds only some.
                problem = f'{pattern!r} matches no parameter that the config trains.'
                raise ConfigError(f'{self.name}.params', problem)

    @idempotent
    def before_train_iter(self, runner: Runner) -> None:
        now = runner.epoch if self._by_epoch else runner.iter
        is_frozen = self._begin <= now and (self._end is None or now < self._end)
        wanted = self._wanted if is_frozen else None
        if wanted == self._applied:
            return
        earlier = self.frozen
        self._select(wanted)
        others = [hook.frozen for hook in runner.hooks if isinstance(hook, FreezeHook)]
        for part in earlier.difference(*others):
            _set_trained(part, True)
        for part in self.frozen:
            _set_trained(part, False)

    def state_dict(self) -> dict[str, Any]:
        return {'applied': self._applied}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._select(state['applied'])

    def _select(self, settings: dict[str, Any] | None) -> None:
        self._applied = settings
        self.frozen = set()
        if settings is None:
            return
        named = {each for pattern in settings['params'] for each in matching_parameters(self._model, pattern)}
        self.frozen.update(named & self._trained)
        if settings['eval_mode']:
            for module in self._model.modules():
                own = set(module.parameters())
                if own and own <= named:
                    self.frozen.update(part for part in module.modules() if part is not self._model)


def _set_trained(part: nn.Parameter | nn.Module, trained: bool) -> None:
    if isinstance(part, nn.Module):
        part.training = trained
    else:
        part.requires_grad_(trained)
