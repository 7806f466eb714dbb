"""Train from a config in any of its forms, from objects, or from both."""

import os
import re
import signal
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from imoe import builder
from imoe.arguments import CALLED_FROM_PYTHON, check_value
from imoe.builder.moved import follow_move
from imoe.builder.ready import wrap_objects
from imoe.builder.work_dir import work_dir_of
from imoe.checkpoint import CheckpointStore
from imoe.compat import load_config
from imoe.compat.loading import launched_processes, load_variables
from imoe.compat.mmengine.reading import Variables, has_mmengine_keys
from imoe.config import Config
from imoe.config.loading import make_config
from imoe.config.merging import merge
from imoe.config.settings import PathLike, Settings
from imoe.engine import Runner
from imoe.errors import UserError

Source: TypeAlias = PathLike | Config | Mapping[str, Any] | None

_SERIES = '.series'  # Tells run_2, the second run of run.py, from the first run of run_2.py.
_untrained: weakref.WeakValueDictionary[Path, Runner] = weakref.WeakValueDictionary()


def train(config: Source = None, *, resume: bool | PathLike = False, **keys: Any) -> Runner:
    """Build a Runner as ``build_runner`` does, train it, and return it.

    Raises:
        KeyboardInterrupt: After an interrupt, once the checkpoint is written, so that the code that follows
            does not take half a run for a whole one. Other signals raise ``SystemExit`` likewise.
    """
    runner = build_runner(config, resume=resume, **keys)
    runner.train()
    if runner.stop_signal and runner.iter < runner.total_iters:
        if runner.stop_signal == signal.SIGINT:
            raise KeyboardInterrupt(f'{runner.work_dir} holds iteration {runner.iter}. resume=True goes on.')
        raise SystemExit(128 + runner.stop_signal)
    return runner


def build_runner(config: Source = None, *, resume: bool | PathLike = False, **keys: Any) -> Runner:
    """Build everything that a run needs. ``train()`` then does the run.

    A model, dataset, optimizer, hook or metric may stand wherever a config has its ``dict(type=...)``. It is
    used as it is: a model keeps its weights, and is trained in place.

    Args:
        config: A Python or YAML file, the name of a shipped config, a dict, or None if ``keys`` say it all.
            A file or a dict may be MMEngine's.
        resume: True continues from the newest checkpoint in the work directory, if there is one. A path or
            URL continues from that checkpoint.
        keys: Config keys, laid over ``config`` as a file's are over its base. Without a ``work_dir``, each
            new run gets a numbered one of its own, and ``resume=True`` takes the last of them.
    """
    check_value(resume, bool | PathLike | None, 'resume')
    values = _read(config, wrap_objects(keys))
    Settings.of(values.to_dict())
    if resume:
        values = follow_move(values)
    is_shipped = isinstance(config, str) and not Path(config).expanduser().is_file()
    first = work_dir_of(values)
    if not values.get('work_dir') or (is_shipped and 'work_dir' not in keys):
        values.work_dir = str(_numbered(first, resume or values.get('resume_from')))
    place = work_dir_of(values).resolve()
    earlier = _untrained.pop(place, None)
    if earlier and not earlier._has_run:
        earlier._has_run = True  # A cell that is run again replaces its Runner, which must not train now.
        earlier.resources.close()
    token = CALLED_FROM_PYTHON.set(True)
    try:
        _untrained[place] = runner = builder.build_runner(values, resume)
    finally:
        CALLED_FROM_PYTHON.reset(token)
    if work_dir_of(values) != first and runner.rank == 0:
        (place / _SERIES).touch()
    return runner


def _read(config: Source, keys: dict[str, Any]) -> Config:
    if isinstance(config, str | os.PathLike):
        return load_config(config, keys)
    name = 'run'
    changes = []
    if isinstance(config, Config):
        name = config.filename or name
        changes = vars(config).get('_type_changes', [])
        config = config.to_dict()
    if not isinstance(config, Mapping | None):
        raise UserError(
            f'Found a {type(config).__name__} as the config, expected a path, a shipped name or a dict. '
            'Objects are given by their keys, such as model=...'
        )
    values = merge(wrap_objects(config or {}), None, [])
    if not has_mmengine_keys(values):
        return make_config(values, keys, Path(name), [Path.cwd()], changes)
    variables = Variables(values, helpers=(), folders=[Path(name).resolve().parent, Path.cwd()])
    translated, translation = load_variables(variables, keys, Path(name), launched_processes())
    translation.report.warn()
    return translated


def _numbered(first: Path, resume: bool | PathLike | None) -> Path:
    """Of ``first``, ``first_2`` and so on, the one to resume in, or else the one after the last in use."""
    folders = {1: first}
    for folder in first.parent.glob('*_*'):
        if match := re.fullmatch(rf'{re.escape(first.name)}_(\d+)', folder.name):
            folders[int(match[1])] = folder
    used = {n: folder for n, folder in folders.items() if CheckpointStore(folder / 'checkpoints').exists()}
    series = {n: folder for n, folder in folders.items() if n == 1 or (folder / _SERIES).exists()}
    # The last is resumed even if it died before its first checkpoint: an earlier one is another run.
    if resume is True or not used.keys() & series.keys():
        return series[max(series)]
    start = Path(resume).expanduser().resolve() if resume else None
    own = (folder for folder in used.values() if start and start.is_relative_to(folder.resolve()))
    taken = used.keys() | (folders.keys() - series.keys())
    return next(own, first.with_name(f'{first.name}_{max(taken) + 1}'))
