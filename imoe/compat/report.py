"""What became of each key of a foreign file."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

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


@dataclass
class Report:
    """The account of a translation.

    Attributes:
        entries: In the file's order.
        assumptions: Sizes and the like that the file does not give.
        warnings: What is probably a mistake, and is translated as written.
        differences: Faults of the original that are not reproduced, and other departures from it.
    """

    entries: list[Entry] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)

    def having(self, *statuses: Status) -> list[Entry]:
        return [entry for entry in self.entries if entry.status in statuses]
