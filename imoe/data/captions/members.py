"""Which file of a shard holds the caption of which picture or clip.

WebDataset makes one sample of all files that share their name up to its first dot. Shards that people pack
themselves also hold ``day.01.jpg`` beside ``day.02.jpg``, masks, and the same name twice.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from tarfile import TarInfo

from imoe.errors import UserError

_ByStem = dict[str, list[TarInfo]]


def pair_members(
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
        if len(stems) == 1 and not _texts(own):  # As with a.image.jpg and a.caption.txt.
            shared = [other for other in unclaimed if not (_is_numbered(stem) and _is_numbered(other.name))]
            own = _texts(shared) or own or shared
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


def _texts(members: Iterable[TarInfo]) -> list[TarInfo]:
    return [member for member in members if member.name.lower().endswith('.txt')]


def _clash(members: Sequence[TarInfo], shard: Path) -> UserError:
    names = ', '.join(member.name for member in members[:6])
    return UserError(
        f'{shard}: the names {names} clash, so it is not clear which caption belongs to which file. '
        'Give each picture or clip a name of its own, and its caption the same name with .txt or .json.'
    )
