"""``metrics.jsonl`` and ``timing.jsonl``."""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.utils._pytree import tree_map_only

from imoe.engine.hooks.logger import LoggerHook, LogMode
from imoe.engine.runner import Runner
from imoe.errors import RunError


class JSONLoggerHook(LoggerHook):
    """Writes one object per line. Times go to a file of their own, so equal runs have equal metrics."""

    def prepare(self, runner: Runner) -> None:
        self._metrics, self._timing = runner.work_dir / 'metrics.jsonl', runner.work_dir / 'timing.jsonl'
        self._unsynced = False

    def before_train(self, runner: Runner) -> None:
        for path in (self._metrics, self._timing) if runner.rank == 0 else ():
            rewind(path, runner.iter, lambda line: json.loads(line)['iter'])

    def write(self, runner: Runner, mode: LogMode, values: Mapping[str, Any]) -> None:
        finite = tree_map_only(float, lambda x: x if math.isfinite(x) else None, values)  # JSON has no NaN.
        append_line(self._metrics, json.dumps({'mode': mode, **finite}, default=str))
        self._unsynced = True
        if mode == 'train':
            append_line(self._timing, json.dumps({'iter': values['iter'], **runner.timing}))

    def state_dict(self) -> dict[str, Any]:
        """There is no state, but a save is coming, and the lines before it must outlive a power cut too."""
        if self._unsynced:
            with _writing(self._metrics), self._metrics.open('ab') as file:
                os.fsync(file.fileno())
            self._unsynced = False
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f'Cannot write {path}: {error.strerror}.') from error


def append_line(path: Path, line: str) -> None:
    with _writing(path), path.open('a', encoding='utf-8') as file:
        file.write(line + '\n')


def rewind(path: Path, iteration: int, iteration_of: Callable[[bytes], int]) -> None:
    """Cut a log back to ``iteration``: what follows it will be written again. A torn last line goes too."""
    with _writing(path), path.open('a+b') as file:
        file.seek(0)
        end = 0
        for line in file if iteration else ():
            try:
                if not line.endswith(b'\n') or iteration_of(line) > iteration:
                    break
            except (ValueError, KeyError, TypeError):
                pass  # Not ours, so not ours to remove.
            end += len(line)
        file.truncate(end)
