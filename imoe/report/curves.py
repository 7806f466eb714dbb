"""Curves as SVG. Matplotlib gets numbers only: titles and legends are HTML, so no name becomes mathtext."""

import io
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib import style, ticker
from matplotlib.figure import Figure

from imoe.report.run import Curve

_MOST_POINTS, _MOST_DOTS = 200, 24
_STYLE: dict[str, Any] = {
    'svg.fonttype': 'none',
    'svg.hashsalt': 'imoe',
    'font.size': 8,
    'axes.grid': True,
    'axes.grid.axis': 'y',
    'axes.edgecolor': '#c9ced6',
    'axes.xmargin': 0.03,
    'axes.ymargin': 0.08,
    'lines.linewidth': 1.4,
    'lines.markersize': 2.4,
    'grid.color': '#e9ecf0',
    **{f'axes.spines.{side}': False for side in ('left', 'top', 'right')},
    'xtick.color': '#c9ced6',
    'xtick.labelcolor': '#667080',
    'ytick.labelcolor': '#667080',
    'ytick.major.size': 0,
}


def draw(lines: Sequence[tuple[str, Curve]], from_zero: bool = False) -> Markup:
    """One chart of these curves, each with its colour. The x axis counts iterations."""
    with style.context(['default', _STYLE]):
        figure = Figure(figsize=(3.2, 1.95))
        axes = figure.add_axes((0.15, 0.12, 0.82, 0.85))
        for colour, curve in lines:
            x, mean, low, high = thin(curve)
            if len(x) < len(curve):
                axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
            gaps = np.pad(np.isnan(mean), 1, constant_values=True)
            dots = (gaps[:-2] & gaps[2:]) | (len(x) <= _MOST_DOTS)  # A lone value makes no line.
            axes.plot(x, mean, color=colour, marker='o', markevery=dots, clip_on=False)
        least, most = axes.dataLim.intervaly
        if from_zero:
            axes.set_ylim(0, 1.1 * most if most > 0 else 1)
        if not from_zero and 0 < 100 * least < most < math.inf:
            axes.set_yscale('log')
            axes.minorticks_off()
        else:
            axes.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.set_xlim(0, 1.03 * max(1, *(max(curve) for _, curve in lines)))
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(lambda value, _: compact(value, 5))
        file = io.StringIO()
        figure.savefig(file, format='svg', transparent=True)
    # Each chart numbers its groups alike, and its style sheet would apply to the whole page.
    svg = re.sub(
        r'<metadata>.*?</metadata>|<style.*?</style>|(?<=<g) id="[^"]*"', '', file.getvalue(), flags=re.S
    )
    svg = re.sub(r' xmlns(:\w+)?="[^"]*"|(?<=\.\d\d)\d+(?=[ "])', '', svg[svg.index('<svg') :])
    return Markup(re.sub(r'\s+', ' ', svg))


def thin(curve: Curve) -> np.ndarray:
    """``[4, points]``: iterations, and the mean, least and greatest value near each. Spikes stay visible."""
    x, y = np.array(sorted(curve.items()), dtype=float).T
    starts = np.unique(np.linspace(0, len(x), _MOST_POINTS, endpoint=False).astype(int))
    with np.errstate(invalid='ignore'):
        mean = np.add.reduceat(np.nan_to_num(y), starts) / np.add.reduceat(np.isfinite(y), starts, dtype=int)
    middle = (x[starts] + np.maximum.reduceat(x, starts)) / 2
    return np.stack([middle, mean, np.fmin.reduceat(y, starts), np.fmax.reduceat(y, starts)])


def compact(value: float | None, digits: int = 4) -> str:
    """A number in few characters, such as 0.25, 12.5k or 3e-4."""
    if value is None or math.isnan(value):
        return '\N{EN DASH}' if value is None else 'not finite'
    for size, letter in ((1e9, 'G'), (1e6, 'M'), (1e3, 'k')):
        if size <= abs(value) < 1e12:
            return f'{value / size:.{digits}g}{letter}'
    if value and not 1e-3 <= abs(value) < 1e3:
        return np.format_float_scientific(float(f'{value:.3g}'), trim='-', exp_digits=1)
    return f'{value:.{digits}g}'
