"""A file of lines that keeps in step with the checkpoints."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from imoe.errors import RunError


class LogFile:
    """It is opened anew for each line, so a killed run loses none but the one that it was writing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unsynced = False

    def append(self, line: str) -> None:
        with self._open('ab') as file:
            file.write(line.encode() + b'\n')
        self._unsynced = True

    def sync(self) -> None:
        """Call it before a save: the lines that precede a checkpoint must outlive a power cut too."""
        if self._unsynced:
            with self._open('ab') as file:
                os.fsync(file.fileno())
            self._unsynced = False

    def rewind(self, iteration: int) -> None:
        """Cut JSON lines back to ``iteration``: what follows will be written again. A torn line goes too."""
        with self._open('a+b') as file:
            file.seek(0)
            kept = itertools.takewhile(lambda line: not _is_after(line, iteration), file)
            file.truncate(sum(map(len, kept)) if iteration else 0)

    @contextmanager
    def _open(self, mode: str) -> Iterator[IO[bytes]]:
        try:
            with self.path.open(mode) as file:
                yield file
        except OSError as error:
            raise RunError(f'Cannot write {self.path}: {error.strerror}.') from error


def _is_after(line: bytes, iteration: int) -> bool:
    try:
        return not line.endswith(b'\n') or json.loads(line)['iter'] > iteration
    except (ValueError, KeyError, TypeError):
        return False  # Not ours, so not ours to remove.
