"""On resuming, change the datasets again as hooks had changed them before the checkpoint."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from imoe.data.places import MISSING, Place, fill, find, is_within, put, spell
from imoe.data.snapshot import THOROUGH, Change
from imoe.engine.data_changes import Assignment, Call, DataChanges, Observation
from imoe.engine.hook import Hook, is_repeatable
from imoe.engine.media import MediaQueue
from imoe.errors import UserError
from imoe.seeding import preserving_random_state, set_global_random_state
from imoe.tensors import local

if TYPE_CHECKING:
    from imoe.engine.runner import Runner

_OF_THAT_TIME = ('iter', 'position', 'skipped', 'metrics', 'val_metrics')


class Replay:
    """Make it before the hooks' state is loaded, and ``run`` it after their ``before_train``.

    Args:
        data: With the record of the checkpoint. The changes of hooks that are gone are dropped from it.
        reload: Loads the checkpoint's weights and optimizer state once more.
        altered: The hooks whose settings, or whose data's, are no longer the checkpoint's.
    """

    def __init__(
        self, runner: 'Runner', data: DataChanges, reload: Callable[[], None], altered: Collection[str]
    ) -> None:
        self._data = data
        self._reload = reload
        self._altered = altered
        self._hooks = {hook.name: hook for hook in runner.hooks if hook.watched}
        for call in data.calls:
            if call.hook in self._hooks and not is_repeatable(self._hooks[call.hook], call.stage):
                raise UserError(
                    f'The checkpoint asks to call {call.hook}.{call.stage}, which is no stage of that hook. '
                    'To go on without it, give its entry of custom_hooks another name.'
                )
        called = {call.hook for call in data.calls} & self._hooks.keys()
        self._first_states = {name: copy.deepcopy(self._hooks[name].state_dict()) for name in called}
        self._start = Observation(data.snapshot(THOROUGH), THOROUGH) if called else None
        self._failures: dict[str, str] = {}  # By hook.
        self._lost: set[str] = set()  # The hooks whose changes cannot be made at all.
        self._skipped: set[Place] = set()  # Where the object of that time is not made again.

    def run(self, runner: 'Runner') -> None:
        """A collective."""
        data = self._data
        repeats = runner.world.max(bool(self._start))
        before = _checksum(runner) if repeats else None
        made = self._take_back_own_work()
        with self._keeping_state(runner):
            for number, call in enumerate(data.calls):
                self._assign_all(call.earlier)
                if call.hook in self._hooks:
                    self._repeat(runner, call, number, made.get(call.hook))
                else:
                    self._failures.setdefault(call.hook, '')
            self._assign_all(list(data.assignments.values()))
        if repeats and runner.world.max(_checksum(runner) != before):
            self._reload()
        runner.world.each(lambda: self._report(runner))
        data.follow('A hook')

    def _take_back_own_work(self) -> dict[str, dict[Place, tuple[Call, Change]]]:
        """By hook: the objects that ``before_train`` has made again, each with the call that first left it.

        Such a hook needs no repeat. Its objects are taken out, to be put back in their turn.
        """
        if self._start is None:
            return {}
        self._start.collect()
        changes = self._start.by_place
        last: dict[str, dict[Place, tuple[Call, str]]] = {}
        for call in self._data.calls:
            places = dict(call.objects)
            earlier = last.get(call.hook, {})
            last[call.hook] = {place: each for place, each in earlier.items() if not is_within(place, places)}
            last[call.hook] |= {place: (call, digest) for place, digest in call.objects}
        made = {}
        for hook, objects in last.items():
            found = [changes[place] for place in objects if place in changes]
            expected = {place: digest for place, (_, digest) in objects.items()}
            if found and self._data.hashes(self._start, found, -1) == expected:
                made[hook] = {change.place: (objects[change.place][0], change) for change in found}
        for objects_made in made.values():
            for place, (_, change) in objects_made.items():
                if not change.in_place:
                    put(find(self._data.root, place[:-1]), place[-1], change.old)
        return made

    def _repeat(
        self, runner: 'Runner', call: Call, number: int, made: dict[Place, tuple[Call, Change]] | None
    ) -> None:
        if made is not None:
            self._assign_all(call.assignments)
            self._put_back(call, made)
            return
        for name in _OF_THAT_TIME:
            setattr(runner, name, copy.copy(call.runner[name]))
        if call.random:
            set_global_random_state(call.random)
        held = [(self._holder(each), each) for each in call.assignments]  # The call may move them.
        failure = None
        with self._data.observing(call.stage) as observation:
            try:
                getattr(self._hooks[call.hook], call.stage)(runner)
            except Exception as error:  # It matters only if an object is then missing.
                failure = error
        for holder, assignment in held:
            self._assign(holder, assignment)
        changes = observation.by_place
        found = [changes[place] for place, _ in call.objects if place in changes]
        hashes = self._data.hashes(observation, found, number)
        for place, digest in call.objects:
            if hashes.get(place) != digest and not self._is_cache(place):
                when = f'in {call.stage} at iteration {call.runner["iter"]}'
                outcome = f'fails with {failure!r}' if failure else 'leaves something else there'
                problem = f'changed {_name(place)} {when}. Called again, it {outcome}'
                self._failures.setdefault(call.hook, problem)
        call.objects = list(hashes.items())

    def _is_cache(self, place: Place) -> bool:
        """Whether reading samples changes it, which may be all that the hook had done."""
        snapshot = self._data.snapshot(THOROUGH)
        with suppress(Exception):
            dataset = find(self._data.root, place[: _depth(place)])
            for index in range(0, len(dataset), len(dataset) // 3 + 1):
                dataset[index]
        changed = [change.place for change in snapshot.changes()]
        return is_within(place, {each if isinstance(each[-1], str) else each[:-1] for each in changed})

    def _put_back(self, call: Call, made: dict[Place, tuple[Call, Change]]) -> None:
        for place, _ in call.objects:
            self._skipped.add(place)
            if place in made and made[place][0] is call:
                self._skipped = {other for other in self._skipped if not is_within(other, [place])}
                if not made[place][1].in_place:
                    put(find(self._data.root, place[:-1]), place[-1], made[place][1].new)

    def _assign_all(self, assignments: list[Assignment]) -> None:
        for assignment in assignments:
            if assignment.hook not in self._hooks:
                self._failures.setdefault(assignment.hook, '')
            elif not is_within(assignment.place[:-1], self._skipped):
                self._assign(self._holder(assignment), assignment)

    def _holder(self, assignment: Assignment) -> Any:
        with suppress(LookupError, TypeError):
            return find(self._data.root, assignment.place[:-1])
        return None

    def _assign(self, holder: Any, assignment: Assignment) -> None:
        try:
            _assign(holder, assignment)
        except (LookupError, TypeError):
            if not self._is_cache(assignment.place):
                problem = f'had set {_name(assignment.place)}, which no longer exists'
                self._failures.setdefault(assignment.hook, problem)
                self._lost.add(assignment.hook)

    def _report(self, runner: 'Runner') -> None:
        """Once the config has changed, a difference is expected, and what cannot be repeated is forgotten."""
        failures = self._failures
        is_expected = any(name not in self._hooks or name in self._altered for name in failures)
        for name, problem in failures.items():
            if not is_expected:
                raise UserError(
                    f'The run cannot be resumed exactly: {name} {problem}. Have its before_train make the '
                    'same change, from what its state_dict saves. To go on without the change, give its '
                    'entry of custom_hooks another name.'
                )
            problem = problem or 'had changed the data, and is no longer among the hooks'
            runner.logger.warning(f'{name} {problem}. The run will differ from an unbroken one.')
        self._data.forget(self._lost | (failures.keys() - self._hooks.keys()))

    @contextmanager
    def _keeping_state(self, runner: 'Runner') -> Iterator[None]:
        """Inside, the hooks that are called have their first state. All but the data is then put back."""
        with ExitStack() as undo:
            undo.enter_context(preserving_random_state(runner.world.device))
            for name in *_OF_THAT_TIME, '_stop', '_media':
                undo.callback(setattr, runner, name, getattr(runner, name))
            runner._media = MediaQueue()  # What the calls log is in the logs already.
            for group in runner.optimizer.param_groups:
                undo.callback(fill, group, dict(group))
            for name, state in self._first_states.items():
                hook = self._hooks[name]
                if type(hook).state_dict is not Hook.state_dict:
                    undo.callback(hook.load_state_dict, copy.deepcopy(hook.state_dict()))
                    hook.load_state_dict(state)
            yield


def _assign(holder: Any, assignment: Assignment) -> None:
    step = assignment.place[-1]
    value = MISSING if assignment.how == 'remove' else copy.deepcopy(assignment.value)
    if assignment.how == 'fill':
        target = find(holder, (step,))
        if not isinstance(value, np.ndarray | torch.Tensor) or value.shape == target.shape:
            fill(target, value)
            return
    put(holder, step, value)


@torch.no_grad()
def _checksum(runner: 'Runner') -> list[str]:
    """Changes when a hook writes to the weights or to the optimizer's state."""
    tensors = tree_leaves([list(runner.model.state_dict().values()), list(runner.optimizer.state.values())])
    shards = [
        local(tensor) for tensor in tensors if isinstance(tensor, torch.Tensor) and not tensor.is_sparse
    ]
    return [repr(shard.sum().item()) for shard in shards]


def _name(place: Place) -> str:
    """As in a config: ``train_data.dataset.transform``, or ``val_data.tasks.NAME.dataset``."""
    section, task = place[0][0], place[1][0]
    return f'{section}{f".tasks.{task}" if task else ""}.dataset{spell(place[_depth(place) :])}'


def _depth(place: Place) -> int:
    """How many of its steps lead to the dataset."""
    return 2 if place[0] == ('train_data',) else 3
