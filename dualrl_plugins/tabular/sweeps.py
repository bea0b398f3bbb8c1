"""Compiled passes over the states. Given one array as `values` and `out`, a pass is Gauss-Seidel."""

import numpy as np
from numba import njit
from scipy import sparse

Compressed = tuple[np.ndarray, np.ndarray, np.ndarray]  # a sparse matrix's indptr, indices and data
kernel = njit(cache=True, fastmath={"contract", "reassoc"}, error_model="numpy")


def compressed(matrix: sparse.sparray) -> Compressed:
    """Unsigned indices spare compiled code its check for negative ones."""
    indptr, indices = (part.astype(np.int32, copy=False) for part in (matrix.indptr, matrix.indices))
    return indptr.view(np.uint32), indices.view(np.uint32), matrix.data


@kernel
def improve(
    transitions: Compressed,
    rewards: np.ndarray,
    gamma: float,
    order: np.ndarray,
    fold_loops: bool,
    values: np.ndarray,
    out: np.ndarray,
    pairs: np.ndarray,
) -> tuple[float, float]:
    """out = max_a r + γ P values, with each best row in `pairs`. Returns the least and greatest change."""
    indptr, indices, data = transitions
    low, high, n_actions = np.inf, -np.inf, rewards.shape[1]
    for state in order:
        best, best_pair = -np.inf, 0
        for action in range(n_actions):
            pair, future = state * n_actions + action, 0.0
            for i in range(indptr[np.uint64(pair)], indptr[np.uint64(pair + 1)]):
                future += data[i] * values[indices[i]]
            backup = rewards[state, action] + gamma * future
            if backup > best:
                best, best_pair = backup, pair
        if fold_loops:
            future, leave = 0.0, 1.0
            for i in range(indptr[np.uint64(best_pair)], indptr[np.uint64(best_pair + 1)]):
                if indices[i] == state:
                    leave -= gamma * data[i]
                else:
                    future += data[i] * values[indices[i]]
            if leave < 1:
                best = (rewards[state, best_pair - state * n_actions] + gamma * future) / leave
        change = best - values[state]
        low, high = min(low, change), max(high, change)
        out[state], pairs[state] = best, best_pair
    return low, high


@kernel
def select(
    transitions: Compressed,
    rewards: np.ndarray,
    gamma: float,
    order: np.ndarray,
    pairs: np.ndarray,
    fold_loops: bool,
    chain: Compressed,
    payoff: np.ndarray,
) -> None:
    """Pack the chosen rows of γP and r into `chain` and `payoff`, in `order`.

    With `fold_loops`, a state's chance of staying put is solved for instead of iterated.
    """
    indptr, indices, data = transitions
    end = np.uint64(0)
    for row in range(len(order)):
        state, start, leave = order[row], end, 1.0
        for i in range(indptr[pairs[state]], indptr[pairs[state] + np.uint32(1)]):
            if fold_loops and indices[i] == state:
                leave -= gamma * data[i]
            else:
                chain[1][end], chain[2][end] = indices[i], gamma * data[i]
                end += np.uint64(1)
        chain[0][row + 1], payoff[row] = end, rewards[pairs[state]]
        if leave < 1:
            payoff[row] /= leave
            for i in range(start, end):
                chain[2][i] /= leave


@kernel
def follow(
    chain: Compressed, payoff: np.ndarray, order: np.ndarray, values: np.ndarray, out: np.ndarray
) -> tuple[float, float]:
    """out = payoff + chain·values, for rows packed in `order`. Returns the least and greatest change."""
    indptr, indices, data = chain
    low, high = np.inf, -np.inf
    for row in range(len(order)):
        backup = payoff[row]
        for i in range(indptr[row], indptr[row + 1]):
            backup += data[i] * values[indices[i]]
        change = backup - values[order[row]]
        low, high = min(low, change), max(high, change)
        out[order[row]] = backup
    return low, high


@kernel
def successors_first(chain: Compressed) -> np.ndarray:
    """The states in depth-first postorder. Where the chain has no cycle, one pass in it is exact."""
    indptr, indices, _ = chain
    size = len(indptr) - 1
    order, path, cursor = np.empty(size, np.uint32), np.empty(size, np.uint32), np.empty(size, np.uint32)
    seen = np.zeros(size, np.bool_)
    done = 0
    for root in range(size):
        if seen[root]:
            continue
        depth, seen[root], path[0], cursor[0] = 0, True, root, indptr[root]
        while depth >= 0:
            for i in range(cursor[depth], indptr[path[depth] + 1]):
                state = indices[i]
                if not seen[state]:
                    cursor[depth], seen[state] = i + 1, True
                    depth += 1
                    path[depth], cursor[depth] = state, indptr[state]
                    break
            else:
                order[done] = path[depth]
                done, depth = done + 1, depth - 1
    return order
