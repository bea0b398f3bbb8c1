import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dualrl_plugins.tabular.counts import Counts
from dualrl_plugins.tabular.empirical import EmpiricalModel
from dualrl_plugins.tabular.shrinkage import shrink
from dualrl_plugins.tabular.ties import EvidenceRule

S, A, GAMMA = 6, 3, 0.9
few_seeds = settings(max_examples=10, deadline=None, derandomize=True)


def random_steps(seed, rows=400):
    """The last state is a dead end, and rewards depend on where a step lands."""
    rng = np.random.default_rng(seed)
    states, actions, following = rng.integers([S - 1, A, S], size=(rows, 3)).T
    rewards = rng.normal(size=rows) + actions - following
    return (
        states,
        actions,
        rewards,
        following,
        rng.random(rows) < 0.2,
        rng.random((rows, 1)) + following[:, None],
    )


def counted(*steps):
    counts = Counts.empty(S, A, 1)
    counts.add(*steps)
    return counts


@few_seeds
@given(st.integers(0, 10**6))
def test_the_counts_give_the_mean_square_of_each_pairs_backups(seed):
    states, actions, rewards, following, ends, costs = steps = random_steps(seed)
    halves = counted(*(column[:100] for column in steps)) + counted(*(column[100:] for column in steps))
    model, values = EmpiricalModel(Counts.from_state_dict(halves.state_dict()), GAMMA), np.arange(S - 1.0)
    for signal, paid in zip(model.signals(), [rewards, costs[:, 0]], strict=True):
        backups = paid + GAMMA * ~ends * np.append(values, signal.dead_end_value)[following]
        means = [
            [np.mean(backups[(states == s) & (actions == a)] ** 2) for a in range(A)] for s in range(S - 1)
        ]
        np.testing.assert_allclose(model.mean_squares(signal, values), means)


@few_seeds
@given(st.integers(0, 10**6))
def test_tying_keeps_the_values_and_costs_of_every_policy_that_is_left(seed):
    rng, counts = np.random.default_rng(seed), counted(*random_steps(seed))
    plain, tied = EmpiricalModel(counts, GAMMA), EmpiricalModel(counts, GAMMA)
    shares = rng.random((S - 1, A)) * (rng.random((S - 1, A)) < 0.6)
    tied.tie(shares / shares.sum(axis=1, keepdims=True).clip(min=1e-300), luck=0, entropy=0)
    policy = rng.random((S - 1, A)) * tied.seen
    policy /= policy.sum(axis=1, keepdims=True)
    full = tied.untied(policy)
    np.testing.assert_allclose(tied.mdp.evaluate(policy, GAMMA), plain.mdp.evaluate(full, GAMMA))
    np.testing.assert_allclose((tied.costs * policy).sum(-1), (plain.costs * full).sum(-1))


def test_shrinkage_finds_the_posterior_of_a_normal_prior():
    rng, variances = np.random.default_rng(0), np.tile([0.5, 4.0], 5000)
    estimates = rng.normal(size=10_000) + np.sqrt(variances) * rng.normal(size=10_000)
    means, spreads, *_ = shrink(estimates, variances, np.ones(10_000))
    assert np.abs(means - estimates / (1 + variances)).mean() < 0.1
    assert spreads.mean() == pytest.approx((variances / (1 + variances)).mean(), rel=0.15)


def test_shrinkage_finds_nothing_in_noise_but_one_large_effect_among_many():
    noise, ones = np.random.default_rng(0).normal(size=5000), np.ones(5000)
    assert shrink(noise, ones, ones).log_odds < 2
    means, *_, log_odds = shrink(np.append(8, noise[1:]), ones, ones)
    assert log_odds > 10 and means[0] > 6 and np.abs(means[1:]).mean() < 0.1


def test_luck_further_on_is_no_evidence():
    """Each action leads, with no noise of its own, to a state where the pay is noise."""
    rng, width = np.random.default_rng(0), 30
    counts, arms = Counts.empty(width + 1, width), np.arange(width).repeat(500)
    counts.add(0 * arms, arms, 0.0 * arms, arms + 1, np.zeros(len(arms), bool))
    later = np.arange(width).repeat(5) + 1
    counts.add(later, 0 * later, rng.normal(size=len(later)), later, np.ones(len(later), bool))
    np.testing.assert_allclose(EvidenceRule().ties(EmpiricalModel(counts, GAMMA)).shares[0], 1 / width)
