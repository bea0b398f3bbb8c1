"""Compiled passes over the states. Given one array as `values` and `out`, a pass is Gauss-Seidel."""

import numpy as np
from scipy import sparse

from dualrl_plugins.core.compiling import compiler

Compressed = tuple[np.ndarray, np.ndarray, np.ndarray]  # a sparse matrix's indptr, indices and data
Rows = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # each row's start and end, indices and data
# Free to reorder sums, the compiler would gather entries into vectors, which is slower than reading them.
kernel = compiler("contract")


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
def challenge(
    transitions: Compressed,
    rewards: np.ndarray,
    gamma: float,
    ceilings: np.ndarray,
    rise: float,
    values: np.ndarray,
    out: np.ndarray,
    pairs: np.ndarray,
) -> None:
    """`improve`, given that `out` holds the backups of `pairs` and that none is above its ceiling + `rise`.

    A row that cannot win is not read (action elimination).
    """
    indptr, indices, data = transitions
    rivals, count, n_actions = np.empty(len(rewards) + 1, np.uint32), 0, np.uint32(len(rewards) // len(out))
    for state in range(len(out)):  # listed first and without a branch, which would be mispredicted
        bar = ceilings[pairs[state]] = out[state] - rise
        for pair in range(state * n_actions, (state + 1) * n_actions):
            rivals[np.uint64(count)] = pair
            count += ceilings[np.uint64(pair)] > bar
    for index in range(count):
        pair = rivals[index]
        state, future = pair // n_actions, 0.0
        for i in range(indptr[pair], indptr[pair + np.uint32(1)]):
            future += data[i] * values[indices[i]]
        backup = rewards[pair] + gamma * future
        pairs[state] += (backup > out[state]) * (np.int64(pair) - np.int64(pairs[state]))
        ceilings[pair], out[state] = backup - rise, max(out[state], backup)


@kernel
def spread(
    transitions: Compressed,
    rewards: np.ndarray,
    gamma: float,
    order: np.ndarray,
    floor: float,
    values: np.ndarray,
) -> None:
    """A first guess. A step to a state that is still at the `floor` counts as staying put, not as a loss."""
    indptr, indices, data = transitions
    n_actions = rewards.shape[1]
    for state in order:
        best = values[state]
        for action in range(n_actions):
            pair, future, leave = state * n_actions + action, 0.0, 1.0
            for i in range(indptr[np.uint64(pair)], indptr[np.uint64(pair + 1)]):
                if values[indices[i]] > floor:
                    future += data[i] * values[indices[i]]
                else:
                    leave -= gamma * data[i]
            best = max(best, (rewards[state, action] + gamma * future) / leave)
        values[state] = best


@kernel
def lay_out(indptr: np.ndarray, n_actions: int, order: np.ndarray, starts: np.ndarray) -> None:
    """Give each state in `order` room for the longest of its rows."""
    start = np.int64(0)
    for row in range(len(order)):
        starts[row], longest = start, 0
        for pair in range(order[row] * n_actions, (order[row] + 1) * n_actions):
            longest = max(longest, indptr[np.uint64(pair + 1)] - indptr[np.uint64(pair)])
        start += np.int64(longest)


@kernel
def select(
    transitions: Compressed,
    rewards: np.ndarray,
    gamma: float,
    order: np.ndarray,
    pairs: np.ndarray,
    fold_loops: bool,
    held: np.ndarray,
    chain: Rows,
    payoff: np.ndarray,
) -> None:
    """Copy the chosen rows of γP and r into `chain` and `payoff`, in `order`, unless they are `held` already.

    With `fold_loops`, a state's chance of staying put is solved for instead of iterated.
    """
    indptr, indices, data = transitions
    starts, ends, successors, weights = chain
    for row in range(len(order)):
        state = order[row]
        pair, end, leave = pairs[state], np.uint64(starts[row]), 1.0
        if held[row] == pair:
            continue
        for i in range(indptr[pair], indptr[pair + np.uint32(1)]):
            if fold_loops and indices[i] == state:
                leave -= gamma * data[i]
            else:
                successors[end], weights[end] = indices[i], gamma * data[i]
                end += np.uint64(1)
        held[row], ends[row], payoff[row] = pair, end, rewards[pair]
        if leave < 1:
            payoff[row] /= leave
            for i in range(starts[row], ends[row]):
                weights[i] /= leave


@kernel
def follow(
    chain: Rows, payoff: np.ndarray, order: np.ndarray, values: np.ndarray, out: np.ndarray
) -> tuple[float, float]:
    """out = payoff + chain·values, for rows packed in `order`. Returns the least and greatest change."""
    starts, ends, indices, data = chain
    low, high = np.inf, -np.inf
    for row in range(len(order)):
        backup = payoff[row]
        for i in range(starts[row], ends[row]):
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
