"""Read a config file, and refuse whatever in it would have no effect."""

import copy
import difflib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.config.config import RESERVED_KEYS

from imoe.config.evaluation import evaluate
from imoe.config.imports import locate_imports, searching
from imoe.config.merging import DELETE, TypeChange, apply_overrides
from imoe.config.nesting import check_nesting
from imoe.config.settings import KEYS
from imoe.config.shipped import PREFIX, bare_name, shipped_configs, shipped_path
from imoe.config.sources import Source, read_source
from imoe.errors import ConfigError, UserError, suggest
from imoe.logs import logger


def load_config(path: str | os.PathLike, overrides: Mapping[str, Any] | None = None) -> Config:
    """Read a Python config with its ``_base_`` files.

    Args:
        path: The file, or the name of a shipped config, such as ``moe_lm/quickstart``. Many of those share a
            file name, so a name brings its own default ``work_dir``: ``work_dirs/moe_lm_quickstart``.
        overrides: Values by dotted key, as ``--cfg-options`` gives them.

    Returns:
        The config without its helper variables: those that a file reads, and those that start with ``_``.
    """
    return load_source(*find_source(path), overrides or {})


def find_source(path: str | os.PathLike) -> tuple[Source, str | None]:
    """The parsed file with its bases, and the shipped name if it was given by one."""
    file, name = _locate(os.fspath(path))
    return read_source(file), name


def folders_of(source: Source) -> list[Path]:
    """Where a config's own modules may lie."""
    return [*dict.fromkeys(file.path.resolve().parent for file in reversed(source.lineage())), Path.cwd()]


def load_source(source: Source, name: str | None, overrides: Mapping[str, Any]) -> Config:
    """As ``load_config``, for what ``find_source`` has found."""
    files = source.lineage()
    for file in files:
        if file.mmengine_form:
            raise UserError(file.mmengine_form)
        _refuse_misspelt_base(file)
        _check_overridden(file.assigned - file.read, file.lineage()[:-1], str(file.path))
    _check_overridden({key.split('.')[0] for key in overrides}, files, '--cfg-options')

    folders = folders_of(source)
    changes: list[TypeChange] = []
    with searching(folders):
        values = evaluate(source, changes)
    helpers = {name for file in files for name in file.read} - KEYS
    values = {key: value for key, value in values.items() if key not in helpers and key[0] != '_'}
    config = make_config(values, overrides, source.path, folders, changes)
    if name and not config.get('work_dir'):
        config.work_dir = f'work_dirs/{name.replace("/", "_")}'
    return config


def make_config(
    values: dict[str, Any],
    overrides: Mapping[str, Any],
    path: Path,
    folders: Sequence[Path] = (),
    changes: Sequence[TypeChange] = (),
) -> Config:
    """The config of the file that gave ``values``. Its ``custom_imports`` may lie in ``folders``."""
    changes = list(changes)
    overridden = {key.split('.')[0] for key in overrides}
    check_nesting(values)
    values = apply_overrides(values, overrides, changes)
    if isinstance(values.get('custom_imports'), Mapping):
        values['custom_imports'] = locate_imports(values['custom_imports'], folders)
    for name in (values.keys() | overridden) & {*RESERVED_KEYS, DELETE}:
        raise ConfigError(name, f'unknown key. {suggest(name, KEYS)}')
    config = Config(values, cfg_text=' ', filename=path)
    object.__setattr__(config, '_type_changes', changes)  # Plain assignment would make it a config key.
    object.__setattr__(config, '_overridden', overridden)
    return config


def explain_stray_keys(error: ConfigError, config: Config, check: Callable[[dict], object]) -> ConfigError:
    """If ``error`` is about a key left over from a section's former type, name all such keys and the fix."""
    for change in vars(config).get('_type_changes', []):
        values = copy.deepcopy(config.to_dict())
        stray = []
        latest = error
        while 'unknown key' in latest.problem and latest.key in [f'{change.key}.{k}' for k in change.kept]:
            section = values
            *parents, name = latest.key.split('.')
            for parent in parents:
                section = section[parent]
            del section[name]
            stray.append(name)
            try:
                check(values)
                break
            except ConfigError as next_error:
                latest = next_error
        if stray:
            return ConfigError(
                change.key,
                f'its new type does not take {", ".join(stray)}, inherited from {change.old_type!r}. '
                f'Add _delete_=True to {change.key} to replace the section instead of merging into it.',
            )
    return error


def _locate(text: str) -> tuple[Path, str | None]:
    """The file, and the shipped name if it was given by one. A file of the user's wins over a shipped one."""
    path, name = Path(text).expanduser(), bare_name(text)
    if text.startswith(PREFIX):
        return shipped_path(text), name
    if path.is_file() or name not in shipped_configs():
        return path, None
    own = Path(f'{name}.py')
    return own if own.is_file() else shipped_path(name), name


def _refuse_misspelt_base(file: Source) -> None:
    for name in sorted(file.assigned - file.read - {'_base_'}):
        if name[0] == '_' and difflib.get_close_matches(name.lower(), ['_base_'], cutoff=0.85):
            raise ConfigError(name, f"unknown key in {file.path}. Did you mean '_base_'?")


def _check_overridden(names: Iterable[str], earlier: list[Source], where: str) -> None:
    """A file runs before anything overrides it, so what it computed from a variable cannot follow."""
    for name in sorted(set(names) - {'_base_', '_'}):
        reader = next((file for file in earlier if name in file.read), None)
        if reader and name not in KEYS:
            raise ConfigError(
                name,
                f'setting it in {where} has no effect: it is a helper variable that {reader.path} has '
                'already used. Set the keys that were computed from it instead.',
            )
        if reader:
            logger.warning(f'{where} sets {name}, but what {reader.path} computed from it keeps its value.')
