"""Orders in which to eliminate a graph's nodes, so that its Cholesky factor stays sparse."""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

SMALLEST_DISSECTED = 1000
END_SHARE = 0.3  # of the nodes, at each end of the graph, that a separator must part


def hubs_last(pattern: sparse.csr_array, order: Callable[[sparse.csr_array], np.ndarray]) -> np.ndarray:
    """`order` for all but the hubs, which would slow its search and belong last anyway."""
    is_hub = np.diff(pattern.indptr) > 10 * np.sqrt(pattern.shape[0])
    rest = np.flatnonzero(~is_hub)
    return np.append(rest[order(pattern[rest][:, rest])], np.flatnonzero(is_hub))


def minimum_degree(graph: sparse.csr_array) -> np.ndarray:
    """SciPy offers this order only as part of a factorisation, so ask for one that drops everything."""
    rank = linalg.spilu(
        1e-9 * graph.tocsc().astype(bool) + sparse.eye_array(graph.shape[0], format="csc"),
        drop_tol=1,
        permc_spec="MMD_AT_PLUS_A",
        options={"SymmetricMode": True, "Relax": 1, "PanelSize": 1},
    ).perm_c
    return np.argsort(rank)


def nested_dissection(graph: sparse.csr_array) -> np.ndarray:
    """Two sides that share no edge, each ordered in the same way, and then the nodes between them."""
    if graph.shape[0] < SMALLEST_DISSECTED:
        return minimum_degree(graph)
    near, between, far = separate(graph, _from_end_to_end(graph))
    sides = [side[nested_dissection(graph[side][:, side])] for side in (near, far)]
    return np.concatenate([*sides, between])


def separate(graph: sparse.csr_array, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One side, the fewest nodes that part the first of `nodes` from the last, and the other side.

    That is a minimum cut, where each node in the middle is an entrance and an exit joined by a unit pipe.
    """
    count = int(END_SHARE * len(nodes))
    first, middle, last = np.split(nodes, [count, len(nodes) - count])
    size, wide = len(middle), np.int32(len(nodes))
    links = wide * graph[middle].astype(bool)
    source, sink = (wide * sparse.csr_array(links[:, end].sum(axis=1)[:, None] > 0) for end in (first, last))
    blocks = [
        [None, sparse.eye_array(size, dtype=np.int32), None],
        [links[:, middle], None, sink],
        [None, None, sparse.csr_array((1, 1), dtype=np.int32)],
        [source.T, None, None],
    ]
    network = sparse.block_array(blocks, format="csr")
    network.resize(2 * size + 2, 2 * size + 2)
    spare = network - csgraph.maximum_flow(network, 2 * size + 1, 2 * size).flow
    reached = np.isfinite(csgraph.dijkstra(spare > 0, indices=2 * size + 1, unweighted=True))
    entered, left = reached[:size], reached[size : 2 * size]
    return np.append(first, middle[left]), middle[entered & ~left], np.append(middle[~entered], last)


def _from_end_to_end(graph: sparse.csr_array) -> np.ndarray:
    """The nodes, by how much nearer they are to one of two that lie far apart than to the other."""

    def steps_from(node: np.intp) -> np.ndarray:
        steps = csgraph.dijkstra(graph, indices=node, unweighted=True)
        return np.where(np.isfinite(steps), steps, np.nan)  # other components sort last

    one = steps_from(np.nanargmax(steps_from(np.diff(graph.indptr).argmax())))
    return np.argsort(one - steps_from(np.nanargmax(one)))
