import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

from dualrl_plugins import TabularMDP

GOOD = {
    "transitions": [[[1, 0], [0, 1]], [[0.5, 0.5], [0, 1]]],
    "rewards": [[1, 0], [0, 2]],
    "initial": [1, 0],
}


def random_policy(mdp, seed=0):
    return np.random.default_rng(seed).dirichlet(np.ones(mdp.n_actions), mdp.n_states)


def test_evaluation_matches_the_closed_form():
    mdp, policy = TabularMDP(**GOOD), [[0, 1], [0, 1]]
    assert_allclose(mdp.evaluate(policy, 0.5), [2, 4])
    assert_allclose(mdp.occupancy(policy, 0.5), [[0, 0.5], [0, 0.5]])
    assert mdp.expected_return(policy, 0.5) == pytest.approx(2)


@given(st.integers(0, 999), st.floats(0, 0.999), st.sampled_from([0, 0.3]))
def test_the_start_term_telescopes_under_any_occupancy(random_mdp, seed, gamma, ending):
    mdp = random_mdp(seed, ending=ending)
    occupancy = mdp.occupancy(random_policy(mdp, seed), gamma)
    values = np.random.default_rng(seed).normal(size=mdp.n_states)
    drops = values[:, None] - (mdp.action_values(values, gamma) - mdp.rewards)
    assert (occupancy * drops).sum() == pytest.approx((1 - gamma) * mdp.initial @ values, abs=1e-12)


@pytest.mark.parametrize("gamma", [0, 0.9, 0.9999])
@pytest.mark.parametrize("shape", ["random", "corridor"])
def test_large_chains_are_evaluated_to_rounding_error(random_mdp, corridor, shape, gamma):
    mdp = random_mdp(n_states=20_000) if shape == "random" else corridor(20_000)
    policy = random_policy(mdp)
    values, occupancy = mdp.evaluate(policy, gamma), mdp.occupancy(policy, gamma)
    assert_allclose((policy * mdp.action_values(values, gamma)).sum(axis=1), values, atol=1e-10)
    inflow = (1 - gamma) * mdp.initial + gamma * occupancy.ravel() @ mdp.transitions
    assert_allclose(occupancy.sum(axis=1), inflow, atol=1e-13)


def test_reward_rate_depends_on_the_start_and_ignores_what_is_paid_once():
    transitions = np.eye(4)[[[1, 2], [1, 1], [2, 2], [3, 3]]]
    rewards = [[100, 0], [1, 0], [2, 0], [9, 9]]
    assert TabularMDP(transitions, rewards, [1, 0, 0, 0]).optimal_reward_rate() == pytest.approx(2)
    assert TabularMDP(transitions, rewards, [0, 0.5, 0, 0.5]).optimal_reward_rate() == pytest.approx(5)


def test_reward_rate_is_the_stationary_reward(corridor):
    stationary = 4.0 ** np.arange(30)
    assert corridor(30).optimal_reward_rate() == pytest.approx(stationary[-1] / stationary.sum())


def test_toy_text_outcomes_accumulate_and_honour_their_flag():
    lake = TabularMDP.from_env(gym.make("FrozenLake-v1"))
    assert_allclose(lake.transitions[[0]].toarray()[0, [0, 4]], [2 / 3, 1 / 3])
    assert_allclose([lake.rewards[14, 2], lake.terminations[14, 2]], 1 / 3)
    assert TabularMDP.from_env(gym.make("Taxi-v4")).terminations.sum() == 4


@pytest.mark.parametrize(
    ("env_id", "settings", "cause"),
    [("CartPole-v1", {}, "no tabular model"), ("Taxi-v4", {"fickle_passenger": True}, "fickle")],
)
def test_envs_without_a_true_model_are_refused(env_id, settings, cause):
    with pytest.raises(ValueError, match=cause):
        TabularMDP.from_env(gym.make(env_id, **settings))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"transitions": [[[1, 0], [0, 1]], [[0.5, 0.4], [0, 1]]]}, "sum to 1.*0.9.*state 1, action 0"),
        ({"transitions": [[[2, -1], [0, 1]], [[1, 0], [0, 1]]]}, r"transitions\[0, 0, 1\] is -1"),
        ({"transitions": sparse.csr_array([[1, 0], [0, 1], [0, np.nan], [0, 1]])}, r"\[1, 0, 1\] is NaN"),
        ({"transitions": sparse.eye_array(2)}, r"shape \(S\*A, S\)"),
        ({"rewards": [[1, np.nan], [0, 2]]}, r"rewards\[0, 1\] is NaN"),
        ({"rewards": [1, 2]}, r"rewards must have shape \(S, A\)"),
        ({"rewards": [["a", 1], [1, 1]]}, "rewards must be an array of numbers"),
        ({"initial": [1, 1]}, "initial must sum to 1"),
        ({"terminations": [[0, 0.5], [0, 0]]}, "plus terminations must sum to 1"),
    ],
)
def test_bad_tables_name_their_cause(change, cause):
    with pytest.raises(ValueError, match=cause):
        TabularMDP(**GOOD | change)


@pytest.mark.parametrize(
    ("policy", "gamma", "cause"),
    [([[1, 1], [0, 1]], 0.9, "policy must sum to 1"), ([0, 1], 0.9, "shape"), (np.eye(2), 1, "gamma")],
)
def test_bad_evaluations_name_their_cause(policy, gamma, cause):
    with pytest.raises(ValueError, match=cause):
        TabularMDP(**GOOD).evaluate(policy, gamma)


def test_float32_rounding_does_not_leak_mass():
    mdp = TabularMDP(np.full((3, 1, 3), 1 / 3, dtype=np.float32), np.ones((3, 1)), [1, 0, 0])
    assert_allclose(mdp.evaluate(np.ones((3, 1)), 0.9999), 10_000, rtol=1e-10)


def test_building_an_mdp_loads_neither_torch_nor_numba():
    code = "import sys; from dualrl_plugins import TabularMDP; print({'torch', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
