"""Images, histograms, tables and text, from ``runner.log`` to the loggers."""

import io
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from torch.distributed.tensor import DTensor

from imoe.errors import UserError

if TYPE_CHECKING:
    from imoe.engine.runner import Runner

_BINS = 64
_CHANNELS = (1, 3, 4)


@dataclass(frozen=True)
class Histogram:
    """The finite values in equal bins. ``edges`` has one entry more than ``counts``."""

    counts: list[int]
    edges: list[float]
    mean: float
    std: float
    nonfinite: int


@dataclass(frozen=True)
class Table:
    """A cell is a string, a finite number or None. ``str`` gives the table in aligned columns."""

    columns: list[str]
    rows: list[list[Any]]

    def __str__(self) -> str:
        lines = [[_shown(cell) for cell in row] for row in (self.columns, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return '\n'.join('  '.join(map(str.ljust, line, widths)).rstrip() for line in lines)


class MediaWriter:
    """The part of a logger that gets what ``runner.log`` is given. Only rank 0 calls these methods."""

    def write_image(self, runner: 'Runner', name: str, image: np.ndarray) -> None:
        """Record a uint8 ``[H, W, 3]`` image for ``runner.iter``, if this logger can."""

    def write_histogram(self, runner: 'Runner', name: str, histogram: Histogram) -> None:
        """Record a histogram, likewise."""

    def write_table(self, runner: 'Runner', name: str, table: Table) -> None:
        """Record a table, likewise."""

    def write_text(self, runner: 'Runner', name: str, text: str) -> None:
        """Record a text, likewise."""


class MediaQueue:
    """Passes entries on to the loggers.

    It holds them until the loggers are open, and during an update until that has been counted. Otherwise an
    entry would have the iteration of a checkpoint that it follows, and a resume would log it twice.
    """

    def __init__(self) -> None:
        self.holding = True
        self._entries: list[tuple[str, str, Any]] = []

    def add(self, runner: 'Runner', name: str, **given: Any) -> None:
        """Every rank checks the value, so that a mistake is the same error on all."""
        given = {kind: value for kind, value in given.items() if value is not None}
        if not (isinstance(name, str) and name and len(given) == 1):
            raise UserError(
                f'runner.log({name!r}) takes a name, and one of image, histogram, table and text.'
            )
        ((kind, value),) = given.items()
        try:
            plain = _CONVERTERS[kind](value)
        except (TypeError, ValueError) as error:
            raise UserError(f'runner.log({name!r}, {kind}=...): {error}') from None
        if runner.rank == 0:
            self._entries.append((kind, _text(name), plain))
        if not self.holding:
            self.release(runner)

    @contextmanager
    def dropping(self) -> Iterator[None]:
        """Nothing that is added inside is logged."""
        self.holding = True
        try:
            yield
        finally:
            self._entries.clear()
            self.holding = False

    def release(self, runner: 'Runner') -> None:
        self.holding = False
        while self._entries:
            kind, name, value = self._entries.pop(0)
            for hook in runner.hooks:
                if isinstance(hook, MediaWriter):
                    getattr(hook, f'write_{kind}')(runner, name, value)


def _numbers(value: Any) -> np.ndarray:
    if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
        value = [_numbers(item) for item in value]
    if isinstance(value, DTensor):
        value = value.full_tensor()
    if isinstance(value, Tensor):
        value = value.detach().cpu().to_dense()
        value = value.float() if value.is_floating_point() and value.itemsize < 4 else value
    array = np.asarray(value)
    if array.dtype.kind not in 'biuf':
        raise TypeError(f'found a {type(value).__name__}, expected a tensor or an array of real numbers.')
    return array


def _image(value: Any) -> np.ndarray:
    from PIL import Image

    if hasattr(value, 'savefig'):  # A figure of Matplotlib.
        file = io.BytesIO()
        value.savefig(file, format='png')
        value = Image.open(file)
    if isinstance(value, Image.Image) and value.mode.startswith(('I', 'F')):  # Pillow would clip it at 255.
        value = np.asarray(value)
    if not isinstance(value, Image.Image):
        pixels = _numbers(value)
        if pixels.ndim == 4 and pixels.size:
            pixels = _grid([_channels_last(image, isinstance(value[0], Tensor)) for image in pixels])
        else:
            pixels = _channels_last(pixels, isinstance(value, Tensor))
        value = Image.fromarray(_to_bytes(pixels))
    white = Image.new('RGBA', value.size, 'white')
    return np.array(Image.alpha_composite(white, value.convert('RGBA')).convert('RGB'))


def _channels_last(pixels: np.ndarray, first_if_both: bool) -> np.ndarray:
    first = pixels.ndim == 3 and pixels.shape[0] in _CHANNELS
    last = pixels.ndim == 3 and pixels.shape[2] in _CHANNELS
    if not (pixels.size and (pixels.ndim == 2 or first or last)):
        shapes = '[H, W], [C, H, W] or [H, W, C] with 1, 3 or 4 channels, or a batch of such'
        raise ValueError(f'found the shape {list(pixels.shape)}, expected {shapes}.')
    if first and (first_if_both or not last):
        pixels = pixels.transpose(1, 2, 0)
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels


def _grid(images: list[np.ndarray]) -> np.ndarray:
    """A batch in rows. Empty places get its lowest value, so that they do not change its range."""
    columns = math.ceil(math.sqrt(len(images)))
    cells = images + [np.full_like(images[0], min(map(np.min, images)))] * (-len(images) % columns)
    return np.vstack([np.hstack(cells[start : start + columns]) for start in range(0, len(cells), columns)])


def _to_bytes(pixels: np.ndarray) -> np.ndarray:
    """Integers run to 255 and other values to 1. An image that leaves that range is stretched to fit it."""
    low, high = 0, 255 if pixels.dtype.kind in 'iu' else 1
    pixels = np.nan_to_num(pixels.astype(float), posinf=0, neginf=0)
    if pixels.min() < low or pixels.max() > high:
        low, high = pixels.min(), pixels.max()
    return ((pixels - low) * 255 / (high - low or 1)).round().astype(np.uint8)


def _histogram(value: Any) -> Histogram:
    if isinstance(value, list | tuple) and any(isinstance(item, Tensor | np.ndarray) for item in value):
        value = np.concatenate([_numbers(item).ravel() for item in value])
    values = _numbers(value).ravel()
    finite = values[np.isfinite(values)].astype(float)
    sample = finite if finite.size else np.zeros(1)
    low, high = sample.min(), sample.max()
    margin = 0.5 if low == high else 0
    counts, edges = np.histogram(finite, np.linspace(low - margin, high + margin, _BINS + 1))
    mean, std = float(sample.mean()), float(sample.std())
    return Histogram(counts.tolist(), edges.tolist(), mean, std, values.size - finite.size)


def _table(value: Any) -> Table:
    if hasattr(value, 'iterrows'):  # A DataFrame of pandas.
        value = value.to_dict('list')
    if isinstance(value, Mapping):
        value = {name: _as_python(column) for name, column in value.items()}
        for name, column in value.items():
            if isinstance(column, str | Mapping) or not isinstance(column, Collection):
                advice = 'For a single row, put the dict in a list.'
                raise TypeError(
                    f'the column {name!r} is a {type(column).__name__}, expected a list. {advice}'
                )
        columns = list(value)
        lengths = {len(column) for column in value.values()}
        if len(lengths) > 1:
            raise ValueError(f'found columns of the lengths {sorted(lengths)}, expected one length.')
        rows: Any = zip(*value.values(), strict=True)
    elif isinstance(value, Sequence) and all(isinstance(row, Mapping) for row in value):
        columns = list(dict.fromkeys(name for row in value for name in row))
        rows = [[row.get(name) for name in columns] for row in value]
    else:
        raise TypeError('expected a list with a dict for each row, or a dict with a list for each column.')
    return Table([_text(str(name)) for name in columns], [[_cell(cell) for cell in row] for row in rows])


def _as_python(value: Any) -> Any:
    return value.tolist() if hasattr(value, 'tolist') else value


def _cell(value: Any) -> Any:
    value = _as_python(value)
    is_finite = isinstance(value, float) and math.isfinite(value)  # JSON has no NaN.
    return value if is_finite or isinstance(value, int | None) else _text(str(value))


def _shown(cell: Any) -> str:
    text = f'{cell:.5g}' if isinstance(cell, float) else str('' if cell is None else cell)
    return text.replace('\n', '\\n')


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f'found a {type(value).__name__}, expected a string.')
    return value.encode(errors='backslashreplace').decode()  # UTF-8 cannot hold a lone surrogate.


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    'image': _image,
    'histogram': _histogram,
    'table': _table,
    'text': _text,
}
