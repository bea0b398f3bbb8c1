"""Where a sparse Cholesky factor has entries, and how they are stored."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from dualrl_plugins.core.compiling import compiler
from dualrl_plugins.tabular.linalg.ordering import hubs_last, minimum_degree, nested_dissection
from dualrl_plugins.tabular.linalg.passes import compressed

kernel = compiler()

PANEL_WIDTH = 192
DISSECTION_WORK = 3000  # operations of a factorisation, for each entry, from which a better order pays
# What a panel costs for each entry that it holds, and that it changes, in a matrix product's operations.
STORING_WORK, SCATTERING_WORK = 400, 40


class Panels(NamedTuple):
    """The factor's layout. Neighbouring columns that share their rows are stored as one dense panel."""

    columns: np.ndarray  # panel k has the columns from columns[k] up to columns[k + 1],
    starts: np.ndarray  # the rows rows[starts[k]:starts[k + 1]], its own columns first,
    rows: np.ndarray
    offsets: np.ndarray  # and the row-major entries factor[offsets[k]:offsets[k + 1]]
    owner: np.ndarray  # each column's panel


def plan(pattern: sparse.csr_array) -> tuple[np.ndarray, Panels]:
    """An elimination order and its layout. Dissecting takes long, so only a costly factor gets it."""
    plans = []
    for method in (minimum_degree, nested_dissection):
        order = hubs_last(pattern, method)
        columns, starts, _ = found = _find_panels(*compressed(pattern[order][:, order])[:2])
        work = np.diff(columns) @ np.diff(starts).astype(float) ** 2
        plans.append((work, order, found))
        if work < DISSECTION_WORK * pattern.nnz:
            break
    _, order, found = min(plans, key=lambda plan: plan[0])
    moved, panels = _lay_out(*found)
    return order[moved], panels


def _lay_out(columns: np.ndarray, starts: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, Panels]:
    """Merged panels, and the order of the columns that makes each one's adjacent."""
    size = columns[-1]
    below = sparse.csr_array((np.ones(len(rows), dtype=bool), rows, starts), shape=(len(starts) - 1, size))
    heads, groups = np.unique(_merge(columns, starts, rows), return_inverse=True)
    owner = np.repeat(groups, np.diff(columns))
    moved = np.argsort(owner, kind="stable")
    columns = np.append(0, np.bincount(owner).cumsum())
    own = sparse.csr_array((np.ones(size, dtype=bool), np.arange(size), columns))
    layout = (below[heads][:, moved] + own).sorted_indices()
    starts = layout.indptr.astype(np.int64)
    offsets = np.append(0, np.cumsum(np.diff(columns) * np.diff(starts)))
    return moved, Panels(columns, starts, layout.indices.astype(np.uint32), offsets, owner[moved])


@kernel
def _cost(width: int, height: int) -> float:
    rest = float(height - width)
    return width * (rest * height + width**2 / 3 + STORING_WORK * height) + SCATTERING_WORK * rest**2


@kernel
def _merge(columns: np.ndarray, starts: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The panel that each one joins. Storing some zeros is cheaper than working on narrow panels."""
    widths, heights = columns[1:] - columns[:-1], starts[1:] - starts[:-1]
    heads = np.arange(len(widths))
    for panel in range(len(widths)):
        nearest = columns[-1]
        for row in rows[starts[panel] : starts[panel + 1]]:
            if columns[panel + 1] <= row < nearest:
                nearest = row
        if nearest < columns[-1]:
            parent = np.searchsorted(columns, nearest + 1) - 1
            width, height = widths[panel] + widths[parent], widths[panel] + heights[parent]
            apart = _cost(widths[panel], heights[panel]) + _cost(widths[parent], heights[parent])
            if width <= PANEL_WIDTH and _cost(width, height) < apart:
                heads[panel], widths[parent], heights[parent] = parent, width, height
    for panel in range(len(widths) - 1, -1, -1):
        heads[panel] = heads[heads[panel]]
    return heads


@kernel
def _find_panels(indptr: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A column of the factor has its own rows and those of its children in the elimination tree."""
    size = len(indptr) - 1
    columns, starts = np.zeros(size + 1, np.int64), np.zeros(size + 1, np.int64)
    child, sibling, seen = np.full(size + 1, -1), np.full(size, -1), np.full(size, -1)
    rows = np.zeros(4 * size, np.int64)
    count = 0
    for column in range(size):
        start = starts[count]
        if start + size > len(rows):
            grown = np.zeros(2 * len(rows), np.int64)
            for i in range(start):
                grown[i] = rows[i]
            rows = grown
        rows[start], end = column, start + 1
        for i in range(indptr[column], indptr[column + 1]):
            if indices[i] > column:
                rows[end], seen[indices[i]] = indices[i], column
                end += 1
        follows_child, panel = False, child[column]
        while panel >= 0:
            follows_child |= panel == count - 1
            for row in rows[starts[panel] : starts[panel + 1]]:
                if row > column and seen[row] != column:
                    rows[end], seen[row] = row, column
                    end += 1
            panel = sibling[panel]
        parent = size
        for row in rows[start + 1 : end]:
            parent = min(parent, row)
        width = column - columns[count - 1]
        if not (follows_child and width < PANEL_WIDTH and end - start == start - starts[count - 1] - width):
            count += 1
            starts[count] = end
        columns[count] = column + 1
        sibling[count - 1], child[parent] = child[parent], count - 1
    return columns[: count + 1], starts[: count + 1], rows[: starts[count]]
