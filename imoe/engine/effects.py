"""Make what hooks do to the datasets and to frozen weights take effect, in workers and after a resume."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from imoe.engine.data_changes import DataChanges
from imoe.engine.frozen_weights import FrozenWeights
from imoe.engine.hook import Hook, is_repeatable
from imoe.engine.replay import Replay
from imoe.errors import UserError
from imoe.solver.build import Reserve

if TYPE_CHECKING:
    from imoe.engine.runner import Runner

FORMAT_VERSION = 1


class Effects:
    """Calls the hooks, and watches those that are ``watched``. Without any, it costs nothing."""

    def __init__(self, runner: 'Runner', reserve: Reserve) -> None:
        self.data = DataChanges(runner)
        self._weights = FrozenWeights(runner, reserve)
        self._replay: Replay | None = None
        self._is_replaying = False

    def prepare(self, runner: 'Runner') -> None:
        runner.model.train()
        trained = [module for module in runner.model.modules() if module.training]
        for hook in runner.hooks:
            self._call(runner, hook, 'prepare', hook.prepare)
        self._kept_in_evaluation = [module for module in trained if not module.training]

    def set_training_mode(self, runner: 'Runner') -> None:
        """Except for the modules that a ``prepare`` has put in evaluation mode."""
        runner.model.train()
        for module in self._kept_in_evaluation:
            module.training = False

    def call(self, runner: 'Runner', stage: str, method: Any) -> None:
        """``method`` is a hook's, for that stage."""
        self._call(runner, method.__self__, stage, method)

    def call_outside_stage(self, runner: 'Runner', method: Any) -> None:
        """The change is put down to the hook of ``method``, and not to one whose call is under way."""
        if not is_repeatable(getattr(method, '__self__', None), method.__name__):
            raise UserError(
                f'runner.call_hook was given {method.__qualname__}, expected a public method of a hook that '
                'takes (self, runner).'
            )
        with self.data.looking_away():
            self.call(runner, method.__name__, method)

    def _call(self, runner: 'Runner', hook: Hook, stage: str, method: Callable[['Runner'], None]) -> None:
        if self._is_replaying:  # A repeated call may evaluate, of which no other hook must hear.
            return
        if not hook.watched:
            method(runner)
        elif stage in ('prepare', 'before_train'):  # A resumed run calls these anyway.
            with self._weights.recording(hook.name, is_repeated=True):
                method(runner)
            self.data.follow(hook.name)
        else:
            with self._weights.recording(hook.name), self.data.recording(runner, hook, stage):
                method(runner)

    def catch_up(self, runner: 'Runner') -> None:
        """After ``before_train``: bring a resumed run's data and flags to where the hooks had left them."""
        if self._replay:
            self._is_replaying = True
            self._replay.run(runner)
            self._is_replaying = False
            self._weights.apply(runner)
            self._replay = None

    def state_dicts(self, runner: 'Runner') -> tuple[dict[str, Any], dict[str, Any] | None]:
        """What all ranks share, and this rank's changes to the data if they are its own. A collective."""
        if not any(hook.watched for hook in runner.hooks):
            return {}, None
        data = self.data.state_dict()
        state = {'format_version': FORMAT_VERSION, 'weights': self._weights.state_dict(), 'data': None}
        if runner.world.size > 1 and len(set(runner.world.gather(self.data.summary()))) > 1:
            return state, data
        return state | {'data': runner.world.first(lambda: data)}, None

    def load_state_dicts(
        self,
        runner: 'Runner',
        state: Mapping[str, Any],
        own: Mapping[str, Any] | None,
        reload: Callable[[], None],
        altered: Collection[str],
    ) -> None:
        """It precedes the state of the optimizer and of the hooks. The last arguments are ``Replay``'s."""
        if state['format_version'] > FORMAT_VERSION:
            raise UserError("The hooks' changes were stored by a newer imoe. Upgrade to resume.")
        data = state['data'] or own
        if data is None:
            raise UserError(
                'Hooks had changed the data differently on each rank, so the run can be resumed only on as '
                'many ranks as before. To use others, start a new run with --load-from.'
            )
        self._weights.load_state_dict(state['weights'])
        self.data.load_state_dict(data)
        self._replay = Replay(runner, self.data, reload, altered)
