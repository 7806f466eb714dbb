"""Read the annotation files of caption datasets."""

import difflib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from imoe.data.classes import plain_name
from imoe.data.files import records
from imoe.data.files.records import check_characters, field_of, suffix_of
from imoe.data.files.tables import read_table
from imoe.errors import UserError, suggest
from imoe.logs import logger
from imoe.storage.reading import open_file, text_blocks

_KEYS = 'file_key and caption_key'
_CAPTION_OPTIONS = frozenset({'caption_key', 'join_words'})
_SECTIONS = ('images', 'annotations', 'phrase', 'subset')
_BLOCKS_OF_A_FIRST_LINE = 256
_CAPTION_NUMBER = re.compile(r'(?<=\.jpg)#[0-9]$')  # Flickr's token files have a.jpg#0 to a.jpg#4.
_LIST_AS_TEXT = re.compile(r"""\[['"].*['"]\]""", re.DOTALL)


class CaptionRecord(NamedTuple):
    """A file and its captions. ``span`` is the offset and size of a file inside an archive."""

    file: str
    captions: Sequence[str]
    span: tuple[int, int] = (0, 0)


@dataclass
class FormatSettings:
    """The dataset's arguments that only some formats have a use for, and which of them have been used."""

    file_key: str | int = 'file'
    caption_key: str | int | Sequence[str | int] = 'caption'
    header: bool = False
    splits: Sequence[str] | None = None
    join_words: bool = False
    used: set[str] = field(default_factory=set)

    @property
    def caption_keys(self) -> Sequence[str | int]:
        return [self.caption_key] if isinstance(self.caption_key, str | int) else self.caption_key

    def captions_of(self, entry: Any) -> list[str]:
        """The captions of a JSON object. Of several keys it may lack some."""
        self.used |= _CAPTION_OPTIONS
        keys = self.caption_keys
        present = [key for key in keys if isinstance(entry, dict) and key in entry] or keys
        captions = []
        for key in present:
            texts = _texts(_field(entry, key, hint=' caption_key selects another.'), key)
            captions += [' '.join(texts)] if self.join_words else texts
        return captions


def read_annotations(path: Path, settings: FormatSettings) -> Iterator[CaptionRecord]:
    """The records of a table, JSON lines, Parquet or a JSON document, whose content tells its kind."""
    if not records.holds_records(path):
        yield from _read_rows(path, settings)
    elif _is_document(path):
        yield from _read_document(path, settings)
    else:
        fields = [settings.file_key, *settings.caption_keys]
        with open_file(path) as file:
            yield from records.read_records(file, path, fields, lambda entry, _: _record(entry, settings))


def _read_rows(path: Path, settings: FormatSettings) -> Iterator[CaptionRecord]:
    settings.used |= {'file_key', 'caption_key', 'header'}
    rows = read_table(path, [settings.file_key, *settings.caption_keys], settings.header, _KEYS)
    for index, row in enumerate(rows):
        file, *captions = row.cells
        if not file:
            raise UserError(f'{path}, line {row.line}: found no file in column {settings.file_key!r}.')
        if index == 0 and any(map(_LIST_AS_TEXT.fullmatch, captions)):
            raise UserError(
                f'{path}, line {row.line}: found a list in one cell, {captions[0]:.80}. Give each caption a '
                "row, as pandas' explode does, or save the table as JSON lines."
            )
        yield CaptionRecord(_CAPTION_NUMBER.sub('', file) if '#' in file else file, captions)


def _is_document(path: Path) -> bool:
    """JSON lines are told by their name, or by a whole object in the first of several lines."""
    if suffix_of(path) in records.RECORD_SUFFIXES and suffix_of(path) != '.json':
        return False
    with open_file(path) as file:
        if records.is_parquet(file):
            return False
        # A document may be one line of a gigabyte, so only the start is looked at.
        start = ''.join(itertools.islice(text_blocks(file, path), _BLOCKS_OF_A_FIRST_LINE))
    first, _, rest = start.strip().partition('\n')
    return bool(first) and not (rest and first.startswith('{') and first.rstrip().endswith('}'))


def _read_document(path: Path, settings: FormatSettings) -> Iterator[CaptionRecord]:
    content = records.read_json(path, keep_repeats=True)
    try:
        for section in _SECTIONS:
            if isinstance(content, dict) and section in content:
                field_of(content, section)  # Refuses a repeated one.
        match content:
            case {'images': list(images), 'annotations': list(annotations)}:
                yield from _coco(images, annotations)
            case {'images': list(images)}:
                yield from _karpathy(images, settings)
            case {'phrase': dict(phrases), 'subset': dict(files)}:  # Uni-Perceiver's Visual Genome.
                for key, texts in phrases.items():
                    yield CaptionRecord(_name(files, key), _texts(texts, key))
            case list():
                yield from (_record(entry, settings) for entry in content)
            case dict() if content.keys() & {settings.file_key, *settings.caption_keys}:
                yield _record(content, settings)  # A single JSON line.
            case dict():
                for file, texts in content.items():
                    yield CaptionRecord(file.strip(), _texts(texts, file))
            case _:
                raise UserError(f'found {content!r:.80}, expected an object or a list of them.')
    except (UserError, RecursionError) as error:
        raise UserError(f'{path}: {error}') from None


