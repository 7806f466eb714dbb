"""What goes where on the page."""

import itertools
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from imoe.report import curves, health
from imoe.report.confusion import confusions_of
from imoe.report.experts import ExpertMaps
from imoe.report.pictures import pictures_of
from imoe.report.run import Run
from imoe.report.templates import fill

Key = tuple[str, str]  # As in ``Run.curves``.

_COLOURS = ('#2f66d0', '#e0701a', '#12907a', '#b8409b', '#7a5cd6', '#a08a00', '#d23b45', '#556070')
_MOST_CHARTS = 12  # Of one section. Per-class metrics may number a thousand.
_OVERVIEW = {
    ('train', 'loss'): 'Training loss',
    ('val', 'loss'): 'Validation loss',
    ('train', 'lr'): 'Learning rate',
    ('timing', 'tokens_per_second'): 'Tokens a second',
    ('timing', 'samples_per_second'): 'Samples a second',
}
_TIMING = {
    ('timing', 'mfu'): 'MFU',
    ('timing', 'tflops'): 'TFLOP/s of each device',
    ('timing', 'data_share'): 'Share of time on data',
    ('timing', 'peak_memory_mb'): 'Peak memory, MB',
}


class Chart(NamedTuple):
    """One value of all the runs that have it, and where each of them ended."""

    title: str
    latest: dict[Run, float | None]
    svg: str


class Section(NamedTuple):
    """Charts, and the values for which there was no room: those have no ``svg``."""

    title: str
    charts: list[Chart]
    rest: list[Chart]


def render(work_dirs: Sequence[Path]) -> str:
    """The page for these runs, which needs no other file."""
    folders = list({folder.resolve(): folder for folder in work_dirs}.values())
    runs = list(map(Run, folders, _names(folders), itertools.cycle(_COLOURS)))
    overview, *sections = _sections(runs)
    return fill(
        'page.html',
        health=health,
        runs=runs,
        overview=overview,
        sections=sections,
        experts=[ExpertMaps(run) for run in runs if run.history],
        pictures=[(run, found) for run in runs if (found := pictures_of(run.work_dir))],
        confusions=[(run, matrix) for run in runs for matrix in confusions_of(run.work_dir)],
        differences=_differences(runs),
    )


def _names(folders: Sequence[Path]) -> list[str]:
    """The folders' names, with as many of their parents' as it takes to tell them apart."""
    paths = [Path(os.path.abspath(folder)).parts for folder in folders]
    for depth in range(1, max(map(len, paths)) + 1):
        names = [os.path.join(*parts[-depth:]) for parts in paths]
        if len(set(names)) == len(names):
            break
    return names


def _sections(runs: Sequence[Run]) -> list[Section]:
    keys = dict.fromkeys(
        key for run in runs for key in run.curves if key[0] != 'timing' and key[1] != 'epoch'
    )
    overview = dict(_OVERVIEW)
    if all(('timing', 'tokens_per_second') in run.curves for run in runs):
        del overview['timing', 'samples_per_second']
    groups = {'Progress': overview, 'Validation': {}}
    tasks = sorted({name.removesuffix('/loss') for _, name in keys if name.endswith('/loss')})
    groups |= {f'Task: {task}': {} for task in tasks} | {'More curves': {}}
    for source, name in sorted(keys, key=lambda key: key[0]):
        if task := max((task for task in tasks if name.startswith(f'{task}/')), key=len, default=None):
            mode = 'Training' if source == 'train' else 'Validation'
            groups[f'Task: {task}'][source, name] = f'{mode} {name[len(task) + 1 :]}'
        elif (source, name) not in overview:
            groups['Validation' if source == 'val' else 'More curves'][source, name] = name
    groups['More curves'] |= _TIMING
    return [_section(title, titles.items(), runs) for title, titles in groups.items()]


def _section(title: str, titles: Iterable[tuple[Key, str]], runs: Sequence[Run]) -> Section:
    section = Section(title, [], [])
    for key, name in titles:
        having = [run for run in runs if key in run.curves]
        lines = [(r.colour, r.curves[key]) for r in having if any(map(math.isfinite, r.curves[key].values()))]
        latest = {run: run.latest(*key) for run in having}
        if lines and len(section.charts) < _MOST_CHARTS:
            from_zero = key[0] == 'timing' or key[1] in ('lr', 'dropped_share', 'skipped')
            section.charts.append(Chart(name, latest, curves.draw(lines, from_zero)))
        elif having:
            section.rest.append(Chart(name, latest, ''))
    return section


def _differences(runs: Sequence[Run]) -> list[str]:
    """The config keys on which the runs disagree."""
    configs = [run.config for run in runs if run.config]
    keys = dict.fromkeys(key for config in configs for key in config if key != 'work_dir')
    return [key for key in keys if len({config.get(key) for config in configs}) > 1]
