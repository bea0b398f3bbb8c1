"""The look that all figures share."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dualrl_plugins.core.files import atomic_write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Okabe and Ito's palette, which stays distinct under colour blindness.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
DASHES = ["-", "--", ":", "-."]
PANEL_INCHES = 4.0, 3.2
STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 11,
    "figure.titlesize": 13,
    "legend.frameon": False,
    "text.parse_math": False,  # names of runs are users' text
}


@contextmanager
def panels(rows: int, columns: int, title: str | None = None, **sharing: Any) -> Iterator[tuple[Figure, Any]]:
    """A figure and its (rows, columns) axes, to draw on in the shared style."""
    import matplotlib  # not before there is something to draw, since it is slow to load
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE):
        width, height = PANEL_INCHES
        figure = Figure(figsize=(max(columns * width, 6), rows * height + 0.4), layout="constrained")
        if title:
            figure.suptitle(title)
        yield figure, figure.subplots(rows, columns, squeeze=False, **sharing)


def draw_band(axes: Any, x: Any, middle: Any, low: Any, high: Any, index: int, **line: Any) -> Any:
    """The `index`th line of a figure, with its interval."""
    colour, dashes = COLOURS[index % len(COLOURS)], DASHES[index // len(COLOURS) % len(DASHES)]
    axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
    axes.grid(alpha=0.25)
    return axes.plot(x, middle, color=colour, linestyle=dashes, **line)[0]


def add_legend(figure: Figure, lines: dict[str, Any]) -> None:
    """Below the panels, in as many columns as fit."""
    inches = 0.09 * max(map(len, lines), default=0) + 0.7
    columns = max(min(int(figure.get_figwidth() / inches), len(lines)), 1)
    figure.set_figheight(figure.get_figheight() + 0.22 * ((len(lines) - 1) // columns))
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=columns)


def file_stem(text: str) -> str:
    return re.sub(r"[^\w.=-]+", "-", text)[:200]


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    with atomic_write(path) as file:
        figure.savefig(file, format=Path(path).suffix[1:], dpi=120)