def _record(entry: Any, settings: FormatSettings) -> CaptionRecord:
    settings.used.add('file_key')
    if type(entry) is dict and type(settings.caption_key) is str:  # A short cut for the usual record.
        file, caption = entry.get(settings.file_key), entry.get(settings.caption_key)
        if type(file) is type(caption) is str and file.isascii() and (file := file.strip()):
            settings.used |= _CAPTION_OPTIONS
            return CaptionRecord(file, [check_characters(caption, settings.caption_key)])
    file = _name(entry, settings.file_key, ' file_key selects another.')
    return CaptionRecord(file, settings.captions_of(entry))


def _coco(images: Iterable[Any], annotations: Iterable[Any]) -> Iterator[CaptionRecord]:
    files: dict[str, str] = {}
    for image in images:
        key, file = _name(image, 'id'), _path(image, 'file_path', 'file_name')
        if files.setdefault(key, file) != file:
            raise UserError(f'the images {files[key]!r} and {file!r} both have the id {key}.')
    captions: dict[str, list[str]] = {key: [] for key in files}
    for annotation in annotations:
        if (key := _name(annotation, 'image_id')) not in files:
            raise UserError(f"no entry of 'images' has the id that {annotation!r:.200} names.")
        captions[key] += _texts(_field(annotation, 'caption'), 'caption')
    return map(CaptionRecord, files.values(), captions.values())


def _karpathy(images: Sequence[Any], settings: FormatSettings) -> Iterator[CaptionRecord]:
    settings.used.add('splits')
    found = {_name(image, 'split', " COCO's form needs 'annotations'.") for image in images}
    chosen = _choose_splits(found, settings.splits)
    for image in images:
        if _name(image, 'split') in chosen:
            if not isinstance(sentences := _field(image, 'sentences'), list):
                raise records.bad_field('sentences', sentences, 'a list')
            captions = _texts([_field(sentence, 'raw') for sentence in sentences], 'raw')
            yield CaptionRecord(_path(image, 'filepath', 'filename'), captions)


def _choose_splits(found: set[str], splits: Sequence[str] | None) -> set[str]:
    """Every spelling in the file of the splits that were asked for."""
    if splits is None:
        raise UserError(f'it holds the splits {sorted(found)}. Choose among them with splits=[...].')
    chosen = set()
    for split in splits:
        spellings = {name for name in found if plain_name(name) == plain_name(split)}
        if not spellings:
            raise UserError(f'splits names {split!r}, which no image has. {suggest(split, found)}')
        chosen |= spellings
    for name in sorted(found - chosen):
        if near := difflib.get_close_matches(name, splits, n=1, cutoff=0.8):
            logger.warning(f'Left out the images of the split {name!r}, which may be a misspelt {near[0]!r}.')
    return chosen


def _field(entry: Any, key: str | int, hint: str = '') -> Any:
    if type(entry) is dict and type(value := entry.get(key)) in (str, int):  # The usual case, made quick.
        return value
    if not isinstance(entry, dict):
        raise UserError(f'found {entry!r:.80}, expected an object with the field {key!r}.')
    return field_of(entry, key, hint)


def _name(entry: Any, key: str | int, hint: str = '') -> str:
    value = _field(entry, key, hint)
    if isinstance(value, float) and value.is_integer():  # pandas may write 3 as 3.0.
        value = int(value)
    if type(value) not in (str, int) or not (name := str(value).strip()):
        raise records.bad_field(key, value, 'a name')
    return check_characters(name, str(key))


def _path(image: Any, folder_key: str, name_key: str) -> str:
    name = _name(image, name_key)
    return f'{_name(image, folder_key)}/{name}' if image.get(folder_key) else name


def _texts(value: Any, key: str | int) -> list[str]:
    if isinstance(value, records.Duplicates):  # A file that a mapping names twice keeps the captions of both.
        return [text for part in value for text in _texts(part, key)]
    items = value if isinstance(value, list) else [value]
    texts = [text for text in items if text is not None]
    if not all(isinstance(text, str) for text in texts):
        raise records.bad_field(key, value, 'a string or a list of them')
    return [check_characters(text, str(key)) for text in texts]
