"""Files and their captions in flat arrays, so that forked workers share them however many there are."""

import bisect
import hashlib
from array import array
from collections.abc import Iterable

import numpy as np

from imoe import storage
from imoe.data.captions.formats import CaptionRecord
from imoe.data.digests import fingerprint_of
from imoe.data.files.sources import check_listed
from imoe.data.strings import PackedStrings
from imoe.errors import UserError
from imoe.logs import logger


class CaptionedFiles:
    """The files that have a caption, in the order in which they are first named.

    Records that name the same file are joined.

    Args:
        sources: For each annotation file or shard: its path, the folder or shard in which its files lie, and
            its records.

    Attributes:
        bounds: File ``i`` has the captions from ``bounds[i]`` up to ``bounds[i + 1]``.
        fingerprint: Changes with the names and captions, but not when a root moves.
    """

    def __init__(self, sources: Iterable[tuple[str, str, Iterable[CaptionRecord]]]) -> None:
        self._names, self._texts, self._spans = PackedStrings(), PackedStrings(), array('q')
        self._roots, self._root_ends = list[str](), list[int]()
        keys, counts = bytearray(), array('q')
        for source, root, records in sources:
            start, bare = len(self._names), PackedStrings()
            self._roots.append(storage.absolute(root))
            for name, captions, span in records:
                if not captions:
                    bare.append(name)
                    continue
                self._names.append(name)
                self._spans.extend(span)
                # A dict of millions of paths would take ten times the memory of their digests.
                # The offset tells apart two members of a shard that have one name.
                path = f'{self._roots[-1]}/{name}/{span[0]}'.encode('utf-8', 'surrogateescape')
                keys += hashlib.blake2b(path, digest_size=8).digest()
                counts.append(len(captions))
                for caption in captions:
                    self._texts.append(caption)
            self._root_ends.append(len(self._names))
            self._check(source, range(start, len(self._names)), bare)

        _, first, same = np.unique(np.frombuffer(keys, '<i8'), return_index=True, return_inverse=True)
        owners = first[same].repeat(np.asarray(counts))
        self._order = owners.argsort(kind='stable')
        self._records, starts = np.unique(owners[self._order], return_index=True)
        self.bounds = np.append(starts, len(owners))
        self.fingerprint = fingerprint_of(self._names.data, self._texts.data, owners.astype('<i8'))

    def __len__(self) -> int:
        return len(self._records)

    def caption(self, number: int) -> str:
        return self._texts[self._order[number]]

    def locate(self, index: int) -> tuple[str, str, tuple[int, int]]:
        """A file's path, the folder or shard that holds it, and its offset and size in a shard, or zeros."""
        record = self._records[index]
        return self._path(record), self._root(record), (self._spans[2 * record], self._spans[2 * record + 1])

    def _root(self, record: int) -> str:
        return self._roots[bisect.bisect_right(self._root_ends, record)]

    def _path(self, record: int) -> str:
        return storage.join(self._root(record), self._names.file_name(record))

    def _check(self, source: str, records: range, bare: PackedStrings) -> None:
        if not records:
            raise UserError(f'{source} holds no captions.')
        if len(bare):
            logger.warning(f'{source}: left out {len(bare):,} record(s) with no caption, such as {bare[0]}.')
        if not self._spans[-2]:  # They lie in no shard.
            advice = 'its paths start from, and extension if the names lack it'
            check_listed(source, records, self._path, advice)
