"""Follow which weights hooks freeze and unfreeze, and which modules they put in evaluation mode."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import nn

from imoe.errors import UserError
from imoe.layers.frozen import list_matrices
from imoe.layers.modules import copied_modules
from imoe.parallel.sharding import follow_frozen_weights
from imoe.solver.build import Reserve

if TYPE_CHECKING:
    from imoe.engine.runner import Runner

# By the name of a parameter or module: the hook that set its flag last, and the value.
_Flags = dict[str, tuple[str, bool]]


class FrozenWeights:
    """Gives the optimizer the weights that are unfrozen, and keeps the flags that a resume must set again.

    Args:
        reserve: The optimizer's groups for the weights that were frozen when it was built.
    """

    def __init__(self, runner: 'Runner', reserve: Reserve) -> None:
        self._model = runner.model
        self._optimizer = runner.optimizer
        self._reserve = reserve
        self._parameters = dict(runner.model.named_parameters())
        self._modules = dict(runner.model.named_modules())
        optimized = self._optimized()
        frozen = {name: each for name, each in self._parameters.items() if not each.requires_grad}
        self._left_out = {name for name, each in frozen.items() if each not in optimized}
        self._joined: list[str] = []
        self._added: dict[
            str, str
        ] = {}  # The parameters that a hook gave the optimizer itself, and the hook.
        self._set: dict[str, _Flags] = {'requires_grad': {}, 'training': {}}

    @contextmanager
    def recording(self, hook: str, is_repeated: bool = False) -> Iterator[None]:
        """Goes around one call of a hook. What one that ``is_repeated`` on resuming sets is not saved."""
        before = self._read()
        yield
        after = self._read()
        if before == after:
            return
        for flag, names in ('requires_grad', self._parameters), ('training', self._modules):
            for name, old, new in zip(names, before[flag], after[flag], strict=True):
                if old != new and not is_repeated:
                    self._set[flag][name] = hook, new
        self._follow(hook, is_repeated)

    def state_dict(self) -> dict[str, Any]:
        """Pipeline stages have different keys."""
        flags = {flag: dict(flags) for flag, flags in self._set.items()}
        return flags | {'joined': dict.fromkeys(self._joined), 'added': dict(self._added)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """It precedes the optimizer's state. The flags are set only by ``apply``."""
        for name, hook in state['added'].items():
            raise UserError(
                f'The run cannot be resumed exactly: {hook} gave the optimizer a group for {name}, which a '
                'checkpoint does not hold. Start a new run with --load-from, and have the hook call only '
                'requires_grad_(True). paramwise_cfg gives such weights their learning rate.'
            )
        for flag, own in ('requires_grad', self._parameters), ('training', self._modules):
            self._set[flag] = {name: value for name, value in state[flag].items() if name in own}
        for name in state['joined']:
            if name in self._left_out and self._parameters[name] in self._reserve:
                self._join(name)

    def apply(self, runner: 'Runner') -> None:
        """Set the saved flags, unless the hook that had set them is gone."""
        present = {hook.name for hook in runner.hooks}
        for hook in sorted({hook for flags in self._set.values() for hook, _ in flags.values()} - present):
            runner.logger.warning(f'{hook} is no longer among the hooks, so what it froze or unfroze is not.')
        for flag, own in ('requires_grad', self._parameters), ('training', self._modules):
            self._set[flag] = {name: value for name, value in self._set[flag].items() if value[0] in present}
            for name, (_, value) in self._set[flag].items():
                setattr(own[name], flag, value)
        self._follow('A hook')

    def _read(self) -> dict[str, list[bool]]:
        return {
            'requires_grad': [parameter.requires_grad for parameter in self._parameters.values()],
            'training': [module.training for module in self._modules.values()],
        }

    def _optimized(self) -> set[nn.Parameter]:
        return {parameter for group in self._optimizer.param_groups for parameter in group['params']}

    def _follow(self, hook: str, is_repeated: bool = False) -> None:
        follow_frozen_weights(self._model)
        unfrozen = [
            name for name, each in self._parameters.items() if each.requires_grad and name in self._left_out
        ]
        if not unfrozen:
            return
        copies = {each for module in copied_modules(self._model) for each in module.parameters()}
        compressed = {matrix.weight for matrix in list_matrices(self._model) if matrix.is_compressed}
        optimized = self._optimized()
        for name in unfrozen:
            parameter = self._parameters[name]
            if parameter in copies:  # A teacher gets no gradients in any case.
                continue
            if parameter in compressed:
                problem = 'which frozen_dtype has compressed. Leave it trainable in the config, and freeze it'
                raise UserError(f'{hook} has unfrozen {name}, {problem} with FreezeHook.')
            if parameter in optimized:
                self._left_out.remove(name)
                self._added |= {} if is_repeated else {name: hook}
                continue
            if parameter not in self._reserve:
                problem = (
                    'for which the optimizer was built without a group. Leave it trainable in the config'
                )
                raise UserError(f'{hook} has unfrozen {name}, {problem}, and freeze it with FreezeHook.')
            self._join(name)

    def _join(self, name: str) -> None:
        self._reserve.join(self._optimizer, self._parameters[name], name)
        self._left_out.remove(name)
        self._joined.append(name)
