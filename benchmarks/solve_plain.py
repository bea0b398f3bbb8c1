"""The plain `solve` beside QuantEcon and mdpsolver, and the MDPs that both solve benchmarks use.

Usage: pip install quantecon mdpsolver; python benchmarks/solve_plain.py [--states 10000 100000] [--million]
Each solver is asked for values within 1e-6, and timed without building its model. Errors are measured
against the exact values of our policy, after checking that no action improves on them.
"""

import argparse
import math
import resource
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import gymnasium
import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

from dualrl_plugins import TabularMDP, solve

T = TypeVar("T")
ERROR = 1e-6


def from_id(env_id: str, **settings: object) -> TabularMDP:
    return TabularMDP.from_env(gymnasium.make(env_id, **settings))


def mountain_car(n_states: int) -> TabularMDP:
    return from_id("dualrl_envs:dualrl/DiscreteMountainCar-v0", bins=math.isqrt(n_states))


def chain(n_states: int) -> TabularMDP:
    return from_id("dualrl_envs:dualrl/NChain-v0", n=n_states)


def random_sparse(n_states: int, n_actions: int = 4, successors: int = 5) -> TabularMDP:
    rng, n_pairs = np.random.default_rng(0), n_states * n_actions
    chances = rng.dirichlet(np.ones(successors), n_pairs).ravel()
    places = np.repeat(np.arange(n_pairs), successors), rng.integers(n_states, size=len(chances))
    transitions = sparse.csr_array((chances, places), shape=(n_pairs, n_states))
    return TabularMDP(transitions, rng.random((n_states, n_actions)), np.full(n_states, 1 / n_states))


def slippery_grid(n_states: int) -> TabularMDP:
    """Cross a square at -1 a step. One move in five slips sideways."""
    side = math.isqrt(n_states)
    x, y = np.divmod(np.arange(side**2), side)
    moves = [(0, 1), (1, 0), (0, -1), (-1, 0)]
    ends = np.stack([(x + i).clip(0, side - 1) * side + (y + j).clip(0, side - 1) for i, j in moves], axis=1)
    successors = ends[:-1, np.add.outer(range(4), [0, 1, 3]) % 4].ravel()  # the last state is the goal
    chances, pairs = np.resize([0.8, 0.1, 0.1], len(successors)), np.arange(len(successors)) // 3
    transitions = sparse.csr_array((chances, (pairs, successors)), shape=(4 * side**2, side**2))
    terminations = np.outer(x + y == 2 * side - 2, np.ones(4))
    return TabularMDP(transitions, -np.ones((side**2, 4)), x + y == 0, terminations)


SHAPES = {"Mountain car": mountain_car, "Chain": chain, "Random": random_sparse, "Grid": slippery_grid}


def shuffled_grid(n_states: int) -> TabularMDP:
    """The states' numbers say nothing about where they lie."""
    mdp = slippery_grid(n_states)
    order = np.random.default_rng(0).permutation(mdp.n_states)
    transitions = mdp.transitions[np.add.outer(4 * order, range(4)).ravel()][:, order]
    return TabularMDP(transitions, mdp.rewards[order], mdp.initial[order], mdp.terminations[order])


CASES = [(name, build, 0.99) for name, build in SHAPES.items()] + [
    ("Random, 2 successors", partial(random_sparse, successors=2), 0.99),
    ("Random, 50 successors", partial(random_sparse, successors=50), 0.99),
    ("Random, 10 actions, 20 successors", partial(random_sparse, n_actions=10, successors=20), 0.99),
    ("Random", random_sparse, 0.999),
    ("Grid", slippery_grid, 0.999),
    ("Grid, shuffled", shuffled_grid, 0.999),
]


