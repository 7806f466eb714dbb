"""Resume a run from the ``config.py`` of a work directory that has been moved or copied."""

import ast
import os
from contextlib import suppress
from pathlib import Path

from imoe.builder.work_dir import is_written_config, work_dir_of
from imoe.config import Config
from imoe.logs import logger
from imoe.report.records import read_config


def follow_move(config: Config) -> Config:
    """The config with the folder in which it lies as its ``work_dir``, if it is the record of a run there.

    It still names the folder in which it was written. A ``work_dir`` that the caller has set is kept.
    """
    file = Path(config.filename or '')
    if file.name != 'config.py' or not _holds_run(file.parent) or not is_written_config(file):
        return config
    here, original = file.parent, work_dir_of(config)
    is_chosen = 'work_dir' in vars(config).get('_overridden', ())
    if is_chosen or config.get('work_dir') != _recorded(here, 'work_dir') or _is_same(here, original):
        return config

    logger.warning(
        f'{file} was written in {original}. The run beside it, in {here}, is the one that goes on.'
    )
    values = config.to_dict() | {'work_dir': str(here)}
    saving = values.get('checkpoint_config') or {}
    mirror = saving.get('mirror')
    if mirror and _share_mirror(here, original, mirror):
        logger.warning(
            f'The mirror {mirror} belongs to {original}, so this copy goes on without one. Set '
            'checkpoint_config.mirror to give it its own.'
        )
        values['checkpoint_config'] = {
            key: saving[key] for key in saving if key not in ('mirror', 'mirror_wait')
        }
    return Config(values, cfg_text=' ', filename=file)


def warn_of_shared_mirror(work_dir: Path, mirror: str) -> None:
    """A copy that the user names as ``work_dir`` may be meant to replace the original, mirror and all."""
    original = _recorded(work_dir, 'work_dir')
    if isinstance(original, str) and _share_mirror(work_dir, Path(original), mirror):
        logger.warning(
            f'{work_dir} is a copy of {original}, and takes over its mirror {mirror}. If both are to go on, '
            'give one of them another checkpoint_config.mirror.'
        )


def _holds_run(folder: Path) -> bool:
    """A mirror keeps copies of the config and the log in ``records``, which is no work directory."""
    return (folder / 'checkpoints').is_dir() or ((folder / 'train.log').exists() and folder.name != 'records')


def _recorded(work_dir: Path, key: str) -> object:
    """The value in the file, whatever has overridden it. None unless it is written out as a literal."""
    with suppress(KeyError, ValueError):
        return ast.literal_eval(read_config(work_dir)[key])
    return None


def _is_same(first: Path, second: Path) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)


def _share_mirror(copy: Path, original: Path, mirror: str) -> bool:
    if _is_same(copy, original) or mirror != _recorded(copy, 'checkpoint_config.mirror'):
        return False
    with suppress(OSError):
        return (copy / 'mirror.json').read_bytes() == (original / 'mirror.json').read_bytes()
    return False
