"""Follow which weights hooks freeze and unfreeze, and which modules they put in evaluation mode."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from imoe.engine.optimized_weights import OptimizedWeights, compressed_error
from imoe.layers.frozen import list_matrices
from imoe.parallel.sharding import follow_frozen_weights
from imoe.solver.build import Reserve

if TYPE_CHECKING:
    from imoe.engine.runner import Runner

# By the name of a parameter or module: the hook that set its flag last, and the value.
_Flags = dict[str, tuple[str, bool]]


class FrozenWeights:
    """Keeps the flags that a resume must set again, and tells the optimizer of weights that are unfrozen."""

    def __init__(self, runner: 'Runner', reserve: Reserve) -> None:
        self._model = runner.model
        self._optimized = OptimizedWeights(runner, reserve)
        self._parameters = dict(runner.model.named_parameters())
        self._modules = dict(runner.model.named_modules())
        self._set: dict[str, _Flags] = {'requires_grad': {}, 'training': {}}

    @contextmanager
    def recording(self, hook: str, is_repeated: bool = False) -> Iterator[None]:
        """Goes around one call of a hook. What one that ``is_repeated`` on resuming sets is not saved."""
        before = self._read()
        try:
            yield
        except RuntimeError as error:  # torch itself refuses to unfreeze int8 and int4 weights.
            is_quantized = any(matrix.is_compressed for matrix in list_matrices(self._model))
            if is_quantized and 'can require gradients' in str(error):
                raise compressed_error(hook, 'a weight') from error
            raise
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
        return flags | self._optimized.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """It precedes the optimizer's state. The flags are set only by ``apply``."""
        for flag, own in ('requires_grad', self._parameters), ('training', self._modules):
            self._set[flag] = {name: value for name, value in state[flag].items() if name in own}
        self._optimized.load_state_dict(state)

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

    def _follow(self, hook: str, is_repeated: bool = False) -> None:
        follow_frozen_weights(self._model)
        self._optimized.take_unfrozen(hook, is_repeated)
