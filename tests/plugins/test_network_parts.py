import cvxpy
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, MultiDiscrete
from hypothesis import given, settings
from hypothesis import strategies as st

from dualrl_agents import DualV
from dualrl_plugins import Dataset, get
from dualrl_plugins.core.strays import reward_range, usual_range
from dualrl_plugins.losses import Weighting, policy_ratios
from dualrl_plugins.nn.policies import MlpPolicy
from dualrl_plugins.objectives.evidence import Evidence
from dualrl_plugins.solvers.episodes import UNIFORM_SHARE, tilt


@settings(max_examples=8)
@given(st.integers(0, 999), st.sampled_from(["chi2", "kl"]), st.sampled_from([0.3, 3, 30]))
def test_policy_ratios_solve_the_regularised_choice(seed, name, size):
    rng = np.random.default_rng(seed)
    y, behaviour = size * rng.normal(size=5), rng.dirichlet(np.full(5, 2))
    ratios = cvxpy.Variable(5, nonneg=True)
    penalty = (ratios - 1) ** 2 if name == "chi2" else -cvxpy.entr(ratios)
    cvxpy.Problem(
        cvxpy.Maximize(behaviour @ (cvxpy.multiply(ratios, y) - penalty)), [behaviour @ ratios == 1]
    ).solve()
    found, _ = policy_ratios(
        torch.tensor(y), torch.tensor(behaviour), Weighting(get("divergence", name)(), 1e4)
    )
    np.testing.assert_allclose(behaviour * found.numpy(), behaviour * ratios.value, atol=0.01)


@pytest.mark.parametrize(("true_share", "expected"), [(0.0, 0.0), (0.5, 0.5), (3.0, 1.0)])
def test_reliability_is_the_share_of_a_held_out_claim_that_comes_true(true_share, expected):
    generator, evidence = torch.Generator().manual_seed(0), Evidence(4, 100)
    for _ in range(100):
        claims, noise = torch.randn(2, 1, 256, generator=generator)
        held_out, outcomes = evidence.held_out(torch.arange(256)[None]), true_share * claims + noise
        memorised = claims.where(held_out > 0, outcomes)  # which must count for nothing
        evidence.record(evidence.measure(memorised, memorised - outcomes, outcomes, held_out))
    assert evidence.reliability(torch.full((1, 1), 1e6), 256, 3).item() == pytest.approx(expected, abs=0.05)
    assert evidence.reliability(torch.full((1, 1), 4.0), 256, 3).item() == 0
    unexplained = 1 + (1 - true_share) ** 2
    assert evidence.noise_share.item() == pytest.approx(unexplained / (1 + unexplained), abs=0.02)


@given(st.integers(0, 999), st.floats(0.2, 0.9))
def test_better_episodes_weigh_more_and_the_asked_share_stays_effective(seed, share):
    rng = np.random.default_rng(seed)
    returns, lengths = rng.normal(size=50), rng.integers(5, 20, 50)
    weights = tilt(returns, lengths, share)
    tilted = ((weights - UNIFORM_SHARE) / (1 - UNIFORM_SHARE)).repeat(lengths)
    assert tilted.mean() == pytest.approx(1) and 1 / (tilted**2).mean() == pytest.approx(share)
    assert (np.diff(weights[returns.argsort()]) >= 0).all()


def test_a_row_of_several_steps_stops_at_the_end_of_its_episode():
    steps = np.arange(6.0)[:, None]
    ended, cut = np.arange(6) == 3, np.arange(6) == 5
    log = Dataset(steps, steps / 9, 2 ** steps[:, 0], steps + 1, ended, cut)
    agent = DualV("MlpPolicy", dataset=log, gamma=0.5, n_steps=3, seed=0).learn(1)
    batch, units = agent.learner.batches.get(0), agent.learner.scales.units
    rewards = batch.rewards * units.unit + (1 - batch.discounts) * units.zero
    found = set(zip(np.round(rewards[0].tolist(), 2), batch.discounts[0].tolist(), strict=True))
    assert found == {(3, 0.125), (6, 0), (8, 0), (32, 0.25), (32, 0.5)}


def test_strays_are_far_and_few_and_a_recurring_penalty_is_real():
    readings = np.random.default_rng(0).uniform(size=1000)
    rare_events = 1.0 * (np.arange(1000) < 3)
    low, high = usual_range(np.column_stack([np.append(readings[1:], -9999), rare_events]))
    assert low.tolist() == [readings[1:].min(), 0] and high[1] == 1
    for value, count, kept in [(-5000, 1, False), (-5000, 5, True), (-9999, 5, False)]:
        assert (reward_range(np.append(readings, [value] * count))[0] == value) == kept


def test_each_part_of_a_multi_discrete_action_keeps_to_its_mask_and_its_space():
    space = MultiDiscrete([[2, 3], [2, 2]], start=[[5, -1], [0, 0]], dtype=np.int32)
    policy, states = MlpPolicy(Box(-1, 1, (1,)), space), np.zeros((200, 1), np.float32)
    masks = np.tile([False, True, True, False, True, True, True, True, False], (200, 1))
    drawn = policy.act(states, np.random.default_rng(0), masks)
    assert all(map(space.contains, drawn))
    assert [set(part) for part in drawn.reshape(200, -1).T] == [{6}, {-1, 1}, {0, 1}, {0}]
    assert policy.probabilities(states, masks).sum(1) == pytest.approx(4)
