"""Lines for people, and a progress bar."""

import datetime
import logging
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from imoe.engine.hooks.logger import LoggerHook
from imoe.engine.media import Table
from imoe.engine.runner import Runner

_SHOWN_LINES = 25  # Of a table or a text.


class TextLoggerHook(LoggerHook):
    """Logs a line per record. A terminal also gets a progress bar."""

    _bar: Progress | None = None

    def before_train(self, runner: Runner) -> None:
        if runner.rank == 0 and sys.stdout.isatty() and runner.logger.isEnabledFor(logging.INFO):
            columns = BarColumn(bar_width=24), MofNCompleteColumn(), TextColumn('{task.description}')
            self._bar = Progress(*columns, transient=True, refresh_per_second=4)
            self._task = self._bar.add_task('', total=runner.total_iters, completed=runner.iter)
            self._bar.start()

    def after_train_iter(self, runner: Runner) -> None:
        super().after_train_iter(runner)
        if self._bar:
            status = '  '.join([f'loss {runner.metrics["loss"]:.4f}', *_throughput(runner.timing)])
            self._bar.update(self._task, completed=runner.iter, description=status)

    def write(self, runner: Runner, mode: str, values: Mapping[str, Any]) -> None:
        parts = [f'{mode} iter {values["iter"]}/{runner.total_iters}']
        for name, value in values.items():
            if name == 'tokens_seen':
                parts.append(f'{name} {value:,}')
            elif name != 'iter' and isinstance(value, int | float):
                parts.append(f'{name} {value:.5g}')
        runner.logger.info('  '.join(parts + (_throughput(runner.timing) if mode == 'train' else [])))

    def write_table(self, runner: Runner, name: str, table: Table) -> None:
        self.write_text(runner, name, str(table))

    def write_text(self, runner: Runner, name: str, text: str) -> None:
        lines = text.expandtabs().split('\n')
        if len(lines) > _SHOWN_LINES:
            lines[_SHOWN_LINES:] = [f'... and {len(lines) - _SHOWN_LINES} more lines, in media.jsonl']
        runner.logger.info('\n    '.join(map(_printable, [f'{name}, iter {runner.iter}:', *lines])))

    def after_train(self, runner: Runner) -> None:
        if self._bar:
            with suppress(OSError):  # The terminal has been closed.
                self._bar.stop()
        super().after_train(runner)


def _printable(line: str) -> str:
    """A model's text may hold control characters, which a terminal would obey."""
    return ''.join(char if char.isprintable() else repr(char)[1:-1] for char in line)


def _throughput(timing: Mapping[str, float]) -> list[str]:
    if not timing:
        return []
    unit = 'tokens' if 'tokens_per_second' in timing else 'samples'
    left = datetime.timedelta(seconds=round(timing['seconds_left']))
    parts = [f'{timing[f"{unit}_per_second"]:,.0f} {unit}/s']
    if 'mfu' in timing:
        parts.append(f'MFU {timing["mfu"]:.1%}')
    elif 'tflops' in timing:
        parts.append(f'{timing["tflops"]:.3g} TFLOP/s')
    return [*parts, f'{left} left']
