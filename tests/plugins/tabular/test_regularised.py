import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse, special

from dualrl_plugins import Divergence, TabularMDP, get, solve

NAMES = ["chi2", "soft_chi2", "kl", "hellinger", "js"]
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Solution may be inaccurate")


class Quartic(Divergence):
    """As a plugin would write it: f, and the root of f'(x) = y by Cardano's formula."""

    def f(self, x):
        return (x - 1) ** 4 + (x - 1) ** 2

    def ratio(self, y):
        return (1 + (2 / 3) ** 0.5 * torch.sinh(torch.asinh(0.75 * 6**0.5 * y) / 3)).clamp(min=0)


@pytest.fixture(scope="module")
def car():
    return TabularMDP.from_env(gym.make("dualrl_envs:dualrl/DiscreteMountainCar-v0", bins=20))


@pytest.mark.parametrize("name", [*NAMES, "quartic"])
@pytest.mark.parametrize(("seed", "alpha", "ending"), [(0, 0.03, 0), (1, 1.0, 0.2), (2, 20.0, 0)])
def test_primal_dual_and_cvxpy_agree(random_mdp, by_cvxpy, name, seed, alpha, ending):
    mdp, divergence = (
        random_mdp(seed, ending=ending),
        Quartic() if name == "quartic" else get("divergence", name)(),
    )
    reference = np.random.default_rng(seed).uniform(0.01, 0.1, mdp.rewards.shape)
    reference[::3, 0] = 0
    solution = solve(mdp, 0.9, divergence, alpha, reference)
    optimum, occupancy, _, _ = by_cvxpy(mdp, 0.9, name, alpha, reference)
    assert solution.objective == pytest.approx(optimum, abs=1e-7)
    assert_allclose(solution.occupancy, occupancy, atol=2e-5)
    assert_allclose(solution.occupancy, mdp.occupancy(solution.policy, 0.9), atol=1e-10)
    assert not solution.occupancy[reference == 0].any()

    advantages = (mdp.action_values(solution.values, 0.9) - solution.values[:, None])[reference > 0]
    conjugates = divergence.positive_conjugate(torch.from_numpy(advantages / alpha)).numpy()
    dual = 0.1 * mdp.initial @ solution.values + alpha * reference[reference > 0] @ conjugates
    assert dual == pytest.approx(solution.objective, abs=1e-9)
    assert 0 <= solution.gap < 1e-9


