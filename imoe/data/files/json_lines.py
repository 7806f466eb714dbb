"""JSON, as one object to a line or as a whole document."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from imoe.errors import ConfigError, UserError
from imoe.storage import Location
from imoe.storage.reading import read_text

T = TypeVar('T')

JSON_SUFFIXES = ('.jsonl', '.ndjson', '.json')

_DECODER = json.JSONDecoder(strict=False)  # json.loads would build one for each line.
_SURROGATE = re.compile('[\ud800-\udfff]')


def suffix_of(path: Path) -> str:
    """The suffix that tells the format: ``.json`` for ``a.JSON.gz``."""
    return Path(path.name.lower().removesuffix('.gz')).suffix


def is_json_lines(path: Path) -> bool:
    return suffix_of(path) in JSON_SUFFIXES


def check_text_key(text_key: str, paths: Iterable[Path]) -> None:
    if text_key != 'text' and not any(map(is_json_lines, paths)):
        raise ConfigError('text_key', f'found {text_key!r}, but no file is named as JSON lines (.jsonl).')


def read_json(path: Location) -> Any:
    text = read_text(path)
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise UserError(f'{path}, line {error.lineno}: this is not JSON. {error.msg}.') from None
    except (ValueError, RecursionError) as error:
        raise UserError(f'{path}: this is not JSON ({error}).') from None


def read_objects(
    path: Path, lines: Iterable[str], text_key: str, convert: Callable[[dict[str, Any], int], T]
) -> Iterator[T]:
    """``convert(object, line number)`` for each of ``lines`` that is not blank. Errors gain their place."""
    for number, line in enumerate(lines, 1):
        if line := line.strip():
            try:
                converted = convert(parse_object(line, text_key), number)
            except UserError as error:
                raise UserError(f'{path}, line {number}: {error}') from None
            yield converted


def parse_object(line: str, text_key: str) -> dict[str, Any]:
    """One JSON line. ``text_key`` serves as the example in messages."""
    expected = f'Expected one object to a line, such as {{"{text_key}": "..."}}.'
    if line.startswith('['):
        raise UserError(f"found a JSON array. {expected} jq -c '.[]' converts an array.")
    try:
        record = _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        raise UserError(f'not valid JSON ({getattr(error, "msg", error)}). {expected}') from None
    if not isinstance(record, dict):
        raise UserError(f'found {line:.40}. {expected}')
    return record


def check_characters(text: str, text_key: str) -> str:
    """Refuse what JSON can spell but no tokenizer takes."""
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise UserError(f'field {text_key!r} holds {half.group()!a}, which is half of a character.')
    return text
