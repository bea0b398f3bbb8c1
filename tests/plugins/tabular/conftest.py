import math

import cvxpy as cp
import numpy as np
import pytest
from scipy import sparse

from dualrl_plugins import TabularMDP


def make_random_mdp(seed=0, n_states=8, n_actions=3, successors=3, ending=0.0):
    rng = np.random.default_rng(seed)
    n_pairs = n_states * n_actions
    terminations = ending * rng.random((n_states, n_actions))
    chances = rng.dirichlet(np.full(successors, 2.0), n_pairs) * (1 - terminations.reshape(-1, 1))
    places = np.repeat(np.arange(n_pairs), successors), rng.integers(n_states, size=chances.size)
    transitions = sparse.csr_array((chances.ravel(), places), shape=(n_pairs, n_states))
    rewards, initial = rng.normal(size=(n_states, n_actions)), rng.dirichlet(np.full(n_states, 5.0))
    return TabularMDP(transitions, rewards, initial, terminations)


def make_corridor(n_states, slip=0.2):
    """Start at the left. Action 1 mostly goes right, action 0 mostly left, and the right end pays."""
    states = np.arange(n_states)
    left, right = (
        sparse.csr_array(
            (np.ones(n_states), (states, (states + move).clip(0, n_states - 1))), (n_states,) * 2
        )
        for move in (-1, 1)
    )
    by_action = sparse.vstack([(1 - slip) * left + slip * right, slip * left + (1 - slip) * right]).tocsr()
    rewards = np.outer(states == n_states - 1, [1.0, 1.0])
    return TabularMDP(by_action[np.add.outer(states, [0, n_states]).ravel()], rewards, states == 0)


def soft_chi2(w):
    below = cp.Variable(w.shape)  # f is KL up to `below` = min(w, 1), and quadratic for the rest
    return cp.kl_div(below, 1) + cp.square(cp.pos(w - below)) / 2, [below <= 1, below <= w]


def hellinger(w):
    return w - 2 * cp.sqrt(w) + 1, []


GENERATORS = {
    "chi2": lambda w: (cp.square(w - 1), []),
    "kl": lambda w: (cp.kl_div(w, 1), []),
    "soft_chi2": soft_chi2,
    "hellinger": hellinger,
    "js": lambda w: (cp.rel_entr(w, w + 1) - cp.log(w + 1) + (w + 1) * math.log(2), []),
    "quartic": lambda w: (cp.power(w - 1, 4) + cp.square(w - 1), []),
}


def solve_by_cvxpy(
    mdp, gamma, divergence="chi2", alpha=0.0, reference=None, entropy=0.0, costs=(), budget=()
):
    """The optimum, the occupancy, and the multipliers of the flow and of each budget."""
    size = mdp.rewards.size
    reference = np.full(size, 1 / size) if reference is None else reference.ravel()
    support = np.flatnonzero(reference)
    w = cp.Variable(len(support), nonneg=True)
    d = (np.eye(size) * reference)[:, support] @ w
    leaving = np.repeat(np.eye(mdp.n_states), mdp.n_actions, axis=1)
    flow = (leaving - gamma * mdp.transitions.toarray().T) @ d == (1 - gamma) * mdp.initial
    budgets = [cost.ravel() @ d <= (1 - gamma) * limit for cost, limit in zip(costs, budget, strict=True)]
    terms, needs = GENERATORS[divergence](w)
    objective = mdp.rewards.ravel() @ d - alpha * reference[support] @ terms
    if entropy:
        objective -= entropy * cp.sum(cp.rel_entr(d, leaving.T @ leaving @ d))
    problem = cp.Problem(cp.Maximize(objective), [flow, *budgets, *needs])
    problem.solve("CLARABEL", tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)
    prices = [limit.dual_value for limit in budgets]
    return problem.value, d.value.reshape(mdp.rewards.shape), flow.dual_value, prices


@pytest.fixture(scope="session")
def random_mdp():
    return make_random_mdp


@pytest.fixture(scope="session")
def corridor():
    return make_corridor


@pytest.fixture(scope="session")
def by_cvxpy():
    return solve_by_cvxpy
