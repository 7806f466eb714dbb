"""WebDataset shards (https://github.com/webdataset/webdataset), read by offset rather than as a stream."""

import contextlib
import json
import logging
import os
import re
import tarfile
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from imoe import storage
from imoe.data.captions.formats import Reading, Record
from imoe.data.digests import cache_name, stamp
from imoe.data.files.json_lines import (
    parse_object,
)
from imoe.data.vision import Unreadable
from imoe.errors import UserError

logger = logging.getLogger('imoe')

FORMAT_VERSION = 1
_BRACES = re.compile(r'\{(?:([0-9]+)\.\.([0-9]+)|([^{}]*,[^{}]*))\}')


def is_shard(path: Path) -> bool:
    return re.search(r'\.(tar(\.\w+)?|tgz)$', path.name.lower()) is not None


def expand_names(entry: str) -> list[str]:
    """The shards of a folder, or the names that ``{008..010}`` and ``{train,val}`` stand for."""
    if storage.is_folder(entry):
        if not (shards := _shards_in(entry)):
            raise UserError(f'{entry} is a folder without .tar shards. Name the files of captions.')
        return shards
    if os.path.exists(entry) or not (match := _BRACES.search(entry)):
        return [entry]
    first, last, choices = match.groups()
    parts = (
        choices.split(',') if choices else [f'{n:0{len(first)}}' for n in range(int(first), int(last) + 1)]
    )
    if not parts:
        raise UserError(f'found the range {match[0]}, expected the lower number first.')
    return [name for part in parts for name in expand_names(entry.replace(match[0], part, 1))]


def _shards_in(folder: str) -> list[str]:
    if not storage.is_url(folder):
        return sorted(map(str, Path(folder).glob('[!.]*.tar')))
    files = storage.below(folder, recursive=False)
    return [file.url for name, file in files.items() if name.endswith('.tar') and not name.startswith('.')]


def read_shard(path: Path, extensions: Collection[str], reading: Reading) -> Iterator[Record]:
    """The samples of a shard, from an index that is made on first use. Many processes may ask at once."""
    reading.used |= {'caption_key', 'join_words'}
    recipe = [FORMAT_VERSION, stamp(path), sorted(extensions), reading.caption_keys, reading.join_words]
    index = storage.cache_dir('shards') / f'{cache_name(recipe)}.json'
    if (samples := _load(index)) is None:
        with storage.sole_use(index.with_suffix('')) as partial:
            if (samples := _load(index)) is None:
                logger.info(f'Indexing {path}')
                samples = _scan(path, extensions, reading)
                partial.write_text(json.dumps(dict(format_version=FORMAT_VERSION, samples=samples)))
                partial.replace(index)
    return (Record(*sample) for sample in samples)


def read_member(shard: str, span: tuple[int, int], name: str) -> bytes:
    try:
        with open(shard, 'rb') as file:
            file.seek(span[0])
            data = file.read(span[1])
    except OSError as error:
        raise Unreadable(f'Cannot read {name}: {error.strerror}.') from None
    if len(data) < span[1]:
        raise Unreadable(f'Cannot read {name}: the shard was cut short.')
    return data


def _load(index: Path) -> list | None:
    with contextlib.suppress(OSError, ValueError):
        return json.loads(index.read_bytes())['samples']
    return None


def _scan(path: Path, extensions: Collection[str], reading: Reading) -> list[Record]:
    try:
        with path.open('rb') as file, tarfile.open(fileobj=file, mode='r:') as archive:
            # The files of a sample have the same name up to its first dot.
            samples: dict[tuple[str, str], dict[str, tarfile.TarInfo]] = defaultdict(dict)
            for member in archive:
                folder, name = os.path.split(member.name)
                if member.isfile() and not name.startswith('.'):
                    samples[folder, name.partition('.')[0]][os.path.splitext(name)[1].lower()] = member
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile stops quietly at damage.
                raise tarfile.ReadError(f'it breaks off at byte {archive.offset:,}')
            records = []
            for members in samples.values():
                if media := next((member for kind, member in members.items() if kind in extensions), None):
                    captions = _captions(path, members, reading)
                    records.append(Record(media.name, captions, (media.offset_data, media.size)))
    except tarfile.TarError as error:
        raise UserError(f'{path} is damaged or compressed ({error}). Expected a plain tar file.') from None
    except OSError as error:
        raise UserError(f'Cannot read {path}: {error.strerror}.') from None
    if not records:
        raise UserError(f'{path} holds no file that ends in {", ".join(sorted(extensions))}.')
    return records


def _captions(path: Path, members: dict[str, tarfile.TarInfo], reading: Reading) -> list[str]:
    kind = '.txt' if '.txt' in members and reading.caption_key == 'caption' else '.json'
    if not (member := members.get(kind)):
        return []
    try:
        text = read_member(str(path), (member.offset_data, member.size), member.name).decode('utf-8-sig')
        return [text] if kind == '.txt' else reading.captions_of(parse_object(text, 'caption'))
    except (UserError, UnicodeDecodeError) as error:
        raise UserError(f'{path}/{member.name}: {error}') from None
