import cvxpy as cp
import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dualrl_plugins import TabularMDP, solve
from dualrl_plugins.core.checks import check_gamma

S, A = 5, 3


def ending_mdp(seed):
    rng = np.random.default_rng(seed)
    outcomes = rng.dirichlet(np.ones(S + 1), (S, A))
    return TabularMDP(outcomes[..., :S], rng.normal(size=(S, A)), np.eye(S)[0], outcomes[..., S])


def stay_or_leave(pay):
    return TabularMDP([[[1], [0]]], [[pay, 1]], [1], [[0, 1]])


def value_iteration(mdp, steps):
    values = np.zeros(mdp.n_states)
    for _ in range(steps):
        values = mdp.action_values(values, 1).max(axis=1)
    return values


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 10**6))
def test_the_plain_optimum_is_the_limit_of_value_iteration(seed):
    mdp = ending_mdp(seed)
    best = solve(mdp, gamma=1)
    np.testing.assert_allclose(best.values, value_iteration(mdp, 1500), atol=1e-6)
    np.testing.assert_allclose(mdp.evaluate(best.policy, 1), best.values, atol=1e-9)
    assert best.objective == pytest.approx(mdp.expected_return(best.policy, 1))
    assert np.vdot(best.occupancy, mdp.terminations) == pytest.approx(1)  # each episode ends once


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "FrozenLake8x8-v1", "CliffWalking-v1", "Taxi-v4"])
def test_loops_that_do_not_pay_are_left(env_id):
    mdp = TabularMDP.from_env(gym.make(env_id))
    best = solve(mdp, gamma=1)
    np.testing.assert_allclose(mdp.evaluate(best.policy, 1), value_iteration(mdp, 2000), atol=1e-6)


def test_a_loop_that_pays_or_cannot_be_left_is_refused():
    assert solve(stay_or_leave(0), gamma=1).policy.tolist() == [[0, 1]]
    assert solve(TabularMDP([[[1], [0]]], [[0, -1]], [1], [[0, 1]]), gamma=1).values == [-1]
    with pytest.raises(ValueError, match="from state 0 the best policy goes on for ever"):
        solve(stay_or_leave(0.1), gamma=1)
    with pytest.raises(ValueError, match="from state 0 every policy goes on"):
        solve(TabularMDP([[[1]]], [[0]], [1]), gamma=1)
    with pytest.raises(ValueError, match="all must end"):
        solve(stay_or_leave(0), gamma=1, alpha=1)
    with pytest.raises(ValueError, match="the policy goes on"):
        stay_or_leave(0).evaluate([[1, 0]], 1)


def test_a_return_needs_an_end_only_from_the_states_reached():
    mdp = TabularMDP([[[0, 0]], [[0, 1]]], [[3], [1]], [1, 0], [[1], [0]])
    assert mdp.expected_return(np.ones((2, 1)), 1) == 3


def test_a_regulariser_and_a_budget_match_cvxpy():
    mdp, rng = ending_mdp(0), np.random.default_rng(1)
    reference, costs = rng.uniform(0.1, 1, (2, S, A))
    budget = 0.8 * np.vdot(solve(mdp, 1, "chi2", 0.3, reference).occupancy, costs)
    visits = cp.Variable((S, A), nonneg=True)
    flow = cp.sum(visits, axis=1) == mdp.initial + mdp.transitions.T @ cp.vec(visits, order="C")
    gain = cp.sum(cp.multiply(visits, mdp.rewards) - 0.3 * cp.square(visits - reference) / reference)
    within = cp.sum(cp.multiply(visits, costs)) <= budget
    optimum = cp.Problem(cp.Maximize(gain), [flow, within]).solve()
    found = solve(mdp, 1, "chi2", 0.3, reference, costs=costs, budget=budget)
    np.testing.assert_allclose(found.occupancy, visits.value, atol=1e-4)
    assert found.objective == pytest.approx(optimum, abs=1e-5)
    assert (*found.costs, *found.shadow_prices) == pytest.approx((budget, within.dual_value), rel=1e-3)


@pytest.mark.parametrize("entropy", [0, 0.1])
def test_states_that_are_never_reached_are_filled_without_a_discount(entropy):
    mdp = TabularMDP([[[0, 0, 0]], [[1, 0, 0]], [[0, 1, 0]]], [[1], [2], [3]], [1, 0, 0], [[1], [0], [0]])
    np.testing.assert_allclose(solve(mdp, 1, alpha=1e-9, entropy=entropy).values, [1, 3, 6], atol=1e-6)


def test_only_a_caller_that_asks_for_it_gets_a_gamma_of_one():
    assert check_gamma(1, allow_one=True) == 1
    for gamma, allow_one in [(1, False), (1.01, True), (True, True), (np.nan, True)]:
        with pytest.raises(ValueError, match="gamma"):
            check_gamma(gamma, allow_one=allow_one)
