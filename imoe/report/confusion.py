"""The confusion matrices of ``confusion.json``, cut down to what a page can show."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from imoe.errors import UserError, reading_file

CONFUSION_FILE = 'confusion.json'
FORMAT_VERSION = 1
_SHOWN_WHOLE, _SHOWN_CHOSEN, _SHOWN_PAIRS = 20, 12, 12


class Cell(NamedTuple):
    """A number of samples, and their share of those with the same label."""

    samples: int
    share: float
    is_right: bool


class Pair(NamedTuple):
    label: str
    prediction: str
    cell: Cell


class Confusion:
    """One task's matrix. Of many classes it keeps those of the commonest mistakes.

    Attributes:
        columns: The names of the classes that are shown.
        rows: Each of those names, with its cells. Unless ``is_whole``, the last is that of all other classes.
        pairs: The commonest mistakes.
    """

    def __init__(
        self, task: str, iteration: int, names: Sequence[str], cells: Sequence[Sequence[int]]
    ) -> None:
        self.task = task
        self.iter = iteration
        self.classes = len(names)
        self.is_whole = len(names) <= _SHOWN_WHOLE
        self._counts = {(label, predicted): count for label, predicted, count in cells if count > 0}
        self._labelled: Counter[int] = Counter()
        for (label, _), count in self._counts.items():
            self._labelled[label] += count
        self.samples = self._labelled.total()
        self.accuracy = sum(self._counts.get((label, label), 0) for label in self._labelled) / self.samples

        mistakes = [pair for pair in self._counts if pair[0] != pair[1]]
        mistakes.sort(key=lambda pair: (-self._counts[pair], self._labelled[pair[0]], pair))
        self.pairs = [Pair(names[a], names[b], self._cell(a, b)) for a, b in mistakes[:_SHOWN_PAIRS]]
        shown = list(range(len(names)))
        if not self.is_whole:
            shown = list(dict.fromkeys(index for pair in mistakes for index in pair))[:_SHOWN_CHOSEN]
        self.columns = [names[index] for index in shown]
        self.rows = [(names[label], self._row(label, shown)) for label in shown]

    def _cell(self, label: int, predicted: int) -> Cell:
        count = self._counts.get((label, predicted), 0)
        return Cell(count, count / max(1, self._labelled[label]), label == predicted)

    def _row(self, label: int, shown: Sequence[int]) -> list[Cell]:
        cells = [self._cell(label, predicted) for predicted in shown]
        if not self.is_whole:
            rest = self._labelled[label] - sum(cell.samples for cell in cells)
            cells.append(Cell(rest, rest / max(1, self._labelled[label]), False))
        return cells


def confusions_of(work_dir: Path) -> list[Confusion]:
    """A run may have no such file. A damaged one is passed over, like a torn line of a log."""
    path = work_dir / CONFUSION_FILE
    if not path.exists():
        return []
    with reading_file(path):
        data = path.read_bytes()
    try:
        content = json.loads(data)
        version = content['format_version']
        if version == FORMAT_VERSION:
            return [
                Confusion(task, int(content['iter']), matrix['class_names'], matrix['cells'])
                for task, matrix in content['tasks'].items()
            ]
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
        return []
    raise UserError(f'{path} has format {version!r}, and this imoe reads {FORMAT_VERSION}.')
