"""A supernodal Cholesky factorisation of M·diag(weights)·Mᵀ, for one sparse M and many weights."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from dualrl_plugins.core.compiling import compiler
from dualrl_plugins.tabular.linalg.ordering import hubs_last, minimum_degree, nested_dissection
from dualrl_plugins.tabular.linalg.passes import Compressed, compressed

kernel = compiler("contract", "reassoc")

PANEL_WIDTH = 64
BLAS_WORK = 512  # multiplications from which a matrix product repays the call
DISSECTION_WORK = 3000  # operations of a factorisation, for each entry, from which a better order pays
LOST_PIVOT = 1e-15  # a pivot that is this share of its diagonal entry is rounding error


class Panels(NamedTuple):
    """The factor's layout. Neighbouring columns that share their rows are stored as one dense panel."""

    columns: np.ndarray  # panel k has the columns from columns[k] up to columns[k + 1],
    starts: np.ndarray  # the rows rows[starts[k]:starts[k + 1]], its own columns first,
    rows: np.ndarray
    offsets: np.ndarray  # and the row-major entries factor[offsets[k]:offsets[k + 1]]
    owner: np.ndarray  # each column's panel


class Cholesky:
    """Orders and lays out the factor once, so that `factorise` is arithmetic alone."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        links = abs(matrix)
        self._order, self._panels = _plan(links @ links.T)
        self._rank = np.argsort(self._order)
        self._factor = np.empty(self._panels.offsets[-1])
        ordered = matrix[self._order]
        self._by_row, self._by_column = compressed(ordered), compressed(ordered.tocsc())

    def factorise(self, weights: np.ndarray, diagonal: np.ndarray) -> None:
        """Factorise the product, with `diagonal` in place of its own diagonal."""
        self._factor.fill(0)
        _factorise(self._factor, self._panels, self._by_row, self._by_column, weights, diagonal[self._order])

    def solve(self, rhs: np.ndarray) -> np.ndarray:
        x = rhs[self._order]
        _substitute(self._factor, self._panels, x)
        return x[self._rank]


def _plan(pattern: sparse.csr_array) -> tuple[np.ndarray, Panels]:
    """An elimination order and its layout. Dissecting takes long, so only a costly factor gets it."""
    plans = []
    for method in (minimum_degree, nested_dissection):
        order = hubs_last(pattern, method)
        panels = _lay_out(pattern[order][:, order])
        work = np.diff(panels.offsets) @ np.diff(panels.starts).astype(float)
        plans.append((work, order, panels))
        if work < DISSECTION_WORK * pattern.nnz:
            break
    return min(plans, key=lambda plan: plan[0])[1:]


def _lay_out(pattern: sparse.csr_array) -> Panels:
    columns, starts, rows = _find_panels(*compressed(pattern)[:2])
    widths = np.diff(columns)
    layout = sparse.csr_array((np.ones(len(rows), dtype=bool), rows, starts)).sorted_indices()
    offsets = np.append(0, np.cumsum(widths * np.diff(starts)))
    owner = np.repeat(np.arange(len(widths)), widths)
    return Panels(columns, starts, layout.indices.astype(np.uint32), offsets, owner)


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


@kernel
def _dot(array: np.ndarray, first: int, second: int, length: int) -> float:
    total = 0.0
    for i in range(length):
        total += array[np.uint64(first + i)] * array[np.uint64(second + i)]
    return total


@kernel
def _factorise(
    factor: np.ndarray,
    panels: Panels,
    by_row: Compressed,
    by_column: Compressed,
    weights: np.ndarray,
    diagonal: np.ndarray,
) -> None:
    """Left-looking: build a panel, subtract the earlier panels that reach it, and eliminate.

    The factor's diagonal is stored inverted.
    """
    columns, starts, rows, offsets, owner = panels
    count = len(columns) - 1
    waiting, behind = np.full(count, -1), np.full(count, -1)  # each panel's queue of earlier panels
    cursor = np.zeros(count, np.int64)  # a panel's first row that has yet to be used
    place = np.zeros(len(diagonal), np.int64)  # place[row] + column indexes the current panel
    scratch = np.empty(len(diagonal) * PANEL_WIDTH)
    for panel in range(count):
        first, last, base = columns[panel], columns[panel + 1], offsets[panel]
        width, height = last - first, starts[panel + 1] - starts[panel]
        for i in range(height):
            place[rows[starts[panel] + i]] = base + i * width - first

        for column in range(first, last):
            factor[place[column] + column] = diagonal[column]
            for i in range(by_row[0][column], by_row[0][column + 1]):
                term = by_row[1][i]
                scale = weights[term] * by_row[2][i]
                for j in range(by_column[0][term], by_column[0][term + 1]):
                    if by_column[1][j] > column:
                        factor[place[by_column[1][j]] + column] += scale * by_column[2][j]

        cursor[panel] = starts[panel]
        source = waiting[panel]
        while True:
            if source >= 0:
                top, bottom = cursor[source], starts[source + 1]
                inside = 1
                while top + inside < bottom and rows[top + inside] < last:
                    inside += 1
                depth = columns[source + 1] - columns[source]
                at = offsets[source] + (top - starts[source]) * depth
                by_blas = depth > 1 and (bottom - top) * inside * depth >= BLAS_WORK
                if by_blas:
                    block = factor[at : offsets[source + 1]].reshape((bottom - top, depth))
                    np.dot(
                        block, block[:inside].T, scratch[: len(block) * inside].reshape((len(block), inside))
                    )
                for i in range(bottom - top):
                    target = place[rows[top + i]]
                    for j in range(min(inside, i + 1)):
                        factor[np.uint64(target + rows[np.uint64(top + j)])] -= (
                            scratch[np.uint64(i * inside + j)]
                            if by_blas
                            else _dot(factor, at + i * depth, at + j * depth, depth)
                        )
                done, source = source, behind[source]
            else:
                for j in range(width):
                    pivot_row = base + j * width
                    pivot = factor[pivot_row + j] - _dot(factor, pivot_row, pivot_row, j)
                    inverse = 1 / np.sqrt(pivot) if pivot > LOST_PIVOT * diagonal[first + j] else 0.0
                    factor[pivot_row + j] = inverse
                    for row in range(pivot_row + width, base + height * width, width):
                        factor[row + j] = (factor[row + j] - _dot(factor, row, pivot_row, j)) * inverse
                done, inside = panel, width
            cursor[done] += inside
            if cursor[done] < starts[done + 1]:
                target = owner[rows[cursor[done]]]
                behind[done], waiting[target] = waiting[target], done
            if done == panel:
                break


@kernel
def _substitute(factor: np.ndarray, panels: Panels, x: np.ndarray) -> None:
    """Overwrite x with (L·Lᵀ)⁻¹ x."""
    columns, starts, rows, offsets, _ = panels
    for panel in range(len(columns) - 1):
        first, width = columns[panel], columns[panel + 1] - columns[panel]
        for i in range(starts[panel + 1] - starts[panel]):
            row, at = rows[starts[panel] + i], offsets[panel] + i * width
            total = x[row]
            for j in range(min(i, width)):
                total -= factor[np.uint64(at + j)] * x[np.uint64(first + j)]
            x[row] = total * factor[at + i] if i < width else total
    for panel in range(len(columns) - 2, -1, -1):
        first, width = columns[panel], columns[panel + 1] - columns[panel]
        for i in range(starts[panel + 1] - starts[panel] - 1, -1, -1):
            row, at = rows[starts[panel] + i], offsets[panel] + i * width
            if i < width:
                x[row] *= factor[at + i]
            known = x[row]
            for j in range(min(i, width)):
                x[np.uint64(first + j)] -= factor[np.uint64(at + j)] * known
