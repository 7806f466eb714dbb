"""Heat maps of the experts' load. The cells are the pixels of a small PNG, and the labels are HTML."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from imoe.report.health import DEAD, routes_tokens
from imoe.report.pictures import data_url
from imoe.report.records import Counts
from imoe.report.run import Run

# From a quarter of an even share to four times it; and, for gates that leave experts out, from none to most.
_AROUND_EVEN = [(47, 102, 178), (150, 187, 227), (244, 243, 238), (246, 173, 108), (196, 48, 43)]
_FROM_NONE = [(244, 243, 238), (140, 205, 190), (13, 110, 110)]
_DEAD, _ABSENT = (27, 33, 46), (255, 255, 255)
_LEVELS = 25  # Few colours keep a noisy map small.
_MOST_NUMBERED, _MOST_OPEN = 16, 5


class Heatmap(NamedTuple):
    """What the template needs to lay one out.

    Attributes:
        rows: Labels, each with the height of the rows that it heads, and its own.
        columns: Labels, each with its place as a share of the width.
        cells: If they are few, each one's text and whether it is dark.
    """

    title: str
    caption: str
    url: str
    rows: list[tuple[str, float, float]]
    columns: list[tuple[str, float]]
    cells: list[list[tuple[str, bool]]]


class ExpertMaps:
    """All maps of one run.

    Attributes:
        balanced: Whether an even load is the aim, which decides the colours.
        tall: Whether the maps of all layers need a row of the page to themselves.
        now: Layers by experts, at the end.
        tasks: The same for each task.
        peaks: Layers over time, if there are too many to show each.
        shown: Experts over time, for the least even layers.
        folded: The same for the others.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self._layers = run.layers
        self._ends = [f'{end:,}' for end, _ in run.history]
        self.balanced = all(routes_tokens(layer, run.gates) for layer in self._layers)
        self.tall = len(self._layers) > 8
        self.now = self._by_layer('Load by layer', run.recent)
        self.tasks = [self._by_layer(task, counts) for task, counts in run.tasks.items() if counts]
        courses = {
            layer: _loads([counts.get(layer) for _, counts in run.history]).T for layer in self._layers
        }
        self.peaks = None
        if len(courses) > _MOST_OPEN and self.balanced:
            peaks = np.stack([np.fmax.reduce(loads) for loads in courses.values()])
            caption = 'layer \N{DOWNWARDS ARROW} iteration \N{RIGHTWARDS ARROW}'
            self.peaks = self._map(
                'Busiest expert over time', caption, peaks, _short(self._layers), self._ends
            )
        uneven = sorted(courses, key=lambda layer: -np.nan_to_num(courses[layer][:, -1]).std())
        uneven = uneven[:3] if len(uneven) > _MOST_OPEN else uneven
        self.shown = [self._over_time(name, loads) for name, loads in courses.items() if name in uneven]
        self.folded = [self._over_time(name, loads) for name, loads in courses.items() if name not in uneven]

    def _by_layer(self, title: str, counts: Counts) -> Heatmap:
        loads = _loads([counts.get(layer) for layer in self._layers])
        caption = 'layer \N{DOWNWARDS ARROW} expert \N{RIGHTWARDS ARROW}'
        numbered = max(loads.shape) <= _MOST_NUMBERED
        return self._map(title, caption, loads, _short(self._layers), range(loads.shape[1]), numbered)

    def _over_time(self, layer: str, loads: np.ndarray) -> Heatmap:
        caption = 'expert \N{DOWNWARDS ARROW} iteration \N{RIGHTWARDS ARROW}'
        height = min(max(16 * len(loads), 96), max(192, len(loads)))
        return self._map(layer, caption, loads, range(len(loads)), self._ends, height=height)

    def _map(
        self,
        title: str,
        caption: str,
        loads: np.ndarray,
        rows: Sequence[object],
        columns: Sequence[object],
        numbered: bool = False,
        height: int | None = None,
    ) -> Heatmap:
        pixels = self._colours(loads)
        row_height = height / len(rows) if height else max(12, min(34, 420 // len(rows)))
        step = _power_of_two(12 / row_height)
        labels = [
            (str(rows[i]), row_height * len(rows[i : i + step]), max(row_height, 12))
            for i in range(0, len(rows), step)
        ]
        most_labels = 8 if isinstance(columns, range) else 5
        step = _power_of_two(len(columns) / (_MOST_NUMBERED if numbered else most_labels))
        first = 0 if isinstance(columns, range) else (len(columns) - 1) % step  # Time names its end.
        ticks = [(str(columns[i]), (i + 0.5) / len(columns)) for i in range(first, len(columns), step)]
        cells = []
        if numbered:
            shares = 100 * loads / np.isfinite(loads).sum(1, keepdims=True).clip(1)
            cells = [
                [('' if np.isnan(s) else f'{s:.0f}', c.mean() < 140) for s, c in zip(*row, strict=True)]
                for row in zip(shares, pixels, strict=True)
            ]
        image = Image.fromarray(pixels).quantize(_LEVELS + 2)
        return Heatmap(title, caption, data_url(image, 'png'), labels, ticks, cells)

    def _colours(self, loads: np.ndarray) -> np.ndarray:
        known = np.nan_to_num(loads, nan=0)
        if self.balanced:
            stops, places = _AROUND_EVEN, (np.log2(known.clip(1 / 4, 4)) + 2) / 4
        else:
            stops, places = _FROM_NONE, known / max(known.max(), 1)
        places = np.round(places * (_LEVELS - 1)) / (_LEVELS - 1)
        channels = [np.interp(places, np.linspace(0, 1, len(stops)), c) for c in np.transpose(stops)]
        pixels = np.stack(channels, -1).astype(np.uint8)
        if self.balanced:
            pixels[known < DEAD] = _DEAD
        pixels[np.isnan(loads)] = _ABSENT
        return pixels


def _loads(rows: Sequence[np.ndarray | None]) -> np.ndarray:
    """Each row of counts as multiples of its mean. What is missing is NaN."""
    loads = np.full((len(rows), max((len(row) for row in rows if row is not None), default=1)), np.nan)
    for index, row in enumerate(rows):
        if row is not None:
            loads[index, : len(row)] = row / row.mean()
    return loads


def _short(layers: Sequence[str]) -> list[str]:
    """The names without the dotted parts with which all of them begin or end."""
    parts = [layer.split('.') for layer in layers]
    start, end = _shared(parts), _shared([words[::-1] for words in parts])
    return ['.'.join(words[start : len(words) - end] or words) for words in parts]


def _shared(lists: Sequence[Sequence[str]]) -> int:
    """The length of their common beginning."""
    return len(list(itertools.takewhile(lambda words: len(set(words)) == 1, zip(*lists, strict=False))))


def _power_of_two(least: float) -> int:
    return 2 ** max(0, int(np.ceil(np.log2(least))))
