import numpy as np
import pytest
from gymnasium.spaces import Discrete
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dualrl_plugins import Context
from dualrl_plugins.data.replay import Transitions
from dualrl_plugins.models.dirichlet import Dirichlet
from dualrl_plugins.nn.tabular_policy import TabularPolicy

S, A = 5, 2


def random_rows(seed, count=40, scale=1.0):
    """The last state never occurs, and the one before it is never left."""
    rng = np.random.default_rng(seed)
    states, actions, following = (rng.integers(n, size=count) for n in (S - 2, A, S - 1))
    rewards, ends = scale * rng.normal(-2, 1, count), rng.random(count) < 0.2
    return Transitions(states, actions, rewards, following, ends, np.zeros(count, bool))


def fitted(*batches, online=True, n_states=S, **settings):
    model, policy = Dirichlet(**settings), TabularPolicy(Discrete(n_states), Discrete(A))
    model.context = Context(
        policy=policy, replay=None, gamma=0.9, batch_size=1, rng=None, generator=None, online=online
    )
    model.setup()
    for rows in batches:
        model.observe(rows)
        model.fit()
    return model


def dirichlet_parameters(model, rows):
    parameters = model.prior.concentrations.reshape(S, A, 1) * model.prior.base
    outcomes = np.where(rows.terminations, S, rows.next_observations)
    np.add.at(parameters, (rows.observations, rows.actions, outcomes), 1)
    return parameters


@given(st.integers(0, 1000))
def test_the_reference_has_the_posterior_mean_outcomes(seed):
    rows = random_rows(seed)
    model = fitted(rows.rows(slice(15)), rows.rows(slice(15, None)))
    parameters = dirichlet_parameters(model, rows)
    expected = parameters / parameters.sum(axis=2, keepdims=True)
    np.testing.assert_allclose(model.reference(optimistic=False).transitions()[0], expected[..., :S])


def test_sampled_outcomes_have_the_dirichlets_means_and_covariances():
    rows = random_rows(0, count=20)
    model = fitted(rows)
    parameters = dirichlet_parameters(model, rows)
    draws = model.sample(40_000, np.random.default_rng(0)).transitions()
    draws = np.concatenate([draws, 1 - draws.sum(axis=3, keepdims=True)], axis=3)
    for state, action in np.ndindex(S, A):
        exact = stats.dirichlet(parameters[state, action] + 1e-12)
        np.testing.assert_allclose(draws[:, state, action].mean(axis=0), exact.mean(), atol=0.01)
        np.testing.assert_allclose(np.cov(draws[:, state, action].T), exact.cov(), atol=0.004)


def test_mean_rewards_follow_bayes_rule_on_a_grid():
    rows = random_rows(1)
    model = fitted(rows.rows(slice(15)), rows.rows(slice(15, None)), luck=0)
    prior, seen = model.prior, rows.rewards[(rows.observations == 1) & (rows.actions == 0)]
    means, precisions = np.linspace(-12, 8, 1501)[:, None], np.linspace(1e-3, 6, 600)
    density = stats.gamma.pdf(precisions, prior.shape, scale=1 / prior.rate)
    density = density * stats.norm.pdf(means, prior.mean, (prior.weight * precisions) ** -0.5)
    for reward in seen:
        density *= stats.norm.pdf(reward, means, precisions**-0.5)
    chances, means = density.sum(axis=1) / density.sum(), means[:, 0]
    mean = chances @ means
    std = np.sqrt(chances @ (means - mean) ** 2)

    assert model.reference(optimistic=False).rewards[0, 1, 0] == pytest.approx(mean, rel=1e-3)
    assert model.reference(optimistic=True).rewards[0, 1, 0] == pytest.approx(mean + std / 4, rel=1e-3)
    draws = model.sample(5000, np.random.default_rng(0)).rewards[:, 1, 0]
    cdf = np.cumsum(chances) - chances / 2
    assert stats.kstest(draws, lambda x: np.interp(x, means, cdf)).pvalue > 0.01


@given(st.integers(0, 1000), st.sampled_from([0.01, 100.0]))
def test_the_posterior_scales_with_the_rewards(seed, scale):
    plain, scaled = (
        fitted(random_rows(seed, scale=factor)).sample(3, np.random.default_rng(0)) for factor in (1, scale)
    )
    np.testing.assert_allclose(scaled.rewards, scale * plain.rewards)
    np.testing.assert_allclose(scaled.transitions(), plain.transitions())


@pytest.mark.parametrize("reward", [0.0, -1.0, 1.0])
def test_equal_rewards_leave_a_reason_to_try_the_untried(reward):
    model = fitted(random_rows(0)._replace(rewards=np.full(40, reward)))
    hoped = model.reference(optimistic=True).rewards[0]
    assert hoped[S - 2 :].min() > hoped[: S - 2].max() > reward


def test_offline_an_untried_action_stays_put_at_the_lowest_reward():
    rows = random_rows(0)
    model = fitted(rows, online=False)
    for batch in model.reference(optimistic=False), model.sample(2, np.random.default_rng(0)):
        assert (batch.rewards[:, S - 2] == rows.rewards.min()).all()
        assert (batch.transitions()[:, S - 2, :, S - 2] == 1).all()


def test_it_asks_for_replanning_once_a_pairs_data_has_doubled():
    one = random_rows(0, count=1)
    model, asked = fitted(one, one, one), []
    for _ in range(3):
        model.observe(one)
        asked.append(model.stale)
    assert asked == [False, False, True]


def test_samples_of_a_large_problem_stay_sparse():
    batch = fitted(random_rows(0), n_states=100_000).sample(None, np.random.default_rng(0))
    assert batch.chances.shape[1] <= 2 * 100_000 * A + 40


@pytest.mark.parametrize("setting", [{"optimism": -1}, {"novelty": 0.5}, {"doubt": 0}])
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        Dirichlet(**setting)


@pytest.mark.parametrize(
    "setting", [{"normal_gamma": (1, 2, 9)}, {"new_state_weight": 1}, {"new_state_patience": 1}]
)
def test_each_setting_of_the_prior_changes_the_reference_and_is_checked(setting):
    batches = random_rows(0), random_rows(1)
    usual, changed = (fitted(*batches, **one).reference(optimistic=True) for one in ({}, setting))
    assert not np.allclose(usual.rewards, changed.rewards) or not np.allclose(usual.landing, changed.landing)
    with pytest.raises(ValueError, match=next(iter(setting))):
        Dirichlet(**dict.fromkeys(setting, 0))