@given(
    st.integers(0, 999),
    st.sampled_from(NAMES),
    st.sampled_from([0, 0.5, 0.99, 0.9999]),
    st.integers(-7, 4),
    st.integers(-12, 12),
    st.sampled_from([0, 15]),
)
def test_the_gap_closes_at_every_scale(random_mdp, seed, name, gamma, log_alpha, log_scale, spread):
    base, scale = random_mdp(seed, n_states=30, successors=2, ending=0.1 * (seed % 2)), 10.0**log_scale
    mdp = TabularMDP(base.transitions, scale * base.rewards, np.eye(30)[0], base.terminations)
    alpha, reference = scale * 10.0**log_alpha, 10 ** np.random.default_rng(seed).uniform(-spread, 0, (30, 3))
    solution = solve(mdp, gamma, name, alpha, reference)
    assert solution.gap <= 1e-8 * max(scale, alpha, abs(solution.objective))
    assert_allclose(solution.occupancy, mdp.occupancy(solution.policy, gamma), atol=1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_a_small_alpha_is_optimal_from_every_state(car, name):
    best, solution = solve(car).values, solve(car, divergence=name, alpha=1e-7)
    assert (solution.occupancy.sum(axis=1) == 0).any()
    assert_allclose(solution.values, best, atol=1e-2)
    assert_allclose(car.evaluate(solution.policy), best, atol=1e-2)


@pytest.mark.parametrize("name", NAMES)
def test_a_large_alpha_gives_the_behaviour_policy(random_mdp, name):
    mdp = random_mdp(ending=0.2)
    behaviour = np.random.default_rng(0).dirichlet(np.ones(3), 8)
    assert_allclose(solve(mdp, 0.9, name, 1e6, mdp.occupancy(behaviour, 0.9)).policy, behaviour, atol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_states_whose_occupancy_underflows_get_bellman_backups(corridor, name):
    mdp = corridor(1500)
    solution = solve(mdp, 0.5, name, 0.1)
    assert solution.gap < 1e-9
    assert_allclose(
        solution.values[100:], mdp.action_values(solution.values, 0.5).max(axis=1)[100:], atol=1e-6
    )
    assert solution.policy[-10:, 1].all()


@pytest.mark.parametrize("alpha", [0, 1e-3])
def test_dead_ends_are_avoided_or_reported(alpha):
    mdp = TabularMDP(np.eye(3)[[[0, 1], [2, 2], [2, 2]]], [[0, 5], [5, 6], [1, 2]], [1, 0, 0])
    solution = solve(mdp, 0.5, "kl", alpha, reference=[[1, 1], [1, 0], [0, 0]])
    assert_allclose(solution.policy, [[1, 0], [1, 0], [0, 1]])
    assert_allclose(solution.values, [0, 7, 4], atol=1e-9)
    with pytest.raises(ValueError, match=r"infeasible.*start state 0.*such as 2"):
        solve(mdp, 0.5, "kl", alpha, reference=[[0, 1], [1, 0], [0, 0]])


@pytest.mark.parametrize("shape", ["random", "resets", "hub"])
def test_sparse_problems_stay_sparse(random_mdp, corridor, shape):
    size = 5000
    mdp = random_mdp(n_states=size) if shape == "random" else corridor(size)
    if shape != "random":
        transitions = sparse.lil_array(mdp.transitions)
        if shape == "resets":
            transitions[[9]] = np.full((1, size), 1 / size)
        else:
            transitions[::2] = sparse.csr_array((np.ones(size), (range(size), [0] * size)), (size, size))
        mdp = TabularMDP(transitions, mdp.rewards, mdp.initial)
    solve(corridor(50), 0.5, "kl")  # loads the libraries
    tracemalloc.start()
    solution = solve(mdp, 0.95, "kl", 0.1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * size**2 / 10
    assert solution.gap < 1e-9


@pytest.mark.parametrize("alpha", [0, 0.3])
def test_entropy_matches_cvxpy(random_mdp, by_cvxpy, alpha):
    mdp = random_mdp(ending=0.1)
    solution = solve(mdp, 0.9, "chi2", alpha, entropy=0.5)
    assert solution.objective == pytest.approx(by_cvxpy(mdp, 0.9, "chi2", alpha, entropy=0.5)[0], abs=1e-7)
    assert solution.gap < 1e-9


@pytest.mark.parametrize("entropy", [1e-3, 2])
def test_entropy_alone_gives_the_soft_bellman_equation_everywhere(car, entropy):
    solution = solve(car, 0.9, entropy=entropy)
    logits = car.action_values(solution.values, 0.9) / entropy
    assert_allclose(solution.values, entropy * special.logsumexp(logits, axis=1), atol=1e-5)
    assert_allclose(solution.policy, special.softmax(logits, axis=1), atol=1e-2)


def test_solve_works_where_gradients_are_switched_off(random_mdp):
    with torch.inference_mode():
        assert solve(random_mdp(), 0.9, Quartic(), 0.1).gap < 1e-9


def test_an_exponential_generator_does_not_overflow(car):
    class Cosh(Divergence):
        def f(self, x):
            return (x - 1).cosh() - 1

        def ratio(self, y):
            return (1 + y.asinh()).clamp(min=0)

    assert solve(car, 0.99, Cosh(), 0.01).gap < 1e-9


def test_a_ratio_that_is_not_the_generators_shows_in_the_gap(random_mdp):
    class Mistaken(Quartic):
        def ratio(self, y):
            return y.clamp(max=1).exp()

    with pytest.warns(RuntimeWarning, match="gap"):
        solve(random_mdp(), 0.9, Mistaken(), 0.1)
