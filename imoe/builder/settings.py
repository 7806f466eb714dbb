"""A config parsed once into typed sections. All else in the builder reads these."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

import torch

from imoe.arguments import (
    NonNegativeInt,
    PositiveInt,
    at_most,
    check_value,
    construct,
    parameters_of,
    satisfies,
    under_key,
)
from imoe.builder.ready import class_of
from imoe.config.settings import DistSettings, LogSettings, PathLike, Section, Settings, refuse_replaced
from imoe.data.mixture import Sampling
from imoe.engine.hook import check_hook_class, level_to_priority, priority_number
from imoe.errors import ConfigError
from imoe.limits import MOST_PROCESSES
from imoe.parallel.layout import Layout
from imoe.pretrained.folders import HUB_PREFIX, with_hub_prefix
from imoe.protocols import StartsFromFolder, offers
from imoe.registry import HOOKS, MODELS

_Workers = Annotated[NonNegativeInt, at_most(MOST_PROCESSES)]
_Options = TypeVar('_Options')
_Part = TypeVar('_Part')


@dataclass(frozen=True)
class Data:
    dataset: Section
    batch_size: PositiveInt
    num_workers: _Workers = 0
    pin_memory: bool | None = None
    collate_fn: Any = field(default=None, kw_only=True)


@dataclass(frozen=True)
class TrainData(Data):
    global_batch_size: PositiveInt | None = None
    shuffle: bool = True
    drop_last: bool = False


@dataclass(frozen=True)
class ValData(Data):
    metrics: Sequence[Section] = ()


@dataclass(frozen=True)
class TestData(ValData):
    is_run_eval: bool = True


@dataclass(frozen=True)
class TrainTask:
    dataset: Section
    batch_size: PositiveInt
    collate_fn: Any = field(default=None, kw_only=True)
    weight: Annotated[float, satisfies(lambda x: 0 < x < math.inf, 'a number above 0')] = 1.0
    shuffle: bool = True


@dataclass(frozen=True)
class Tasks:
    tasks: dict[str, Section | None]  # None takes out a task that a base config has.


@dataclass(frozen=True)
class TrainTasks(Tasks):
    sampling: Sampling = 'weighted'
    together: bool = False
    global_micro_batches: PositiveInt | None = None
    num_workers: _Workers = 0
    pin_memory: bool | None = None


@dataclass(frozen=True)
class TestTasks(Tasks):
    is_run_eval: bool = True


# The schemas of a section with one dataset, of a section with tasks, and of each of those tasks.
SECTIONS = {
    'train_data': (TrainData, TrainTasks, TrainTask),
    'val_data': (ValData, Tasks, ValData),
    'test_data': (TestData, TestTasks, ValData),
}
_REPLACED = {
    'samples_per_gpu': 'Use batch_size.',
    'workers_per_gpu': 'Use num_workers.',
    'data': 'Use dataset.',
    'sampler': 'The order follows from seed and shuffle.',
}


@dataclass(frozen=True)
class DataSection(Generic[_Options, _Part]):
    """``train_data``, ``val_data`` or ``test_data``.

    Attributes:
        key: Which of the three it is.
        options: The section's own keys.
        parts: What describes each dataset, by task. Without tasks, ``options`` does, under None.
    """

    key: str
    options: _Options
    parts: dict[str | None, _Part]

    @property
    def tasks(self) -> list[str]:
        return [task for task in self.parts if task is not None]

    def key_of(self, task: str | None) -> str:
        return self.key if task is None else f'{self.key}.tasks.{task}'


TrainSection = DataSection[TrainData | TrainTasks, TrainData | TrainTask]
ValSection = DataSection[ValData | Tasks, ValData]
TestSection = DataSection[TestData | TestTasks, ValData]


@dataclass(frozen=True)
class LoadFrom:
    path: PathLike
    allow_missing: Sequence[str] = ()
    strict: bool = False


@dataclass(frozen=True)
class AutoScale:
    base_batch_size: PositiveInt


class HookEntry(NamedTuple):
    """An entry of ``custom_hooks``: what builds the hook, and the attributes that it then gets."""

    key: str
    cls: Any
    section: Section
    attributes: dict[str, Any]


@dataclass(frozen=True)
class RunSettings(Settings):
    """``Settings`` with the sections that the builder itself reads. The rest go to constructors."""

    layout: Layout = field(default_factory=Layout)
    dist: DistSettings = field(default_factory=DistSettings)
    log: LogSettings = field(default_factory=LogSettings)
    initial_weights: LoadFrom | None = None
    lr_scaling: AutoScale | None = None
    scheduler: Section | None = None  # ``lr_config`` without the next key, which belongs to its hook.
    advance_on_skip: bool = False
    hooks: Sequence[HookEntry] = ()
    train: TrainSection | None = None
    val: ValSection | None = None
    test: TestSection | None = None

    @property
    def data_sections(self) -> list[DataSection]:
        return [section for section in (self.train, self.val, self.test) if section]

    @property
    def validation(self) -> ValSection | TestSection | None:
        """The section evaluated during training. As in iMIX, ``test_data`` serves if it is the only one."""
        if self.val is None and self.test and self.test.options.is_run_eval:
            return self.test
        return self.val

    @property
    def train_tasks(self) -> list[str]:
        return self.train.tasks if self.train else []

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        if self.fp16 is not None:
            return torch.float16
        return torch.bfloat16 if self.bf16 else None

    @property
    def mirror(self) -> str | None:
        return (self.checkpoint_config or {}).get('mirror')

    @property
    def tuned_only(self) -> bool:
        return bool((self.checkpoint_config or {}).get('tuned_only'))

    @property
    def base_path(self) -> PathLike | None:
        """Where a checkpoint of only the tuned weights finds the others, if they have been moved."""
        path = self.initial_weights.path if self.initial_weights else None
        if path is None and self.starts_from_folder:
            path = with_hub_prefix(self.model['path'])
        return None if str(path).startswith(HUB_PREFIX) else path

    @property
    def starts_from_folder(self) -> bool:
        """Whether the model's section names a Hugging Face folder, whose weights the builder reads."""
        return offers(MODELS.lookup(self.model, 'model')[0], StartsFromFolder)


