"""A file of lines that keeps in step with the checkpoints."""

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
        self.path, self._unsynced = path, False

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
            end = 0
            for line in file if iteration else ():
                try:
                    if not line.endswith(b'\n') or json.loads(line)['iter'] > iteration:
                        break
                except (ValueError, KeyError, TypeError):
                    pass  # Not ours, so not ours to remove.
                end += len(line)
            file.truncate(end)

    @contextmanager
    def _open(self, mode: str) -> Iterator[IO[bytes]]:
        try:
            with self.path.open(mode) as file:
                yield file
        except OSError as error:
            raise RunError(f'Cannot write {self.path}: {error.strerror}.') from error
