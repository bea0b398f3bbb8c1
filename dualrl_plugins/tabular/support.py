"""Which state-action pairs can carry occupancy."""

import numpy as np
from scipy.sparse import csgraph

from dualrl_plugins.tabular.mdp import TabularMDP


def usable_pairs(mdp: TabularMDP, allowed: np.ndarray, gamma: float) -> np.ndarray:
    """The (S, A) mask of the actions that a policy may take.

    These are the `allowed` ones that never lead to a dead end, where none is allowed. A state with no
    such action gets no occupancy. It falls back on its allowed actions, or else on all.
    """
    if allowed.all():
        return allowed
    safe, arrivals = allowed.copy(), mdp.transitions.T.tocsr()
    dead_ends = doomed = np.flatnonzero(~allowed.any(axis=1))
    while gamma > 0 and doomed.size:
        pairs = arrivals[doomed].indices
        pairs = pairs[safe.flat[pairs]]
        safe.flat[pairs] = False
        sources = np.unique(pairs // mdp.n_actions)
        doomed = sources[~safe[sources].any(axis=1)]
    if (stuck := np.flatnonzero((mdp.initial > 0) & ~safe.any(axis=1))).size:
        start = stuck[0]
        cause = f"it is 0 for every action of start state {start}"
        if start not in dead_ends:
            met = dead_ends[reachable(mdp, allowed, np.array([start]))[dead_ends]]
            cause = (
                f"no policy from start state {start} avoids the states where it is all 0, such as {met[0]}"
            )
        raise ValueError(f"reference makes the flow infeasible: {cause}. Give those states some weight.")
    fallback = allowed | ~allowed.any(axis=1, keepdims=True)
    return np.where(safe.any(axis=1, keepdims=True), safe, fallback)


def reachable(mdp: TabularMDP, pairs: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """The mask of the states that the (S, A) mask `pairs` leads to from the states `sources`."""
    graph = mdp.chain(pairs.astype(float))
    return np.isfinite(csgraph.dijkstra(graph, indices=sources, unweighted=True, min_only=True))