def parse_sections(settings: Settings) -> RunSettings:
    """``custom_imports`` must have been imported, since hooks are looked up."""
    load_from = settings.load_from
    if isinstance(load_from, PathLike):
        load_from = {'path': load_from}
    scaling = settings.auto_scale_lr
    scheduler = dict(settings.lr_config or {})
    advance_on_skip = scheduler.pop('advance_on_skip', False)
    check_value(advance_on_skip, bool, 'lr_config.advance_on_skip')
    return RunSettings(
        **vars(settings),
        layout=construct(Layout, settings.parallel or {}, 'parallel'),
        dist=DistSettings(**settings.dist_params or {}),
        log=LogSettings(**settings.log_config or {}),
        initial_weights=None if load_from is None else construct(LoadFrom, load_from, 'load_from'),
        lr_scaling=None if scaling is None else construct(AutoScale, scaling, 'auto_scale_lr'),
        scheduler=scheduler or None,
        advance_on_skip=advance_on_skip,
        hooks=[_parse_hook(entry, index) for index, entry in enumerate(settings.custom_hooks or ())],
        train=_parse_data(settings.train_data, 'train_data'),
        val=_parse_data(settings.val_data, 'val_data'),
        test=_parse_data(settings.test_data, 'test_data'),
    )


def _parse_hook(entry: Section, index: int) -> HookEntry:
    """A ``level`` or ``name`` that the hook's constructor asks for is an ordinary argument."""
    key = f'custom_hooks[{index}]'
    target, _ = HOOKS.lookup(entry, key)
    taken = entry.keys() & {'priority', 'level', 'name'} - parameters_of(target)[0].keys()
    attributes = {}
    with under_key(key):
        check_hook_class(class_of(target))
        if 'priority' in entry and 'level' in taken:
            raise ConfigError('level', 'is another way to give priority. Give only one of them.')
        if 'priority' in entry:
            attributes['priority'] = priority_number(entry['priority'])
        if 'level' in taken:
            attributes['priority'] = level_to_priority(entry['level'])
        if 'name' in taken:
            check_value(entry['name'], str, 'name')
            attributes['name'] = entry['name']
    section = {name: value for name, value in entry.items() if name not in taken}
    return HookEntry(key, class_of(target), section, attributes)


def _parse_data(section: Section | None, key: str) -> DataSection | None:
    if section is None:
        return None
    without_tasks, with_tasks, of_task = SECTIONS[key]
    refuse_replaced(section, key, _REPLACED)
    if 'tasks' not in section:
        options = construct(without_tasks, section, key)
        return DataSection(key, options, {None: options})
    for name in sorted(section.keys() & {'dataset', 'batch_size', 'metrics', 'shuffle'}):
        problem = 'cannot stand beside tasks: give each task its own. _delete_=True drops what a base has.'
        raise ConfigError(f'{key}.{name}', problem)
    if key == 'train_data' and 'global_batch_size' in section:
        raise ConfigError(f'{key}.global_batch_size', 'varies with the tasks. Use global_micro_batches.')
    options = construct(with_tasks, section, key)
    return DataSection(key, options, _parse_tasks(section['tasks'], of_task, f'{key}.tasks'))


def _parse_tasks(tasks: Mapping[Any, Section | None], schema: type, key: str) -> dict[str | None, Any]:
    parts: dict[str | None, Any] = {}
    for name, section in tasks.items():
        if section is None:
            continue
        if not (isinstance(name, str) and name) or '/' in name:
            raise ConfigError(key, f'found the name {name!r}, expected a string without a slash.')
        refuse_replaced(section, f'{key}.{name}', _REPLACED)
        parts[name] = construct(schema, section, f'{key}.{name}')
    if not parts:
        raise ConfigError(key, 'found none, expected dict(NAME=dict(dataset=..., batch_size=...)).')
    return parts
