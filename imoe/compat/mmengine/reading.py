"""Tell an MMEngine config from a native one, and read it. Nothing here imports torch."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from imoe.config.evaluation import evaluate
from imoe.config.imports import searching
from imoe.config.loading import folders_of
from imoe.config.sources import Source

_MARKS = {
    *(f'{split}_{part}' for split in ('train', 'val', 'test') for part in ('dataloader', 'cfg')),
    *('optim_wrapper', 'default_hooks', 'data_preprocessor'),
}
_NATIVE_MARKS = {'train_data', 'val_data', 'test_data'}


class Variables(NamedTuple):
    """The top level of an MMEngine config.

    Attributes:
        helpers: The names that the config itself reads.
        folders: Where its ``custom_imports`` may lie.
    """

    values: Mapping[str, Any]
    helpers: Collection[str]
    folders: list[Path]


def has_mmengine_keys(names: Collection[str]) -> bool:
    return not _MARKS.isdisjoint(names) and _NATIVE_MARKS.isdisjoint(names)


def is_mmengine(source: Source) -> bool:
    """Helper variables do not count, since either kind of config may name them as it likes."""
    files = source.lineage()
    names = {name for file in files for name in file.assigned} - _helpers(source)
    if any(file.mmengine_form for file in files):  # Its keys may all come from another package.
        names |= _MARKS
    return has_mmengine_keys(names)


def read_variables(source: Source) -> Variables:
    folders = folders_of(source)
    with searching(folders):
        return Variables(evaluate(source, []), _helpers(source), folders)


def _helpers(source: Source) -> set[str]:
    return {name for file in source.lineage() for name in file.read}
