"""Newton's system for a program with linear equations, solved through its normal equations."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from dualrl_plugins.tabular.linalg.cholesky import Cholesky
from dualrl_plugins.tabular.linalg.linear import SMALL

UNFACTORISED_STEPS = 2000
REFINEMENT_STEPS = 3


class NormalEquations:
    """Solves H dx + Mᵀ dy = pull and M dx = repair, by conjugate gradients on M·H⁻¹·Mᵀ.

    With local moves a Cholesky factor of that matrix is sparse, and one step with it is enough. On a
    well-connected graph the factor would fill in, but the diagonal preconditions well. It gives way to
    the factor if it ever fails.
    """

    def __init__(self, constraints: sparse.csr_array) -> None:
        self._constraints = constraints
        self._cholesky: Cholesky | None = None
        self._use(constraints)
        self._factorise = not _fills_in(self._sparse_part)

    @property
    def solves_per_factor(self) -> float:
        """Roughly how many calls of `solve` cost as much as one of `set_inverse_hessian`."""
        return self._cholesky.solves_per_factor if self._cholesky else 0.0

    def set_inverse_hessian(self, weights: np.ndarray, basis: sparse.csr_array | None) -> None:
        """H⁻¹ = basis·diag(weights)·basisᵀ, where None is the identity."""
        self._weights, self._basis = weights, basis
        if basis is not None:
            self._use(self._constraints @ basis)
        self._diagonal = self._squares @ weights
        if self._factorise:
            self._cholesky = self._cholesky or Cholesky(self._sparse_part)
            self._cholesky.factorise(weights[self._short], self._diagonal)

    def solve(
        self, pull: np.ndarray, repair: np.ndarray, tolerance: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """dx and dy, aiming to meet each row of `repair` within its `tolerance`."""
        weights, cholesky = self._weights, self._cholesky
        dx, dy = weights * (pull if self._basis is None else pull @ self._basis), np.zeros(len(repair))
        residual = self._matrix @ dx - repair
        direction, previous = dy.copy(), 1.0
        for _ in range(REFINEMENT_STEPS + self._extra_steps if cholesky else UNFACTORISED_STEPS):
            guess = cholesky.solve(residual) if cholesky else residual / self._diagonal
            if not (energy := guess @ residual) > 0:
                break
            direction, previous = guess + energy / previous * direction, energy
            image = self._transposed @ direction
            move = weights * image
            length = energy / (image @ move)
            dx -= length * move
            dy += length * direction
            residual -= length * (self._matrix @ move)
            if (np.abs(residual) <= tolerance).all():
                break
        else:
            if not cholesky:
                self._factorise = True
                self.set_inverse_hessian(weights, self._basis)
                return self.solve(pull, repair, tolerance)
        return dx if self._basis is None else self._basis @ dx, dy

    def _use(self, matrix: sparse.csr_array) -> None:
        self._matrix, self._transposed, self._squares = matrix, matrix.T, matrix.power(2)
        # One long column, such as a reset to anywhere, would make the factor dense. Left out of it,
        # the column costs two more steps.
        lengths = np.bincount(matrix.indices, minlength=matrix.shape[1])
        self._short = np.flatnonzero(lengths**2 <= 10 * matrix.nnz)
        self._extra_steps = 2 * (len(lengths) - len(self._short))
        self._sparse_part = matrix[:, self._short] if self._extra_steps else matrix
        self._cholesky = None


def _fills_in(matrix: sparse.csr_array) -> bool:
    """Whether the graph lacks small separators, judged by the widest level of a breadth-first search."""
    size, lengths = matrix.shape[0], np.diff(matrix.indptr)
    if size <= SMALL:
        return matrix.nnz > 100 * size  # dense to begin with, and so costly even to assemble
    # A hub, such as a budget's row, puts everything within two steps but adds little to the factor.
    links = matrix[lengths <= 10 * lengths.mean() + np.sqrt(size)].astype(bool)
    graph = sparse.block_array([[None, links], [links.T, None]], format="csr")
    levels = csgraph.dijkstra(graph, indices=links.shape[0] // 2, unweighted=True)[: links.shape[0]]
    return np.bincount(levels[np.isfinite(levels)].astype(int)).max() > size / 8
