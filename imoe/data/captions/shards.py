"""WebDataset shards (https://github.com/webdataset/webdataset), read by offset rather than as a stream."""

import contextlib
import json
import os
import re
import tarfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from imoe import storage
from imoe.data.captions.formats import CaptionOptions, CaptionRecord
from imoe.data.captions.members import pair_members
from imoe.data.digests import cache_name, stamp
from imoe.data.files.records import parse_object
from imoe.data.vision import Unreadable
from imoe.errors import UserError, reading_file
from imoe.logs import logger
from imoe.storage.reading import check_download, open_file, read_text

FORMAT_VERSION = 2  # An index of version 1 may give a picture another's caption, so it is made again.
_MOST_CAPTION_BYTES = 16 << 20


def is_shard(path: Path) -> bool:
    return re.search(r'\.(tar(\.\w+)?|tgz)$', path.name.lower()) is not None


def shards_in(entry: str) -> list[str] | None:
    """The shards of a folder, or None if ``entry`` is no folder."""
    if not storage.is_folder(entry):
        return None
    paths = storage.files_in(entry)
    shards = [path for path in paths if path.endswith('.tar') and not Path(path).name.startswith('.')]
    if not shards:
        raise UserError(f'{entry} is a folder without .tar shards. Name the files of captions.')
    return shards


def read_shard(path: Path, extensions: Collection[str], reading: CaptionOptions) -> Iterator[CaptionRecord]:
    """The samples of a shard, from an index that is made on first use. Many processes may ask at once."""
    reading.used |= {'caption_key', 'join_words'}
    recipe = [FORMAT_VERSION, stamp(path), sorted(extensions), reading.caption_keys, reading.join_words]
    index = storage.cache_dir('shards') / f'{cache_name(recipe)}.json'
    if (samples := _load(index)) is None:
        with storage.locked_scratch(index.with_suffix('')) as partial:
            if (samples := _load(index)) is None:
                logger.info(f'Indexing {path}')
                samples = _scan(path, extensions, reading)
                partial.write_text(json.dumps(dict(format_version=FORMAT_VERSION, samples=samples)))
                storage.add_to_cache(partial, index)
    return (CaptionRecord(*sample) for sample in samples)


def read_member(shard: str, span: tuple[int, int], name: str) -> bytes:
    storage.repair(shard, span[0], span[0] + span[1])
    with reading_file(name, Unreadable), open(shard, 'rb') as file:
        file.seek(span[0])
        data = file.read(span[1])
    if len(data) < span[1]:
        raise Unreadable(f'Cannot read {name}: the shard was cut short.')
    return data


def _load(index: Path) -> list | None:
    storage.mark_in_use(index)
    with contextlib.suppress(OSError, ValueError):
        if storage.is_intact(index):
            return json.loads(index.read_bytes())['samples']
    return None


def _scan(path: Path, extensions: Collection[str], reading: CaptionOptions) -> list[CaptionRecord]:
    records = []
    for members in _samples(path):
        for media, caption in pair_members(members, extensions, reading.caption_key == 'caption', path):
            captions = _captions(path, caption, reading) if caption else []
            records.append(CaptionRecord(media.name, captions, (media.offset_data, media.size)))
    if not records:
        raise UserError(f'{path} holds no file that ends in {", ".join(sorted(extensions))}.')
    return records


def _samples(path: Path) -> Iterable[list[tarfile.TarInfo]]:
    """The files of a shard, grouped by their names up to the first dot."""
    samples: dict[tuple[str, str], list[tarfile.TarInfo]] = defaultdict(list)
    try:
        with open_file(path) as file:
            check_download(file, path)
            with tarfile.open(fileobj=file, mode='r:') as archive:
                for member in archive:
                    folder, name = os.path.split(member.name)
                    if member.isfile() and not name.startswith('.'):
                        samples[folder, name.partition('.')[0]].append(member)
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile stops quietly at damage.
                raise tarfile.ReadError(f'it breaks off at byte {archive.offset:,}')
    except tarfile.TarError as error:
        raise UserError(
            f'{path} is damaged or compressed ({error}). Shards are read by offset, so decompress it first.'
        ) from None
    return samples.values()


def _captions(path: Path, member: tarfile.TarInfo, reading: CaptionOptions) -> list[str]:
    name = f'{path}/{member.name}'
    if member.size > _MOST_CAPTION_BYTES:
        raise UserError(f'{name} has {member.size:,} bytes. The limit is {_MOST_CAPTION_BYTES >> 20} MiB.')
    content = read_member(str(path), (member.offset_data, member.size), name)
    text = read_text(name, content, allow_nul=True)  # Captions from the web hold all kinds of characters.
    if name.lower().endswith('.txt'):
        return [text]
    try:
        return reading.captions_of(parse_object(text.strip(), reading.caption_keys))
    except (UserError, RecursionError) as error:
        raise UserError(f'{name}: {error}') from None