def timed[T](function: Callable[[], T]) -> tuple[float, T]:
    """The least CPU time of up to five calls within about a second, and the result."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 1:
        start = time.process_time()
        result = function()
        times.append(time.process_time() - start)
    return min(times), result


def with_end_state(mdp: TabularMDP) -> tuple[sparse.csr_array, np.ndarray]:
    """The peers know no terminations, so an absorbing state stands in for them."""
    if not mdp.terminations.any():
        return mdp.transitions, mdp.rewards
    stay = np.ones((mdp.n_actions, 1))
    transitions = sparse.block_array([[mdp.transitions, mdp.terminations.reshape(-1, 1)], [None, stay]])
    return transitions.tocsr(), np.vstack([mdp.rewards, 0 * stay.T])


def by_quantecon(mdp: TabularMDP, gamma: float) -> tuple[float, np.ndarray]:
    from quantecon.markov import DiscreteDP

    transitions, rewards = with_end_state(mdp)
    pairs = np.divmod(np.arange(rewards.size), mdp.n_actions)
    problem = DiscreteDP(rewards.ravel(), sparse.csr_matrix(transitions), gamma, *pairs)
    return timed(lambda: problem.solve("modified_policy_iteration", epsilon=2 * ERROR, max_iter=10**6).v)


def by_mdpsolver(mdp: TabularMDP, gamma: float) -> tuple[float, np.ndarray]:
    import mdpsolver

    transitions, rewards = with_end_state(mdp)
    rows, model = transitions.tolil(), mdpsolver.model()
    chances, columns = (part.reshape(rewards.shape).tolist() for part in (rows.data, rows.rows))
    model.mdp(discount=gamma, rewards=rewards.tolist(), tranMatProbs=chances, tranMatColumns=columns)
    start = time.process_time()  # once only: a second call would start from the answer
    model.solve(algorithm="mpi", tolerance=ERROR, parallel=False)
    return time.process_time() - start, np.array(model.getValueVector())


def compare(name: str, mdp: TabularMDP, gamma: float) -> None:
    ours, solution = timed(lambda: solve(mdp, gamma))
    exact = mdp.evaluate(solution.policy, gamma)
    np.testing.assert_allclose(
        mdp.action_values(exact, gamma).max(axis=1), exact, rtol=0, atol=ERROR * (1 - gamma)
    )
    runs = [(ours, solution.values), by_quantecon(mdp, gamma), by_mdpsolver(mdp, gamma)]
    cells = [f"{1e3 * took:.1f} ({np.abs(values[: len(exact)] - exact).max():.0e})" for took, values in runs]
    lead = min(runs[1][0], runs[2][0]) / ours
    print(f"| {name} | {gamma} | {mdp.n_states:,} | {' | '.join(cells)} | {lead:.1f}x |", flush=True)


def time_a_million(gamma: float) -> None:
    print("\n| MDP of 1,000,000 states | solve (s) | Its occupancy (s) | Gap | Peak memory so far (GiB) |")
    print("|---|---|---|---|---|")
    for name, build in SHAPES.items():
        mdp = build(10**6)
        took, solution = timed(lambda: solve(mdp, gamma))  # noqa: B023
        extra, _ = timed(lambda: mdp.occupancy(solution.policy, gamma))  # noqa: B023
        print(f"| {name} | {took:.2f} | {extra:.2f} | {solution.gap:.0e} | {peak_gib():.2f} |")


def peak_gib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts KiB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", type=int, nargs="+", default=[10_000, 40_000])
    parser.add_argument("--gamma", type=float, help="in place of each case's own")
    parser.add_argument("--million", action="store_true", help="time ours alone on a million states instead")
    arguments = parser.parse_args()
    for warm_up in [solve] if arguments.million else [solve, by_quantecon]:  # both compile on first use
        for build in (mountain_car, random_sparse):
            warm_up(build(2500), 0.99)
    if arguments.million:
        return time_a_million(arguments.gamma or 0.99)
    print("| MDP | γ | States | Ours, ms (error) | QuantEcon | mdpsolver | Faster peer / ours |")
    print("|---|---|---|---|---|---|---|")
    for n_states in arguments.states:
        for name, build, gamma in CASES:
            compare(name, build(n_states), arguments.gamma or gamma)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
