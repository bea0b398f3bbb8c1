"""Without a discount, values are finite only where episodes end."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from dualrl_plugins.tabular.linalg.linear import policy_chain

NEARLY_ONE = 1 - 1e-6  # a discount whose best policies are those of no discount, or close to them


def steps_to(chain: sparse.sparray, goals: np.ndarray) -> np.ndarray:
    """The fewest steps from each state to one of the mask `goals`, or infinity."""
    if not goals.any():
        return np.full(len(goals), np.inf)
    return csgraph.dijkstra(chain.T > 0, indices=np.flatnonzero(goals), unweighted=True, min_only=True)


def check_ending(
    chain: sparse.csr_array, ends: np.ndarray, whose: str, names: np.ndarray | None = None
) -> None:
    """`names` are the states' numbers in the message."""
    if (endless := np.flatnonzero(np.isinf(steps_to(chain, ends)))).size:
        state = endless[0] if names is None else names[endless[0]]
        raise ValueError(
            f"gamma=1 needs episodes that end, but from state {state} {whose} goes on for ever. "
            "Use a gamma below 1."
        )


def made_to_end(
    transitions: sparse.csr_array, allowed: np.ndarray, ends: np.ndarray, actions: np.ndarray
) -> np.ndarray:
    """`actions`, but from where they never end, the `allowed` ones likeliest to come a step nearer to it."""
    states, n_actions = np.arange(len(actions)), allowed.shape[1]
    fine = np.isfinite(steps_to(transitions[states * n_actions + actions], ends[states, actions]))
    graph, exits = policy_chain(transitions, 1.0 * allowed), fine | (ends & allowed).any(axis=1)
    steps, moves = steps_to(graph, exits), transitions.tocoo()
    nearer = moves.data * (steps[moves.col] < steps[moves.row // n_actions])
    progress = np.bincount(moves.row, nearer, allowed.size).reshape(allowed.shape) + ends
    return np.where(fine | np.isinf(steps), actions, (progress * allowed).argmax(axis=1))
