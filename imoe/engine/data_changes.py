"""Notice what hooks change in the datasets, and keep a record of it for checkpoints.

Plain values are recorded as they are. A checkpoint cannot hold other objects, so for those the hook's call is
recorded, which ``imoe.engine.replay`` repeats on resuming.
"""

import copy
import itertools
import operator
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from imoe.checkpoint import check_state
from imoe.data.loader import BatchSource
from imoe.data.object_hash import describe, stable_hash
from imoe.data.places import MISSING, Place, is_within, spell
from imoe.data.snapshot import QUICK, SCALARS, THOROUGH, Change, Detail, Snapshot
from imoe.engine.hook import Hook
from imoe.errors import ConfigError, UserError
from imoe.seeding import global_random_state

if TYPE_CHECKING:
    from imoe.engine.runner import Runner

# What is larger is made again by its hook, and not written into every checkpoint.
_SAVED_ITEMS, _SAVED_BYTES = 2**18, 2**28
_CONTAINERS = (dict, list, set, np.ndarray, torch.Tensor)


class Assignment(NamedTuple):
    """A plain value that a hook has set. ``how`` is ``'set'``, ``'fill'`` (in place) or ``'remove'``."""

    hook: str
    place: Place
    how: str
    value: Any


@dataclass
class Call:
    """A call of a hook that a resumed run repeats.

    Attributes:
        earlier: What was assigned between the recorded call before it and this one.
        runner: The counters and metrics of that time.
        random: The state of the global generators, if the hook drew from them.
        objects: The places at which it left objects, each with their hash.
        assignments: The plain values that it set.
    """

    earlier: list[Assignment]
    hook: str
    stage: str
    runner: dict[str, Any]
    random: Any
    objects: list[tuple[Place, str]]
    assignments: list[Assignment]


@dataclass
class Observation:
    """What one call of a hook has changed, complete once the call has returned."""

    snapshot: Snapshot
    detail: Detail
    by_place: dict[Place, Change] = field(default_factory=dict)

    def collect(self) -> None:
        for change in self.snapshot.changes():
            first = self.by_place.pop(change.place, change)
            if change.in_place and first.in_place:
                self.by_place[change.place] = change
            elif first.old is not change.new:
                self.by_place[change.place] = change._replace(old=first.old)


