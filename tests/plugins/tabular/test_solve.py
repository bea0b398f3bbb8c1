import pickle

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from dualrl_plugins import TabularMDP, solve


@given(st.integers(0, 999), st.floats(0, 0.99), st.sampled_from([0, 0.3]))
def test_the_plain_program_matches_cvxpy(random_mdp, by_cvxpy, seed, gamma, ending):
    mdp = random_mdp(seed, ending=ending)
    solution = solve(mdp, gamma)
    optimum, occupancy, values, _ = by_cvxpy(mdp, gamma)
    assert solution.objective == pytest.approx(optimum, abs=1e-8)
    assert_allclose(solution.occupancy, occupancy, atol=1e-6)
    assert_allclose(solution.values, values, atol=1e-5)
    assert 0 <= solution.gap < 1e-11


@pytest.mark.parametrize("gamma", [0, 0.9, 0.999])
@pytest.mark.parametrize("shape", ["mixing", "dense", "ending", "deterministic", "corridor", "diffusing"])
def test_large_mdps_are_solved_to_the_stated_error(random_mdp, corridor, shape, gamma):
    mdp = {
        "mixing": lambda: random_mdp(n_states=3000),
        "dense": lambda: random_mdp(n_states=1500, n_actions=8, successors=20),
        "ending": lambda: random_mdp(n_states=3000, ending=0.01),
        "deterministic": lambda: random_mdp(n_states=3000, successors=1),
        "corridor": lambda: corridor(3000),
        "diffusing": lambda: corridor(3000, slip=0.499),
    }[shape]()
    solution = solve(mdp, gamma)
    exact = mdp.evaluate(solution.policy, gamma)
    assert np.abs(exact - solution.values).max() <= min(solution.gap / (1 - gamma) + 1e-9, 1e-6)
    assert_allclose(mdp.action_values(exact, gamma).max(axis=1), exact, atol=1e-6, rtol=0)


def test_frozen_lake_has_its_known_optimum():
    assert solve(TabularMDP.from_env(gym.make("FrozenLake-v1"))).values[0] == pytest.approx(
        0.542026, abs=1e-6
    )


@pytest.mark.parametrize("n_states", [50, 2000])
@pytest.mark.parametrize("reward", [0, -3e-200, 7e100])
def test_ties_everywhere_do_not_cycle(random_mdp, n_states, reward):
    base = random_mdp(n_states=n_states, successors=1)
    mdp = TabularMDP(base.transitions, np.full(base.rewards.shape, reward), base.initial)
    assert_allclose(solve(mdp, 0.9999).values, reward * 10_000, rtol=1e-7)


def test_a_solution_survives_pickling(random_mdp):
    solution = solve(random_mdp())
    assert_allclose(pickle.loads(pickle.dumps(solution)).occupancy, solution.occupancy)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"gamma": 1}, "gamma"),
        ({"gamma": np.nan}, "gamma"),
        ({"divergence": "kl", "alpha": -1}, "alpha"),
        ({"entropy": -1}, "entropy"),
        ({"divergence": "tv"}, "Known: chi2"),
        ({"divergence": 3}, "not a Divergence"),
        ({"alpha": 1, "reference": np.ones(8)}, "reference must have shape"),
        ({"alpha": 1, "reference": -np.ones((8, 3))}, r"reference\[0, 0\] is -1"),
        ({"alpha": 1, "reference": np.zeros((8, 3))}, "infeasible.*start state 0"),
        ({"budget": 1}, "costs and budget"),
        ({"costs": np.ones((3, 8)), "budget": 1}, "costs must have shape"),
        ({"costs": np.ones((2, 8, 3)), "budget": [1, 2, 3]}, "budget must have shape"),
        ({"costs": np.ones((8, 3)), "budget": np.nan}, "budget.* is NaN"),
    ],
)
def test_bad_settings_name_their_cause(random_mdp, settings, cause):
    with pytest.raises(ValueError, match=cause):
        solve(random_mdp(), **settings)


def test_an_env_is_not_an_mdp():
    with pytest.raises(ValueError, match="from_env"):
        solve(gym.make("FrozenLake-v1"))
