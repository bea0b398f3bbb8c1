"""Compiled loops behind `MDPBatch`, which solves thousands of small sparse systems a second.

The loops are spelt out because Numba compiles them several times faster than array expressions.
Unsigned indices spare them a check for negative ones.
"""

import numpy as np

from dualrl_plugins.core.compiling import compiler

TOLERANCE = 1e-9  # of a residual, relative to the solution's typical entry
KRYLOV_STEPS = 100  # between restarts

compiled = compiler("contract", "reassoc")


@compiled
def add_expected(
    pairs: np.ndarray, successors: np.ndarray, chances: np.ndarray, values: np.ndarray, out: np.ndarray
) -> None:
    """out[m, pair] += Σ chance · values[m, successor], over the pair's entries."""
    for model in range(len(out)):
        for entry in range(len(pairs)):
            ahead = values[model, np.uint64(successors[model, entry])]
            out[model, np.uint64(pairs[entry])] += chances[model, entry] * ahead


@compiled
def discounted_sums(
    rows: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    payoffs: np.ndarray,
    guesses: np.ndarray,
) -> None:
    """Turn each row x of `guesses` into the solution of x = payoff + (W + left·rightᵀ) x.

    Row m of `rows`, `columns` and `weights` lists the entries of that system's sparse W.
    """
    size, n_entries = len(left), weights.shape[1]
    last, before = np.empty(size, np.int64), np.empty(n_entries, np.int64)
    bounds, targets = np.zeros(size + 1, np.uint32), np.empty(n_entries, np.uint32)
    kept, gains, work = np.empty(n_entries), np.empty(size), np.empty((6, size))
    for model in range(len(guesses)):
        for row in range(size):
            last[row] = -1
        for entry in range(n_entries):  # a linked list of each row's entries
            before[entry], last[rows[model, entry]] = last[rows[model, entry]], entry
        count = 0
        for row in range(size):
            entry, staying = last[row], 0.0
            while entry >= 0:
                if columns[model, entry] == row:
                    staying += weights[model, entry]
                elif weights[model, entry] > 1e-16:
                    targets[count], kept[count] = columns[model, entry], weights[model, entry]
                    count += 1
                entry = before[entry]
            bounds[row + 1], gains[row] = count, 1 / (1 - staying)
        system = bounds[:-1], bounds[1:], targets, kept, gains, left, right
        _solve(system, payoffs[model], guesses[model], work)


@compiled
def _dot(first: np.ndarray, second: np.ndarray) -> float:
    total = 0.0
    for index in range(len(first)):
        total += first[index] * second[index]
    return total


@compiled
def _residual(system: tuple, payoff: np.ndarray, share: float, x: np.ndarray, out: np.ndarray) -> None:
    """out = how far a Gauss-Seidel sweep up and one down move x, with `share` times the payoff."""
    starts, ends, targets, weights, gains, left, right = system
    size, mixed = len(x), _dot(right, x)
    for row in range(size):
        out[row] = x[row]
    for turn in range(2 * size):
        row = np.uint32(turn if turn < size else 2 * size - 1 - turn)  # type: ignore[assignment]
        total = share * payoff[row] + left[row] * mixed
        for entry in range(starts[row], ends[row]):
            total += weights[entry] * out[targets[entry]]
        out[row] = total * gains[row]
    for row in range(size):
        out[row] -= x[row]


@compiled
def _solve(system: tuple, payoff: np.ndarray, x: np.ndarray, work: np.ndarray) -> None:
    """BiCGSTAB on the sweeps' fixed point. Where it gains nothing, plain sweeps do: they contract."""
    size, best = len(x), np.inf
    residual, shadow, direction, image, bent, safe = work[0], work[1], work[2], work[3], work[4], work[5]
    while True:
        _residual(system, payoff, 1.0, x, residual)
        error = _dot(residual, residual)
        if not error < best / 2:
            for row in range(size):
                x[row] = safe[row] if best < np.inf else x[row]
            for _ in range(10 * KRYLOV_STEPS):
                _residual(system, payoff, 1.0, x, residual)
                for row in range(size):
                    x[row] += residual[row]
            error = _dot(residual, residual)
        if not error > TOLERANCE**2 * _dot(x, x) / size:
            return
        best = error
        for row in range(size):
            safe[row], direction[row] = x[row], residual[row]
            shadow[row] = 0.5 + (row * 0.6180339887) % 1  # irregular, so that no residual is orthogonal to it
        rho = _dot(shadow, residual)
        for _ in range(KRYLOV_STEPS):
            _residual(system, payoff, 0.0, direction, image)
            alpha = -rho / _dot(shadow, image)
            for row in range(size):
                x[row] += alpha * direction[row]
                residual[row] += alpha * image[row]
            if not _dot(residual, residual) > TOLERANCE**2 * _dot(x, x) / (4 * size):
                break
            _residual(system, payoff, 0.0, residual, bent)
            omega = -_dot(bent, residual) / _dot(bent, bent)
            for row in range(size):
                x[row] += omega * residual[row]
                residual[row] += omega * bent[row]
            previous, rho = rho, _dot(shadow, residual)
            if not _dot(residual, residual) > TOLERANCE**2 * _dot(x, x) / (4 * size):
                break
            beta = rho / previous * alpha / omega
            for row in range(size):
                direction[row] = residual[row] + beta * (direction[row] + omega * image[row])
