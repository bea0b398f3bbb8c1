"""The linear system of a Markov chain."""

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

SMALL = 1000  # states up to which factorising is cheap whatever the graph
KRYLOV_STEPS = 50  # in each round
ROUNDOFF = 8 * float(np.finfo(float).eps)


def discounted_sum(chain: sparse.sparray, payoff: np.ndarray, gamma: float) -> np.ndarray:
    """The x with x = payoff + γ·chain·x, to rounding error.

    Factorising suits chains that drift slowly, and fills in on well-connected ones. Those mix fast,
    so a Krylov method goes first and keeps the job for as long as it makes headway.
    """
    system = sparse.eye_array(len(payoff), format="csr") - gamma * chain
    x = _iterate(system, payoff) if len(payoff) > SMALL else None
    return _factorise(system.tocsc()).solve(payoff) if x is None else x


def _factorise(system: sparse.csc_array) -> linalg.SuperLU:
    """A chain's system needs no pivoting, which allows an order with less fill. A hub slows its search."""
    most_links = np.append(np.diff(system.indptr), np.bincount(system.indices)).max(initial=0)
    if most_links > 10 * np.sqrt(system.shape[0]):
        return linalg.splu(system, relax=1, panel_size=4)
    return linalg.splu(system, "MMD_AT_PLUS_A", 0.0, relax=1, panel_size=8, options={"SymmetricMode": True})


def policy_chain(transitions: sparse.csr_array, policy: np.ndarray) -> sparse.csr_array:
    """The (S, S) transition matrix under an (S, A) policy."""
    pairs, (n_states, n_actions) = np.flatnonzero(policy), policy.shape
    entries = policy.ravel()[pairs], (pairs // n_actions, pairs)
    return sparse.csr_array(entries, shape=(n_states, policy.size)) @ transitions


def _iterate(system: sparse.csr_array, rhs: np.ndarray) -> np.ndarray | None:
    """BiCGSTAB on the fixed point of a Gauss-Seidel pass, or None if it stalls."""
    from dualrl_plugins.tabular.linalg import passes  # loads Numba, which small chains can do without

    size, diagonal = len(rhs), system.diagonal()
    order = passes.successors_first(passes.compressed(system))
    links = sparse.diags_array(1 / diagonal) @ (sparse.diags_array(diagonal) - system)
    indptr, indices, data = passes.compressed(links.tocsr()[order])
    rows, zeros = (indptr[:-1], indptr[1:], indices, data), np.zeros(size)

    def sweep(x: np.ndarray, payoff: np.ndarray) -> np.ndarray:
        x = x.copy()
        passes.follow(rows, payoff, order, x, x)
        return x

    operator = linalg.LinearOperator((size, size), lambda x: x - sweep(x, zeros), dtype=float)
    x, residual, previous = zeros, rhs, np.inf
    while (error := np.abs(residual).max()) > (floor := ROUNDOFF * np.abs(x).max()):
        if error > previous / 4:
            return x if error <= 100 * floor else None
        target = sweep(zeros, (residual / error / diagonal)[order])
        with np.errstate(all="ignore"):
            step, _ = linalg.bicgstab(operator, target, rtol=1e-8, maxiter=KRYLOV_STEPS)
        if not np.isfinite(step).all():
            return None
        x, previous = x + error * step, error
        residual = rhs - system @ x
    return x
