import dataclasses

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, sparse

from dualrl_plugins import Context, MDPBatch, TabularMDP, solve
from dualrl_plugins.nn.tabular_policy import TabularPolicy
from dualrl_plugins.solvers.policy_iteration import PolicyIteration, best_within_tv

seeds = st.integers(0, 10_000)
gammas = st.sampled_from([0.0, 0.9, 0.99, 0.9999])


def random_mdps(rng, count, n_states=7, n_actions=3):
    """Sparse, some with endings, and many with cycles and unreachable states."""
    shape, mdps = (n_states, n_actions), []
    for _ in range(count):
        weights = rng.random((*shape, n_states + 1)) * (rng.random((*shape, n_states + 1)) < 0.5 / n_states)
        weights += np.eye(n_states + 1)[rng.integers(n_states, size=shape)]
        weights /= weights.sum(axis=2, keepdims=True)
        mdps.append(
            TabularMDP(weights[..., :-1], rng.normal(size=shape), np.eye(n_states)[0], weights[..., -1])
        )
    return mdps


def planner_for(mdp, gamma=0.95, **settings):
    planner = PolicyIteration(**settings)
    policy = TabularPolicy(Discrete(mdp.n_states), Discrete(mdp.n_actions))
    planner.context = Context(
        policy=policy, replay=None, gamma=gamma, batch_size=1, rng=None, generator=None, online=False
    )
    planner.setup()
    return planner


@given(seeds, gammas, st.sampled_from([1, 7, 60]))
def test_values_and_visits_match_dense_solves(seed, gamma, n_states):
    rng = np.random.default_rng(seed)
    batch = MDPBatch.of(random_mdps(rng, 3, n_states))
    jumps = rng.random((n_states, 3)) * 0.1 * (seed % 2)
    batch = dataclasses.replace(
        batch,
        chances=batch.chances * (1 - jumps.take(batch.pairs)),
        jumps=jumps,
        landing=rng.dirichlet(np.ones(n_states)),
    )
    policy = rng.dirichlet(np.full(3, 0.05), n_states)
    inverses = np.linalg.inv(
        np.eye(n_states) - gamma * np.einsum("msat,sa->mst", batch.transitions(), policy)
    )
    values = np.einsum("mst,mta,ta->ms", inverses, batch.rewards, policy)
    tolerance = 1e-8 / (1 - gamma) ** 2
    np.testing.assert_allclose(batch.evaluate(policy, gamma), values, atol=tolerance)
    np.testing.assert_allclose(batch.visits(policy, gamma, batch.initial), inverses[:, 0], atol=tolerance)
    backups = batch.rewards + gamma * np.einsum("msat,mt->msa", batch.transitions(), values)
    np.testing.assert_allclose(batch.action_values(values, gamma), backups)


def test_a_long_shuffled_cycle_is_evaluated():
    rng = np.random.default_rng(0)
    order = rng.permutation(2000)
    cycle = sparse.csr_array((np.ones(2000), (order, np.roll(order, 1))))
    mdp, policy = TabularMDP(cycle, rng.normal(size=(2000, 1)), np.eye(1, 2000)[0]), np.ones((2000, 1))
    np.testing.assert_allclose(
        MDPBatch.of(mdp).evaluate(policy, 0.999)[0], mdp.evaluate(policy, 0.999), atol=1e-4
    )


@given(seeds)
def test_the_referential_update_is_optimal(seed):
    (mdp,) = random_mdps(np.random.default_rng(seed), 1, n_states=20)
    planner = planner_for(mdp)
    planner.referential_update(mdp)
    optimal = solve(mdp, gamma=0.95).values
    np.testing.assert_allclose(mdp.evaluate(planner.context.policy.table, 0.95), optimal, atol=1e-5)
    np.testing.assert_allclose(planner.values(np.arange(20)), optimal, atol=1e-5)


@given(seeds, st.floats(0, 1))
def test_the_knapsack_matches_a_linear_program(seed, eta):
    rng = np.random.default_rng(seed)
    gradient, anchor = rng.normal(size=(5, 3)), rng.dirichlet(np.ones(3), 5)
    weights = rng.dirichlet(np.ones(5)) * (rng.random(5) < 0.8)
    policy = best_within_tv(gradient, anchor, weights, eta)

    # The variables are the probabilities added and those taken away.
    row_sums, prices = np.kron(np.eye(5), np.ones(3)), weights.repeat(3) / 2
    program = optimize.linprog(
        np.r_[-gradient.ravel(), gradient.ravel()],
        A_ub=[np.r_[prices, prices]],
        b_ub=[eta],
        A_eq=np.c_[row_sums, -row_sums],
        b_eq=np.zeros(5),
        bounds=[(0, None)] * 15 + [(0, most) for most in anchor.ravel()],
    )
    assert np.vdot(gradient, policy - anchor) == pytest.approx(-program.fun, abs=1e-5)
    assert weights @ np.abs(policy - anchor).sum(axis=1) / 2 <= eta + 1e-12
    assert policy.min() >= 0
    np.testing.assert_allclose(policy.sum(axis=1), 1)


@given(seeds, st.floats(0.001, 1))
def test_the_conservative_update_keeps_the_bound_and_loses_no_value(seed, eta):
    reference, *samples = random_mdps(np.random.default_rng(seed), 5)
    planner = planner_for(reference)
    table = planner.context.policy.table
    planner.referential_update(reference)
    q = table.copy()
    planner.conservative_update(samples, reference, eta)

    visitation = reference.occupancy(q, 0.95).sum(axis=1)
    tv = visitation @ np.abs(table - q).sum(axis=1) / 2 / visitation.sum()
    gain = np.mean([mdp.expected_return(table, 0.95) - mdp.expected_return(q, 0.95) for mdp in samples])
    assert tv <= eta + 1e-7
    assert gain > 0 or tv == 0  # q may be the best for the samples too
    assert planner.metrics() == pytest.approx({"train/tv": tv, "train/predicted_improvement": gain}, abs=1e-5)


def test_the_conservative_update_spends_eta_on_the_action_best_on_average():
    def bandit(*rewards):
        return TabularMDP(np.ones((1, 3, 1)), [rewards], [1.0])

    reference = bandit(1, 0, 0)
    planner = planner_for(reference)
    planner.referential_update(reference)
    planner.conservative_update([bandit(1, 9, 3), bandit(1, -9, 3)], reference, 0.2)
    np.testing.assert_allclose(planner.context.policy.table, [[0.8, 0, 0.2]])


def test_other_dynamics_are_refused():
    with pytest.raises(ValueError, match="must return a TabularMDP"):
        MDPBatch.of(np.zeros((2, 2, 2)))
