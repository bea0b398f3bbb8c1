import re

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from dualrl_plugins import TabularMDP, solve

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Solution may be inaccurate")
TWO_ARMS = TabularMDP(np.ones((1, 2, 1)), [[3, 1]], [1])


@given(st.integers(0, 999), st.integers(1, 3), st.sampled_from([("chi2", 0), ("chi2", 0.1), ("kl", 0.3)]))
def test_budgets_match_cvxpy(random_mdp, by_cvxpy, seed, n_costs, regulariser):
    mdp, rng = random_mdp(seed, ending=0.1 * (seed % 2)), np.random.default_rng(seed + 1000)
    costs = rng.normal(size=(n_costs, 8, 3))
    budget = np.tensordot(costs, mdp.occupancy(rng.dirichlet(np.ones(3), 8), 0.9)) / 0.1
    solution = solve(mdp, 0.9, *regulariser, costs=costs, budget=budget)
    optimum, _, _, prices = by_cvxpy(mdp, 0.9, *regulariser, costs=costs, budget=budget)
    assert solution.objective == pytest.approx(optimum, abs=1e-7)
    assert_allclose(solution.shadow_prices, prices, atol=2e-4)
    assert_allclose(solution.costs, np.tensordot(costs, mdp.occupancy(solution.policy, 0.9)) / 0.1, atol=1e-7)
    assert (solution.costs <= budget + 1e-8).all()


def test_a_budget_mixes_the_arms_and_is_priced_in_return():
    solution = solve(TWO_ARMS, 0.9, costs=[[4, 0]], budget=10)
    assert_allclose(solution.policy, [[0.25, 0.75]])
    assert_allclose([*solution.costs, *solution.shadow_prices], [10, 0.5])


def test_a_loose_budget_is_free():
    solution = solve(TWO_ARMS, 0.9, costs=[[4, 0]], budget=1e30)
    assert_allclose([solution.objective, *solution.costs, *solution.shadow_prices], [3, 40, 0], atol=1e-9)


@pytest.mark.parametrize("divergence", [None, "chi2", "kl", "hellinger"])
def test_a_budget_of_zero_forbids_the_costly_actions(divergence):
    mdp = TabularMDP.from_env(gym.make("CliffWalking-v1"))
    costs = np.zeros(mdp.rewards.shape)
    costs[26:35] = 1  # the row beside the cliff
    solution = solve(mdp, 0.99, divergence, costs=costs, budget=0)
    assert solution.costs[0] < 1e-8
    greedy = np.eye(4)[solution.policy.argmax(axis=1)]
    assert divergence or mdp.expected_return(greedy) == pytest.approx(-(1 - 0.99**15) / 0.01)


@pytest.mark.parametrize("divergence", [None, "kl"])
def test_an_impossible_budget_gives_the_smallest_possible_one(random_mdp, divergence):
    mdp, costs = random_mdp(), np.random.default_rng(1).random((8, 3))
    with pytest.raises(ValueError, match="smallest possible") as refusal:
        solve(mdp, 0.9, divergence, costs=costs, budget=0)
    least = float(re.findall(r"\d+\.\d+", str(refusal.value))[-1])
    cheapest = solve(TabularMDP(mdp.transitions, -costs, mdp.initial), 0.9)
    assert least == pytest.approx(-mdp.initial @ cheapest.values)
    assert_allclose(solve(mdp, 0.9, divergence, costs=costs, budget=least).policy, cheapest.policy, atol=1e-5)


def test_budgets_can_be_impossible_only_together():
    costs = [[[1, 0]], [[0, 1]]]
    with pytest.raises(ValueError, match=r"together.*smallest possible ones are \[4, 6\]"):
        solve(TWO_ARMS, 0.9, costs=costs, budget=[3, 5])
    assert_allclose(solve(TWO_ARMS, 0.9, costs=costs, budget=[4, 6]).policy, [[0.4, 0.6]])
