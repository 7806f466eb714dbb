"""One way to load a config, whether it is native or foreign."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from imoe import config as native
from imoe.compat.mmengine.reading import Variables, is_mmengine, read_variables
from imoe.compat.reader import is_yaml
from imoe.compat.translation import Translation, compose_variables, refuse_sets, translate, translate_file
from imoe.config.loading import find_source, load_source, make_config


def load_config(
    path: str | os.PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    sets: Sequence[str] = (),
    world_size: int | None = None,
) -> native.Config:
    """As ``imoe.config.load_config``, for other projects' too. Warnings and assumptions are logged.

    Args:
        overrides: Native keys, set after the translation. For an MMEngine config, its own keys too.
        sets: ``KEY=VALUE`` for the keys of a YAML file, set before it.
        world_size: By default that of the launch.
    """
    config, translation = load_either(path, overrides or {}, sets, world_size or launched_processes())
    if translation:
        translation.report.warn()
    return config


def load_either(
    path: str | os.PathLike, overrides: Mapping[str, Any], sets: Sequence[str], world_size: int
) -> tuple[native.Config, Translation | None]:
    """The config, and its translation if it needed one."""
    if is_yaml(path):
        translation, file = translate_file(path, sets, world_size), Path(path).expanduser()
        translation.report.settle(overrides)
        folders = [file.resolve().parent, Path.cwd()]
        return make_config(translation.config, overrides, file, folders), translation
    refuse_sets(path, sets)
    source, name = find_source(path)
    if is_mmengine(source):
        return load_variables(read_variables(source), overrides, source.path, world_size)
    return load_source(source, name, overrides), None


def load_variables(
    variables: Variables, overrides: Mapping[str, Any], path: Path, world_size: int
) -> tuple[native.Config, Translation]:
    """As ``load_either``, for an MMEngine config. ``overrides`` may have its keys and imoe's."""
    composed = compose_variables(variables, overrides)
    translation = translate(composed, world_size, str(path))
    later = {key: value for key, value in overrides.items() if key not in composed.overridden}
    return make_config(translation.config, later, path, variables.folders), translation


def launched_processes() -> int:
    return int(os.environ.get('WORLD_SIZE') or 1)
