"""The linear systems of a Markov chain, and the graph searches that shape them."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

KRYLOV_STEPS = 25  # per round; a chain that mixes fast needs a few rounds
ROUNDOFF = 8 * np.finfo(float).eps


def discounted_sum(chain: sparse.sparray, payoff: np.ndarray, gamma: float) -> np.ndarray:
    """The x with x = payoff + γ·chain·x, to rounding error.

    Factorising suits chains with local moves, and fills in on well-connected ones. Those mix fast,
    so a Krylov method goes first and keeps the job for as long as it converges quickly.
    """
    system = sparse.eye_array(len(payoff), format="csr") - gamma * chain
    x, residual = np.zeros(len(payoff)), payoff
    while len(payoff) > 500:
        error = np.abs(residual).max()
        if error <= ROUNDOFF * np.abs(x).max():
            return x
        with np.errstate(all="ignore"):  # a breakdown shows in the residual
            step, _ = linalg.bicgstab(system, residual / error, rtol=1e-15, maxiter=KRYLOV_STEPS)
        x = x + error * step
        residual = payoff - system @ x
        if not np.abs(residual).max() <= max(error / 10, ROUNDOFF * np.abs(x).max()):
            break
    # The system is diagonally dominant, so it needs no pivoting.
    return linalg.splu(system.tocsc(), diag_pivot_thresh=0.0).solve(payoff)


def reachable(graph: sparse.sparray, sources: np.ndarray) -> np.ndarray:
    """The mask of the nodes that a path leads to from the mask `sources`."""
    steps = csgraph.dijkstra(graph, indices=np.flatnonzero(sources), unweighted=True, min_only=True)
    return np.isfinite(steps)
