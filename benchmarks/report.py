"""How a benchmark gives its figures.

A benchmark is a module with ``parser()``, which starts from ``options``, and ``figures(args)``, which yields
rows. ``show`` runs one alone, and ``python -m benchmarks`` runs them all.
"""

import argparse
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple


class Row(NamedTuple):
    """One figure, as text."""

    case: str
    imoe: str = ''
    peer: str = ''
    floor: str = ''
    ratio: str = ''
    target: str = ''
    result: str = ''


class Skipped(Exception):
    """The benchmark cannot run here, for the reason given."""


def figure(
    case: str,
    imoe: str,
    peer: str = '',
    floor: str = '',
    *,
    ratio: float,
    at_least: float | None = None,
    at_most: float | None = None,
) -> Row:
    """A row whose ratio is judged against a target, if it has one. ``peer`` is a name and a value."""
    target = result = ''
    if at_least is not None:
        target, result = f'>= {at_least:.2f}', verdict(ratio >= at_least)
    elif at_most is not None:
        target, result = f'<= {at_most:.2f}', verdict(ratio <= at_most)
    return Row(case, imoe, peer, floor, f'{ratio:.3f}', target, result)


def verdict(met: bool) -> str:
    return 'met' if met else 'missed'


def duration(seconds: float) -> str:
    scale, unit = (1, 's') if abs(seconds) >= 1 else (1e3, 'ms') if abs(seconds) >= 1e-3 else (1e6, 'us')
    return _three_digits(seconds * scale, unit)


def size(count: float) -> str:
    return _three_digits(count / 2**20, 'MiB')


def _three_digits(value: float, unit: str) -> str:
    return f'{value:.{(abs(value) < 100) + (abs(value) < 10)}f} {unit}'


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f'must be at least 1, not {text}')
    return int(text)


def options(doc: str | None, rounds: int, cuda: bool = True) -> argparse.ArgumentParser:
    """A parser with ``--rounds`` and, unless the benchmark is about the CPU alone, ``--device``."""
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument('--rounds', type=positive, default=rounds, help=f'timed rounds (default: {rounds})')
    if cuda:
        parser.add_argument('--device', choices=['cpu', 'cuda'], default='cpu')
    return parser


def table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """An aligned markdown table, ready for the docs."""
    lines = [titles, *([cell.replace('|', '\\|') for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ['-' * width for width in widths])
    return '\n'.join(f'| {" | ".join(map(str.ljust, line, widths))} |' for line in lines)


def show(parser: argparse.ArgumentParser, figures: Callable[[argparse.Namespace], Iterable[Row]]) -> None:
    """Run one benchmark with the arguments of the command line, and print its rows."""
    from benchmarks.harness import describe_machine  # Late, so that the suite's --help needs no torch.

    args = parser.parse_args()
    try:
        rows = list(figures(args))
    except Skipped as reason:
        parser.exit(1, f'Skipped: {reason}\n')
    print(describe_machine(getattr(args, 'device', 'cpu')), table(Row._fields, rows), sep='\n\n')
