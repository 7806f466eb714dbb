"""One way to load a config, whether it is native or foreign."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from imoe import config as native
from imoe.compat.reader import is_yaml
from imoe.compat.translation import Translation, translate_file
from imoe.config.loading import make_config
from imoe.errors import UserError


def load_config(
    path: str | os.PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    sets: Sequence[str] = (),
    world_size: int | None = None,
) -> native.Config:
    """As ``imoe.config.load_config``, for YAML files too. Warnings and assumptions are logged.

    Args:
        overrides: Native keys, set after the translation.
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
    if not is_yaml(path):
        if sets:
            raise UserError(
                f'--set is for YAML files. For a Python config such as {path}, use --cfg-options.'
            )
        return native.load_config(path, overrides), None
    translation, file = translate_file(path, sets, world_size), Path(path).expanduser()
    translation.report.settle(overrides)
    return make_config(translation.config, overrides, file, [file.resolve().parent, Path.cwd()]), translation


def launched_processes() -> int:
    return int(os.environ.get('WORLD_SIZE') or 1)
