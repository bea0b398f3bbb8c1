"""A supernodal Cholesky factorisation of M·diag(weights)·Mᵀ, for one sparse M and many weights."""

import numpy as np
from scipy import sparse

from dualrl_plugins.core.compiling import compiler
from dualrl_plugins.tabular.linalg.blas import divide
from dualrl_plugins.tabular.linalg.panels import PANEL_WIDTH, Panels, plan
from dualrl_plugins.tabular.linalg.passes import Compressed, compressed

kernel = compiler("contract", "reassoc")

BLAS_WORK = 512  # multiplications from which a matrix product repays the call
LOST_PIVOT = 1e-15  # a pivot that is this share of its diagonal entry is rounding error
READING_WORK = 30  # a product's operations that take as long as a solve does for each entry
STRIP = 256  # rows of a product, which then stay in cache until they are subtracted


class Cholesky:
    """Orders and lays out the factor once, so that `factorise` is arithmetic alone."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        links = abs(matrix)
        self._order, self._panels = plan(links @ links.T)
        self._rank = np.argsort(self._order)
        self._factor = np.empty(self._panels.offsets[-1])
        work = np.diff(self._panels.offsets) @ np.diff(self._panels.starts).astype(float)
        self.solves_per_factor = work / (READING_WORK * (len(self._factor) + 20 * matrix.nnz))
        ordered = matrix[self._order]
        self._by_row, self._by_column = compressed(ordered), compressed(ordered.tocsc())

    def factorise(self, weights: np.ndarray, diagonal: np.ndarray) -> None:
        """Factorise the product, with `diagonal` in place of its own diagonal."""
        _factorise(self._factor, self._panels, self._by_row, self._by_column, weights, diagonal[self._order])

    def solve(self, rhs: np.ndarray) -> np.ndarray:
        x = rhs[self._order]
        _substitute(self._factor, self._panels, x)
        return x[self._rank]


@kernel
def _dot(array: np.ndarray, first: int, second: int, length: int) -> float:
    total = 0.0
    for i in range(length):
        total += array[np.uint64(first + i)] * array[np.uint64(second + i)]
    return total


@kernel
def _subtract(
    factor: np.ndarray,
    block: np.ndarray,
    rows: np.ndarray,
    inside: int,
    place: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Take block·block[:inside]ᵀ from a panel. What lands above its diagonal is never read."""
    are_adjacent = rows[inside - 1] - rows[0] == inside - 1
    for first in range(0, len(block), STRIP):
        strip = block[first : first + STRIP]
        np.dot(strip, block[:inside].T, scratch[: len(strip) * inside].reshape((len(strip), inside)))
        for i in range(len(strip)):
            target = place[rows[first + i]]
            if are_adjacent:
                target += rows[0]
                for j in range(inside):
                    factor[np.uint64(target + j)] -= scratch[np.uint64(i * inside + j)]
            else:
                for j in range(inside):
                    factor[np.uint64(target + rows[j])] -= scratch[np.uint64(i * inside + j)]


@kernel
def _eliminate_below(panel: np.ndarray) -> None:
    """A lost pivot counts as infinite, which empties its column."""
    width = panel.shape[1]
    lower = panel[:width].copy()
    for j in range(width):
        lower[j, j] = 1 / lower[j, j]
    divide(panel[width:], lower)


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
    scratch = np.empty(STRIP * PANEL_WIDTH)
    for panel in range(count):
        first, last, base = columns[panel], columns[panel + 1], offsets[panel]
        width, height = last - first, starts[panel + 1] - starts[panel]
        factor[base : offsets[panel + 1]] = 0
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
                if depth > 1 and (bottom - top) * inside * depth >= BLAS_WORK:
                    block = factor[at : offsets[source + 1]].reshape((bottom - top, depth))
                    _subtract(factor, block, rows[top:bottom], inside, place, scratch)
                else:
                    for i in range(bottom - top):
                        target = place[rows[top + i]]
                        for j in range(min(inside, i + 1)):
                            entry = np.uint64(target + rows[np.uint64(top + j)])
                            factor[entry] -= _dot(factor, at + i * depth, at + j * depth, depth)
                done, source = source, behind[source]
            else:
                by_hand = height if (height - width) * width * width < 8 * BLAS_WORK else width
                for j in range(width):
                    pivot_row = base + j * width
                    pivot = factor[pivot_row + j] - _dot(factor, pivot_row, pivot_row, j)
                    inverse = 1 / np.sqrt(pivot) if pivot > LOST_PIVOT * diagonal[first + j] else 0.0
                    factor[pivot_row + j] = inverse
                    for row in range(pivot_row + width, base + by_hand * width, width):
                        factor[row + j] = (factor[row + j] - _dot(factor, row, pivot_row, j)) * inverse
                if by_hand < height:
                    _eliminate_below(factor[base : offsets[panel + 1]].reshape((height, width)))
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
