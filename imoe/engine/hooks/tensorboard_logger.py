"""Curves, images, histograms, tables and text for TensorBoard."""

import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from imoe.engine.hooks.logger import LoggerHook
from imoe.engine.media import Histogram, Table
from imoe.engine.runner import Runner
from imoe.errors import RunError
from imoe.storage import atomic_write

_SUFFIX = '.imoe'  # Tells this hook's event files from those of a user's own writer.


class TensorboardLoggerHook(LoggerHook):
    """Writes every number, and each expert's share of its layer's load, to ``tensorboard/``.

    If a write fails, the run goes on without the curves: ``metrics.jsonl`` has the same numbers.

    Attributes:
        writer: The ``SummaryWriter``, on rank 0 while training; otherwise None.
    """

    writer: Any = None

    def before_train(self, runner: Runner) -> None:
        self._folder = runner.work_dir / 'tensorboard'
        self._warn = runner.logger.warning
        if runner.rank == 0:
            from torch.utils.tensorboard import SummaryWriter  # Slow to import.

            # The writer's purge_step would hide the events of all other writers in the folder too.
            with self._giving_up_on_failure():
                for file in self._folder.glob(f'events.out.tfevents.*{_SUFFIX}'):
                    _rewind(file, runner.iter)
                self.writer = SummaryWriter(self._folder, filename_suffix=_SUFFIX)
            runner.resources.callback(self._close)

    def write(self, runner: Runner, mode: str, values: Mapping[str, Any]) -> None:
        curves = self._curves(runner, mode, values)
        for layer, shares in values.get('expert_load', {}).items():
            if f'expert_load/{layer}/0' not in curves:
                self._call('add_histogram', f'expert_load/{layer}', np.array(shares), values['iter'])
        for tag, value in curves.items():
            self._call('add_scalar', tag, value, values['iter'])

    def write_image(self, runner: Runner, name: str, image: np.ndarray) -> None:
        self._call('add_image', name, image, runner.iter, dataformats='HWC')

    def write_histogram(self, runner: Runner, name: str, histogram: Histogram) -> None:
        count = sum(histogram.counts)
        self._call(
            'add_histogram_raw',
            name,
            min=histogram.edges[0],
            max=histogram.edges[-1],
            num=count,
            sum=count * histogram.mean,
            sum_squares=count * (histogram.mean * histogram.mean + histogram.std * histogram.std),
            bucket_limits=histogram.edges[1:],
            bucket_counts=histogram.counts,
            global_step=runner.iter,
        )

    def write_table(self, runner: Runner, name: str, table: Table) -> None:
        self.write_text(runner, name, str(table))

    def write_text(self, runner: Runner, name: str, text: str) -> None:
        """TensorBoard reads Markdown, in which an indented block is shown as it is."""
        self._call('add_text', name, textwrap.indent(text, '    '), runner.iter)

    def state_dict(self) -> dict[str, Any]:
        """There is no state, but a save is coming, and a resume will not write the earlier points again."""
        self._call('flush')
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def _close(self) -> None:
        self._call('close')
        self.writer = None

    def _call(self, method: str, *args: Any, **kwargs: Any) -> None:
        if self.writer:
            with self._giving_up_on_failure():
                getattr(self.writer, method)(*args, **kwargs)

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.writer = None
            self._warn(f'Cannot write to {self._folder}: {error.strerror}. The run goes on without it.')
        except RunError as error:  # In cutting a file back, before the writer is made.
            self._warn(f'{error} The run goes on without TensorBoard.')


def _rewind(file: Path, iteration: int) -> None:
    """Remove what an interrupted run wrote after the checkpoint of ``iteration``."""
    if not iteration:
        file.unlink()
    elif any(step > iteration for step, _ in _events(file)):
        with atomic_write(file) as partial, partial.open('wb') as kept:
            kept.writelines(record for step, record in _events(file) if step <= iteration)


def _events(file: Path) -> Iterator[tuple[int, bytes]]:
    """Each event's step and record. TensorBoard's own reader spends minutes on the checksums of a long run.

    A record is 8 bytes of length, 4 of checksum, the event, and 4 of checksum.
    """
    from tensorboard.compat.proto.event_pb2 import Event

    with file.open('rb') as stream:
        left = file.stat().st_size
        while header := stream.read(12):
            length = int.from_bytes(header[:8], 'little')
            left -= length + 16
            if left < 0 or not length:  # A kill has torn it.
                return
            rest = stream.read(length + 4)
            yield Event.FromString(rest[:-4]).step, header + rest
