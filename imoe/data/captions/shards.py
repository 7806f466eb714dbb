"""WebDataset shards (https://github.com/webdataset/webdataset), read by offset rather than as a stream.

WebDataset makes one sample of all files that share their name up to its first dot. Shards that people pack
themselves also hold ``day.01.jpg`` beside ``day.02.jpg``, masks, and the same name twice.
"""

import contextlib
import json
import os
import re
import tarfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from tarfile import TarInfo

from imoe import storage
from imoe.data.captions.formats import CaptionRecord, FormatSettings
from imoe.data.digests import cache_name, stamp
from imoe.data.files.records import parse_object
from imoe.data.vision import Unreadable
from imoe.errors import UserError, reading_file
from imoe.logs import logger
from imoe.storage.reading import check_download, open_file, read_text

FORMAT_VERSION = 2  # An index of version 1 may give a picture another's caption, so it is made again.
_MOST_CAPTION_BYTES = 16 << 20

_ByStem = dict[str, list[TarInfo]]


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


def read_shard(path: Path, extensions: Collection[str], settings: FormatSettings) -> Iterator[CaptionRecord]:
    """The samples of a shard, from an index that is made on first use. Many processes may ask at once."""
    settings.used |= {'caption_key', 'join_words'}
    recipe = [FORMAT_VERSION, stamp(path), sorted(extensions), settings.caption_keys, settings.join_words]
    index = storage.cache_dir('shards') / f'{cache_name(recipe)}.json'
    if (samples := _load(index)) is None:
        with storage.locked_scratch(index.with_suffix('')) as partial:
            if (samples := _load(index)) is None:
                logger.info(f'Indexing {path}')
                samples = _scan(path, extensions, settings)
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


def _scan(path: Path, extensions: Collection[str], settings: FormatSettings) -> list[CaptionRecord]:
    records = []
    for members in _group_members(path):
        for media, caption in _pair_members(members, extensions, settings.caption_key == 'caption', path):
            captions = _captions(path, caption, settings) if caption else []
            records.append(CaptionRecord(media.name, captions, (media.offset_data, media.size)))
    if not records:
        raise UserError(f'{path} holds no file that ends in {", ".join(sorted(extensions))}.')
    return records


def _group_members(path: Path) -> Iterable[list[TarInfo]]:
    """The files of a shard, grouped by their names up to the first dot."""
    samples: dict[tuple[str, str], list[TarInfo]] = defaultdict(list)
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


def _captions(path: Path, member: TarInfo, settings: FormatSettings) -> list[str]:
    name = f'{path}/{member.name}'
    if member.size > _MOST_CAPTION_BYTES:
        raise UserError(f'{name} has {member.size:,} bytes. The limit is {_MOST_CAPTION_BYTES >> 20} MiB.')
    content = read_member(str(path), (member.offset_data, member.size), name)
    text = read_text(name, content, allow_nul=True)  # Captions from the web hold all kinds of characters.
    if name.lower().endswith('.txt'):
        return [text]
    try:
        return settings.captions_of(parse_object(text.strip(), settings.caption_keys))
    except (UserError, RecursionError) as error:
        raise UserError(f'{name}: {error}') from None


def _pair_members(
    members: Sequence[TarInfo], extensions: Collection[str], use_txt: bool, shard: Path
) -> Iterator[tuple[TarInfo, TarInfo | None]]:
    """Each picture among files that share a first name, and the file with its caption if there is one."""
    captions = _by_stem(members, ['.json'])
    if use_txt:
        captions |= _by_stem(members, ['.txt'])
    pictures: _ByStem = defaultdict(list)
    for member in members:
        stem, extension = os.path.splitext(member.name)
        if extension.lower() in extensions:
            pictures[member.name if member.name in captions else stem].append(member)  # As in a.jpg.txt.

    # A picture such as a.mask.jpg, which has no caption of its own, only accompanies a.jpg.
    stems = [stem for stem in pictures if stem in captions or not pictures.keys() & _shorter_stems(stem)]
    unclaimed = [member for stem in captions if stem not in pictures for member in captions[stem]]
    for stem in stems:
        own = captions.get(stem, [])
        if len(stems) == 1 and not _txt_files(own):  # As with a.image.jpg and a.caption.txt.
            shared = [other for other in unclaimed if not (_is_numbered(stem) and _is_numbered(other.name))]
            own = _txt_files(shared) or own or shared
        elif not own and any(os.path.splitext(other.name)[0] in _shorter_stems(stem) for other in unclaimed):
            raise _clash(members, shard)
        if not own:
            yield from ((picture, None) for picture in pictures[stem])
        elif len(own) == len(pictures[stem]):  # Where names are repeated, their order pairs them.
            yield from zip(pictures[stem], own, strict=True)
        else:
            raise _clash([*pictures[stem], *own], shard)


def _by_stem(members: Iterable[TarInfo], extensions: Collection[str]) -> _ByStem:
    found: _ByStem = {}
    for member in members:
        stem, extension = os.path.splitext(member.name)
        if extension.lower() in extensions:
            found.setdefault(stem, []).append(member)
    return found


def _shorter_stems(stem: str) -> set[str]:
    """``a`` and ``a.b`` for ``a.b.c``."""
    return {stem[:place] for place, character in enumerate(stem) if character == '.'}


def _is_numbered(name: str) -> bool:
    """As ``day.01`` is, whose caption is not that of ``day.02``."""
    return re.search(r'\.[0-9]', os.path.basename(name)) is not None


def _txt_files(members: Iterable[TarInfo]) -> list[TarInfo]:
    return [member for member in members if member.name.lower().endswith('.txt')]


def _clash(members: Sequence[TarInfo], shard: Path) -> UserError:
    names = ', '.join(member.name for member in members[:6])
    return UserError(
        f'{shard}: the names {names} clash, so it is not clear which caption belongs to which file. '
        'Give each picture or clip a name of its own, and its caption the same name with .txt or .json.'
    )
