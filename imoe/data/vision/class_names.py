"""Files of class names."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from imoe import storage
from imoe.data.classes import ClassFile
from imoe.data.text import Tokenizer, load_tokenizer
from imoe.data.vision.name_tables import read_names
from imoe.errors import UserError
from imoe.logs import logger
from imoe.pickles import read_pickle


def read_class_names(
    path: str | os.PathLike, tokenizer: str | os.PathLike | Tokenizer | None = None
) -> list[str]:
    """The names of the classes, in order.

    Args:
        path: A name in each line, a table of names and numbers, JSON, or a ``.pkl`` of Uni-Perceiver.
        tokenizer: Such a ``.pkl`` holds token ids rather than text, and needs the tokenizer that made them.
    """
    return list(read_class_file(path, tokenizer))


def read_class_file(
    path: str | os.PathLike, tokenizer: str | os.PathLike | Tokenizer | None = None
) -> ClassFile:
    """The names, and what else the file says about how labels refer to them."""
    file = storage.expand(path)
    if Path(file).suffix.lower() in ('.pkl', '.pickle'):
        names = ClassFile(_read_pickled(storage.fetch(file), tokenizer), file)
    else:
        names = read_names(file)
    if not names:
        raise UserError(f'{file} holds no class names.')
    return names


def _read_pickled(path: Path, tokenizer: Tokenizer | str | os.PathLike | None) -> list[str]:
    content = read_pickle(path)
    entries = content.get('data') if isinstance(content, Mapping) else content
    if not isinstance(entries, list | tuple):
        raise UserError(f"{path}: expected a list of classes, or a dict that holds one as 'data'.")
    synonyms = [isinstance(e, list | tuple) and len(e) > 0 and not isinstance(e[0], int) for e in entries]
    if any(synonyms):
        logger.warning(f'{path} gives some classes several names. The first of each is used.')
    entries = [entry[0] if several else entry for entry, several in zip(entries, synonyms, strict=True)]
    if all(isinstance(entry, str) for entry in entries):
        return entries
    if tokenizer is None:
        raise UserError(
            f'{path} holds token ids, and needs the tokenizer that made them. In a config, write '
            'class_names=dict(path=..., tokenizer=...).'
        )
    tokenizer = tokenizer if isinstance(tokenizer, Tokenizer) else load_tokenizer(tokenizer)
    return [_decode(entry, tokenizer, f'{path}, class {index}') for index, entry in enumerate(entries)]


def _decode(entry: Any, tokenizer: Tokenizer, place: str) -> str:
    """A name that encodes to the entry's ids again, so that the model sees what the file holds."""
    ids = entry.tolist() if hasattr(entry, 'tolist') else entry
    if not (isinstance(ids, list) and all(isinstance(i, int) and 0 <= i < tokenizer.vocab_size for i in ids)):
        raise UserError(
            f'{place}: found {ids!r:.80}, expected ids below {tokenizer.vocab_size}, the vocabulary.'
        )
    ids = ids[:-1] if ids and ids[-1] == tokenizer.eos_id else ids
    name = tokenizer.decode(ids).strip()
    if not name or tokenizer.encode(name) != ids:
        raise UserError(f'{place}: the ids {ids!r:.80} were not made by this tokenizer.')
    return name
