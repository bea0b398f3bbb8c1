"""Learning curves."""

import math
from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from dualrl_plugins.evaluation.statistics import estimate
from dualrl_plugins.plots.style import add_legend, draw_band, panels

MAX_POINTS, MAX_COLUMNS = 100, 3


def curves_figure(
    curves: Mapping[str, Mapping[str, list[np.ndarray]]], x_name: str, y_name: str, title: str | None = None
) -> Figure:
    """`curves[panel][line]` holds a (2, points) array of x and y for each seed."""
    names = list(dict.fromkeys(name for lines in curves.values() for name in lines))
    columns = min(len(curves), MAX_COLUMNS)
    with panels(math.ceil(len(curves) / columns), columns, title) as (figure, grid):
        drawn = {}
        for axes, (panel, lines) in zip(grid.flat, curves.items(), strict=False):
            for name, seeds in lines.items():
                if seeds:
                    x, *band = _over_seeds(seeds)
                    marker = "o" if len(x) == 1 else None
                    drawn[name] = draw_band(axes, x, *band, index=names.index(name), marker=marker)  # type: ignore[misc]
            axes.set(title=panel, xlabel=x_name, ylabel=y_name)
            axes.locator_params("x", nbins=5)
        for axes in grid.flat[len(curves) :]:
            axes.remove()
        add_legend(figure, drawn)
    return figure


def _over_seeds(seeds: list[np.ndarray]) -> np.ndarray:
    """x, the interquartile mean and the interval's ends, shape (4, points), as far as every seed got."""
    x = min(seeds, key=lambda curve: curve[0, -1])[0]
    x = x[x >= min(max(curve[0, 0] for curve in seeds), x[-1])]
    if len(seeds) > 1:
        x = x[np.unique(np.linspace(0, len(x) - 1, MAX_POINTS).round().astype(int))]
    scores = np.array([np.interp(x, curve[0], curve[1]) for curve in seeds])
    bands = [estimate(column) for column in scores.T] if len(seeds) > 1 else scores.T.repeat(3, axis=1)
    return np.column_stack([x, bands]).T
