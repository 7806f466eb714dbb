"""What became of each key of a foreign file."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from imoe.compat.tree import overlap
from imoe.logs import logger

Status = Literal['mapped', 'without effect', 'unsupported', 'unknown']


class Entry(NamedTuple):
    """One key of the file.

    Attributes:
        detail: Where a mapped key went, or the reason for any other.
        fixed: It is mapped, but imoe has only this one value of it.
    """

    key: str
    value: Any
    status: Status
    detail: str
    fixed: bool = False


class Reference(NamedTuple):
    """An interpolation under the key ``by`` that names ``key``."""

    key: str
    by: str


@dataclass
class Report:
    """What a translation did with each key, and what the user should know about it.

    Attributes:
        entries: In the file's order.
        assumptions: Sizes and the like that the file does not give.
        warnings: What is probably a mistake, and is translated as written.
        differences: Faults of the original that are not reproduced, and other departures from it.
        settled_by: For an assumption, the native keys of which any one makes it needless.
        warmups: Those warnings that the solver gives too, when a run starts.
    """

    entries: list[Entry] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    settled_by: dict[str, tuple[str, ...]] = field(default_factory=dict)
    warmups: set[str] = field(default_factory=set)

    def check_warmup(self, key: str, warmup: float, length: int, unit: str = 'updates') -> None:
        if warmup > length:
            sentence = (
                f'{key}: the warm-up of {warmup:,} {unit} outlasts the run of {length:,}, '
                'so the learning rate never reaches its peak.'
            )
            self.warnings.append(sentence)
            self.warmups.add(sentence)

    def settle(self, overridden: Collection[str]) -> None:
        """Drop the assumptions that these native keys make needless."""
        for sentence, keys in self.settled_by.items():
            if sentence in self.assumptions and any(overlap(a, b) for a in keys for b in overridden):
                self.assumptions.remove(sentence)

    def having(self, *statuses: Status) -> list[Entry]:
        return [entry for entry in self.entries if entry.status in statuses]

    def tally(self) -> str:
        mapped, ignored = self.having('mapped'), self.having('without effect')
        return f'{len(mapped)} keys mapped, {len(ignored)} without effect'

    def notes(self) -> dict[str, list[str]]:
        """The sentences under their headings."""
        notes = {
            'Warnings': self.warnings,
            'Assumptions': self.assumptions,
            'Differences from the original': self.differences,
        }
        return {heading: list(lines) for heading, lines in notes.items() if lines}

    def warn(self) -> None:
        """Log what should be known before a run starts."""
        for line in [*self.warnings, *self.assumptions]:
            if line not in self.warmups:
                logger.warning(line)

    def _summary(self) -> str:
        """The notes, without the line for every key."""
        return _paragraphs(
            {heading: [f'- {line}' for line in lines] for heading, lines in self.notes().items()}
        )

    def __str__(self) -> str:
        """The notes, then a line for every key."""
        sections = {
            'Mapped': [_line(e, '(fixed)' if e.fixed else f'-> {e.detail}') for e in self.having('mapped')],
            'Without effect': [_line(entry, entry.detail) for entry in self.having('without effect')],
        }
        return f'{self._summary()}\n\n{_paragraphs(sections)}'.strip()


def _paragraphs(sections: dict[str, list[str]]) -> str:
    return '\n\n'.join('\n  '.join([f'{title}:', *lines]) for title, lines in sections.items() if lines)


def _line(entry: Entry, remark: str) -> str:
    value = repr(entry.value)
    return f'{entry.key} = {value if len(value) <= 80 else value[:77] + "..."}'.ljust(62) + f'  {remark}'
