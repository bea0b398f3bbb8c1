"""The normal equations M·diag(weights)·Mᵀ y = rhs, which every Newton step solves."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from dualrl_plugins.tabular.cholesky import Cholesky

UNFACTORISED_STEPS = 2000
REFINEMENT_STEPS = 3


class NormalEquations:
    """Conjugate gradients, preconditioned to suit the graph.

    With local moves a Cholesky factor is sparse, and one step is enough. On a well-connected graph the
    factor would fill in, but the diagonal does well. It gives way to the factor if it ever fails.
    """

    def __init__(self, matrix: sparse.csr_array, n_states: int) -> None:
        self.matrix, self.transposed = matrix, matrix.T
        self._squares = matrix.power(2)
        # One long column, such as a reset to anywhere, would make the factor dense. Left out of it,
        # the column costs two more steps.
        lengths = np.bincount(matrix.indices, minlength=matrix.shape[1])
        self._short = np.flatnonzero(lengths**2 <= 10 * matrix.nnz)
        self._extra_steps = 2 * (len(lengths) - len(self._short))
        self._sparse_part = matrix[:, self._short] if self._extra_steps else matrix
        self._cholesky = None if _fills_in(self._sparse_part[:n_states]) else Cholesky(self._sparse_part)

    def set_weights(self, weights: np.ndarray) -> None:
        self._weights, self._diagonal = weights, self._squares @ weights
        if self._cholesky:
            self._cholesky.factorise(weights[self._short], self._diagonal)

    def solve(self, rhs: np.ndarray, tolerance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """y and Mᵀy, aiming at a residual within each row's `tolerance`."""
        y, image, residual = np.zeros(len(rhs)), np.zeros(len(self._weights)), rhs.copy()
        direction, previous = 0.0, 1.0
        for _ in range(REFINEMENT_STEPS + self._extra_steps if self._cholesky else UNFACTORISED_STEPS):
            guess = self._cholesky.solve(residual) if self._cholesky else residual / self._diagonal
            energy = guess @ residual
            if not energy > 0:
                return y, image
            direction, previous = guess + energy / previous * direction, energy
            pulled = self.transposed @ direction
            pushed = self._weights * pulled
            length = energy / (pulled @ pushed)
            y += length * direction
            image += length * pulled
            residual -= length * (self.matrix @ pushed)
            if (np.abs(residual) <= tolerance).all():
                return y, image
        if self._cholesky:
            return y, image
        self._cholesky = Cholesky(self._sparse_part)
        self.set_weights(self._weights)
        return self.solve(rhs, tolerance)


def _fills_in(matrix: sparse.csr_array) -> bool:
    """Whether the graph lacks small separators, judged by the widest level of a breadth-first search."""
    size = matrix.shape[0]
    if size < 1000:
        return False
    graph = sparse.block_array([[None, matrix.astype(bool)], [matrix.T.astype(bool), None]], format="csr")
    levels = csgraph.dijkstra(graph, indices=size // 2, unweighted=True)[:size]
    return np.bincount(levels[np.isfinite(levels)].astype(int)).max() > size / 8
