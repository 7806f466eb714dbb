"""Tokenise each source file once.

A cached file is named after all that decides its content, so it never changes once it is written: editing a
source cannot disturb a run that is reading the old tokens.
"""

import hashlib
import itertools
import json
import logging
import os
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np

from imoe import storage
from imoe.data.text.progress import byte_progress
from imoe.data.text.readers import PIECE_LENGTH, Piece, is_json_lines, read_pieces
from imoe.data.text.token_file import FORMAT_VERSION, TokenFile
from imoe.data.text.tokenizer import Tokenizer
from imoe.data.text.vocabulary import Vocabulary
from imoe.errors import RunError, UserError

logger = logging.getLogger('imoe')

_SMALL_FILE_BYTES = 1 << 20
_MAX_THREADS = 16


def cache_dir(kind: str = 'text') -> Path:
    return storage.cache_dir(kind)


class _Run(NamedTuple):
    """Consecutive tokens of one source, where documents end among them, and the bytes of it read so far."""

    source: Path
    ids: np.ndarray
    ends: np.ndarray
    position: int


@dataclass(frozen=True)
class TokenCache:
    """The tokens of source files, under one way of reading them.

    Args:
        tokenizer: Turns text into ids.
        text_key: The field of a JSON line that holds the text.
        separator: An id to put after each document.
        by_line: Store each line as a document, and an empty one after each paragraph.
        in_background: Show no progress, which would break into the lines of a run.
    """

    tokenizer: Tokenizer | Vocabulary
    text_key: str = 'text'
    separator: int | None = None
    by_line: bool = False
    in_background: bool = False

    def get(self, sources: Sequence[Path]) -> list[TokenFile]:
        """The tokens of each source, made now if they are missing. Many processes may ask at once."""
        folder = cache_dir()
        targets = {source: folder / self._name(source) for source in sources}
        found = _whole_files(targets.values())
        if not all(target in found for target in targets.values()):
            try:
                with _workshop(folder / _digest(sorted(path.name for path in targets.values()))) as scratch:
                    found = _whole_files(targets.values())  # Whoever had the lock may have done the work.
                    # Keyed by target first, since equal sources share one.
                    todo = {target: source for source, target in targets.items() if target not in found}
                    if todo:
                        found |= self._make({source: target for target, source in todo.items()}, scratch)
            except OSError as error:
                raise RunError(
                    f'cannot write the token cache in {folder}: {error}. IMOE_CACHE_DIR moves it.'
                ) from None
        return [found[targets[source]] for source in sources]

    def _name(self, source: Path) -> str:
        text_key = self.text_key if is_json_lines(source) else None
        recipe = [FORMAT_VERSION, stamp(source), self.tokenizer._digest, text_key, self.separator]
        return f'{_digest(recipe)}.{"lines" if self.by_line else "tokens"}'

    def _make(self, targets: dict[Path, Path], scratch: Path) -> dict[Path, TokenFile]:
        sizes = [source.stat().st_size for source in targets]
        starts = dict(zip(targets, itertools.accumulate(sizes, initial=0), strict=False))
        logger.info(f'Tokenising {len(targets):,} file(s), {sum(sizes) / 1e6:,.1f} MB, into {scratch.parent}')
        made, began = {}, time.monotonic()

        def contents(source: Path, runs: Iterable[_Run]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for run in runs:
                yield run.ids, run.ends
                report(starts[source] + run.position)
            if self._name(source) != targets[source].name:
                raise UserError(f'{source} changed while it was being read. Start again once it is complete.')

        silence = nullcontext(lambda done: None)
        with silence if self.in_background else byte_progress('Tokenising', sum(sizes)) as report:
            all_runs = _in_parallel(self._encode, self._batches(targets))
            for source, runs in itertools.groupby(all_runs, lambda run: run.source):
                target = targets[source]
                made[target] = TokenFile.write(
                    target, scratch, self.tokenizer.vocab_size, contents(source, runs)
                )
        count = sum(handle.num_tokens for handle in made.values())
        logger.info(f'Made {count:,} tokens in {time.monotonic() - began:.1f} s')
        return made

    def _batches(self, sources: Iterable[Path]) -> Iterator[tuple[Path, list[Piece]]]:
        """Even shares of work. Each source opens with an empty one, which tells that the last is complete."""
        for source in sources:
            yield source, []
            batch, length = [], 0
            for piece in read_pieces(source, self.text_key, self.by_line):
                batch.append(piece)
                length += len(piece.text)
                if length >= PIECE_LENGTH // 2:
                    yield source, batch
                    batch, length = [], 0
            if batch:
                yield source, batch

    def _encode(self, source: Path, batch: list[Piece]) -> _Run:
        parts = self.tokenizer._encode_many([piece.text for piece in batch])
        last = np.array([piece.ends_document for piece in batch], bool)
        ends = np.cumsum([len(part) for part in parts], dtype=np.int64)[last]
        ids = np.concatenate(parts, dtype=np.uint32) if parts else np.empty(0, np.uint32)
        if self.separator is not None:
            ids, ends = np.insert(ids, ends, self.separator), ends + np.arange(1, len(ends) + 1)
        return _Run(source, ids, ends, batch[-1].position if batch else 0)


def _whole_files(paths: Iterable[Path]) -> dict[Path, TokenFile]:
    return {path: handle for path in paths if (handle := TokenFile.open(path))}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def stamp(source: Path) -> object:
    """Changes when the file does. Reading a large one at every start would take too long."""
    try:
        status = source.stat()
        if status.st_size <= _SMALL_FILE_BYTES:
            return hashlib.sha256(source.read_bytes()).hexdigest()
    except OSError as error:
        raise UserError(f'cannot read {source}: {error.strerror}.') from None
    # The change time catches an edit that kept the size and put the modification time back.
    return str(source.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def _workshop(scratch: Path) -> Iterator[Path]:
    """Sole use of the folder ``scratch``. The lock is the kernel's, so it ends with a killed owner."""
    scratch.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(scratch.with_suffix('.lock'))
    try:
        lock.acquire(timeout=2)
    except filelock.Timeout:
        logger.info('Waiting for another process, which is tokenising the same files')
        lock.acquire()
    try:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(exist_ok=True)
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        lock.release()


def _in_parallel(work: Callable[..., _Run], jobs: Iterable[tuple]) -> Iterator[_Run]:
    """Like ``Executor.map``, which would however read all jobs into memory first."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count() or 1
    threads = min(cores, _MAX_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[_Run]] = deque()
        mistake = None
        try:
            for job in jobs:
                running.append(pool.submit(work, *job))
                if len(running) > 2 * threads:
                    yield running.popleft().result()
        except UserError as error:  # The files before a bad one are still worth keeping.
            mistake = error
        while running:
            yield running.popleft().result()
        if mistake:
            raise mistake
