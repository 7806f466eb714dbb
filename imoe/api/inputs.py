"""The files that the paths given for prediction stand for."""

import mimetypes
import os
from collections.abc import Sequence

from imoe.config.settings import PathLike
from imoe.data.vision.files import walk
from imoe.errors import UserError
from imoe.logs import logger
from imoe.protocols import HasExtensions, PreparesFiles, offers


def list_inputs(paths: Sequence[PathLike], dataset: PreparesFiles) -> list[tuple[str, str]]:
    """Each file with ``''``, and each folder that cannot be listed with the reason."""
    found = []
    for path in map(os.fsdecode, paths):
        found += _in_folder(path, dataset) if os.path.isdir(path) else [(path, '')]
    return found


def _in_folder(folder: str, dataset: PreparesFiles) -> list[tuple[str, str]]:
    extensions = tuple(dataset.extensions) if offers(dataset, HasExtensions) else ()
    found: list[tuple[str, str]] = []
    others = []
    for name in walk(folder, ('',), lambda inner, problem: found.append((inner, problem))):
        file = os.path.join(folder, name)
        is_media = (mimetypes.guess_type(name)[0] or '').startswith(('image/', 'video/'))
        if name.lower().endswith(extensions) or (is_media and not extensions):
            found.append((file, ''))
        elif is_media:
            others.append(file)
    if not found:
        wanted = f'file that ends in {", ".join(extensions)}' if extensions else 'picture or video'
        raise UserError(f'{folder} holds no {wanted}.')
    if others:
        logger.warning(
            f'Passed over {len(others):,} file(s) of kinds that the model does not take, such as {others[0]}.'
        )
    return found