class DataChanges:
    """Watches the training and validation datasets during hooks' calls.

    Attributes:
        root: Leads to all datasets.
        calls: With ``assignments``, which came after the last of them, the record of all changes.
        is_stale: Whether the training data has changed since the batches on their way were requested.
    """

    def __init__(self, runner: 'Runner') -> None:
        sets = runner.evaluator.sets if runner.evaluator else {}
        self._training = runner.loader
        self._loaders: list[BatchSource] = [runner.loader, *(each.loader for each in sets.values())]
        self.root = {
            'train_data': runner.loader.datasets,
            'val_data': {task: each.loader.datasets for task, each in sets.items()},
        }
        self.calls: list[Call] = []
        self.assignments: dict[Place, Assignment] = {}
        self.is_stale = False
        self._sizes = self._measure()
        own = [runner, runner.executor, runner.optimizer, runner.evaluator, *self._loaders]
        self._excluded = {id(part): 'the run' for part in [*own, *runner.model.modules()]}
        self._quick: Snapshot | None = None
        self._open: list[Observation] = []
        # Objects that a hook has taken out, and may put back after they have filled caches of their own.
        self._removed: dict[int, tuple[weakref.ref, str]] = {}

    @contextmanager
    def recording(self, runner: 'Runner', hook: Hook, stage: str) -> Iterator[None]:
        """Goes around one call of a hook in the loop."""
        attributes = list(vars(hook).values())
        random = global_random_state()
        counters: dict[str, Any] = dict(iter=runner.iter, position=runner.position, skipped=runner.skipped)
        with self.observing(stage) as observation:
            yield
        if not observation.by_place:
            return
        self.follow(hook.name)
        objects, assignments = self._sort(hook, observation)
        # Attributes that no state_dict saves, such as a flag that the change was made, come back by the call.
        now = vars(hook).values()
        remembers = len(attributes) != len(now) or not all(map(operator.is_, attributes, now))
        if not (objects or (remembers and type(hook).state_dict is Hook.state_dict)):
            self._assign(assignments)
            return
        counters |= dict(metrics=_numbers(runner.metrics), val_metrics=_numbers(runner.val_metrics))
        drew = random != global_random_state()
        hashes = list(self.hashes(observation, objects, len(self.calls)).items())
        earlier = list(self.assignments.values())
        self.calls.append(
            Call(earlier, hook.name, stage, counters, random if drew else None, hashes, assignments)
        )
        self.assignments = {}

    @contextmanager
    def observing(self, stage: str) -> Iterator[Observation]:
        """What the datasets change themselves, while they are read between two calls, is left out."""
        detail = QUICK if stage.endswith(('_iter', '_backward')) else THOROUGH
        observation = Observation(self.snapshot(detail), detail)
        self._open.append(observation)
        try:
            yield observation
        finally:
            self._open.pop()
        observation.collect()

    @contextmanager
    def looking_away(self) -> Iterator[None]:
        """Goes around an evaluation or another hook's call, which is not the work of the hook that asks."""
        for observation in self._open[-1:]:
            observation.collect()
            for loader in self._loaders[1:]:
                loader.refresh()
        yield
        for observation in self._open[-1:]:
            places = observation.snapshot.places
            observation.snapshot = Snapshot(self.root, observation.detail, self._excluded)
            observation.snapshot.places.update(places)

    def take_news(self) -> bool:
        """Whether the training data has changed since this was last asked."""
        is_stale, self.is_stale = self.is_stale, False
        return is_stale

    def snapshot(self, detail: Detail) -> Snapshot:
        if detail is not QUICK:
            return Snapshot(self.root, detail, self._excluded)
        if self._quick is None or not self._quick.is_current():
            self._quick = Snapshot(self.root, detail, self._excluded)
        return self._quick

    def follow(self, hook: str) -> None:
        """Have the loaders read the datasets as they are now, or refuse what they cannot follow."""
        for key, size in self._measure().items():
            if size != self._sizes.get(key):
                raise UserError(
                    f'{hook} has changed {key} from {self._sizes.get(key)} to {size}. Positions, epochs '
                    'and schedules follow from it, so it is fixed for a run. Resume with another config.'
                )
        for loader in self._loaders:
            loader.refresh()
        self.is_stale = True

    def hashes(self, observation: Observation, changes: list[Change], number: int) -> dict[Place, str]:
        """Of the objects that call ``number`` has left. Those that were there before count by their names."""
        names = {key: name for key, (alive, name) in self._removed.items() if alive() is not None}
        names |= {key: spell(place) for key, place in observation.snapshot.places.items()}
        names |= self._excluded
        hashes = {}
        for change in changes:
            own_name = names.pop(id(change.new), None) if change.in_place else None
            hashes[change.place] = stable_hash(change.new, names)
            if own_name:
                names[id(change.new)] = own_name
            with suppress(TypeError):  # Lists and dicts have no weak references.
                self._removed[id(change.old)] = weakref.ref(change.old), f'{number}{spell(change.place)}'
        return hashes

    def state_dict(self) -> dict[str, Any]:
        """Named tuples become plain ones."""
        calls = [
            vars(call) | {key: list(map(tuple, vars(call)[key])) for key in ('earlier', 'assignments')}
            for call in self.calls
        ]
        return {'calls': calls, 'assignments': list(map(tuple, self.assignments.values()))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.calls = [
            Call(
                **call
                | {key: [Assignment(*each) for each in call[key]] for key in ('earlier', 'assignments')}
            )
            for call in state['calls']
        ]
        self.assignments = {each[1]: Assignment(*each) for each in state['assignments']}

    def forget(self, hooks: Collection[str]) -> None:
        """Drop the changes of these hooks from the record."""
        calls = []
        pending: list[Assignment] = []
        for call in self.calls:
            pending += [each for each in call.earlier if each.hook not in hooks]
            if call.hook not in hooks:
                calls.append(replace(call, earlier=pending))
                pending = []
        pending += [each for each in self.assignments.values() if each.hook not in hooks]
        self.calls = calls
        self.assignments = {}
        for assignment in pending:
            self.assignments.pop(assignment.place, None)
            self.assignments[assignment.place] = assignment

    def summary(self) -> str:
        """Equal on ranks whose hooks have made the same changes."""
        calls = [(call.earlier, call.objects, call.assignments) for call in self.calls]
        return describe([calls, list(self.assignments.values())], {})[0]

    def _measure(self) -> dict[str, Any]:
        loader = self._training
        sizes = {
            f'the length of the training set{f" of {task}" if task else ""}': len(dataset)
            for task, dataset in loader.datasets.items()
        }
        fixed = ('batch_size', 'accumulation', 'global_batch_size')
        return sizes | {f'runner.loader.{name}': vars(loader).get(name) for name in fixed}

    def _sort(self, hook: Hook, observation: Observation) -> tuple[list[Change], list[Assignment]]:
        """The changes that only the hook can make again, and those that can be saved."""
        held = observation.snapshot.places.keys() | set(map(id, vars(hook).values()))
        objects: list[Change] = []
        assignments: dict[Place, Assignment] = {}
        for place, change in observation.by_place.items():
            # A copy would not follow what is later done to the original.
            is_shared = not change.in_place and id(change.new) in held and type(change.new) not in SCALARS
            if is_within(place, assignments):
                continue
            if change.new is MISSING:
                assignments[place] = Assignment(hook.name, place, 'remove', None)
            elif _can_be_saved(change.new) and not (is_shared and isinstance(change.new, _CONTAINERS)):
                how = 'fill' if change.in_place else 'set'
                value = change.new.detach() if isinstance(change.new, torch.Tensor) else change.new
                assignments[place] = Assignment(hook.name, place, how, copy.deepcopy(value))
            elif change.in_place or is_shared or not self._are_alike(change.old, change.new):
                objects.append(change)
        return objects, list(assignments.values())

    def _are_alike(self, old: Any, new: Any) -> bool:
        """A hook may assign an equal object in every update, which need not be recorded each time."""
        described, is_complete = describe(new, self._excluded)
        return is_complete and (described, True) == describe(old, self._excluded)

    def _assign(self, assignments: list[Assignment]) -> None:
        """Only the last value of each place is kept, so a change in every update adds nothing."""
        places = {assignment.place for assignment in assignments}
        earlier = self.assignments
        self.assignments = {place: each for place, each in earlier.items() if not is_within(place, places)}
        for assignment in assignments:
            if assignment.how == 'fill' and earlier.get(assignment.place, assignment).how != 'fill':
                assignment = assignment._replace(how='set')  # What it fills is not the first object there.
            self.assignments[assignment.place] = assignment


def _can_be_saved(value: Any) -> bool:
    pending = [value]
    items = size = 0
    while pending and items <= _SAVED_ITEMS:
        item = pending.pop()
        if isinstance(item, np.ndarray | torch.Tensor):
            size += item.nbytes
        elif isinstance(item, dict | list | tuple | set):
            items += len(item)
            pending += itertools.islice(item.values() if isinstance(item, dict) else item, _SAVED_ITEMS)
    if items > _SAVED_ITEMS or size > _SAVED_BYTES:
        return False
    try:
        check_state(value, 'value')
    except ConfigError:
        return False
    return True


def _numbers(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if type(value) in (int, float)}
