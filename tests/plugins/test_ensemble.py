import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from dualrl_agents import CDPO
from dualrl_plugins import Dataset, Ensemble
from dualrl_plugins.data.replay import Replay, Transitions
from dualrl_plugins.models.columns import Columns
from dualrl_plugins.models.members import layers_of, make_members, run_members

NOISE = 0.02


def truth(states, actions):
    """A column of order 1, a small one on a large offset, a constant one, and huge rewards."""
    changes = np.column_stack([0.2 * actions[:, 0], 1e-3 * states[:, 0], np.zeros(len(states))])
    return states + changes, 1e4 * (states[:, 0] - actions[:, 0] ** 2)


def draw(count, rng):
    states = rng.uniform(-1, 1, (count, 3)) * [1, 1e-2, 0] + [0, 1e6, 7]
    return states, rng.uniform(-1, 1, (count, 1)).astype(np.float32)


def fit(count=1500, spoil=None, **arguments):
    rng = np.random.default_rng(0)
    states, actions = draw(count, rng)
    following, rewards = truth(states, actions)
    following[:, 0] += NOISE * rng.standard_normal(count)
    data = Dataset(
        observations=states,
        actions=actions,
        rewards=rewards,
        next_observations=following,
        terminations=states[:, 0] > 0.5,
        observation_space=spaces.Box(-np.inf, np.inf, (3,), np.float64),
        action_space=spaces.Box(-1, 1, (1,)),
    )
    model = Ensemble(
        **{"n_members": 3, "hidden": [32, 32], "updates_per_step": 0.3, "pessimism": 0.0} | arguments
    )
    agent = CDPO("MlpPolicy", dataset=data, model=model, seed=0)
    if spoil is not None:
        agent.model._tally()  # first, so that the units stay the same
        agent.replay.data.rewards[agent.model.held_out()[spoil]] = 0
    agent.context.period = 1
    agent.model.fit()
    return agent.model


@pytest.fixture(scope="module")
def model():
    return fit()


@pytest.fixture
def inputs():
    return tuple(map(torch.tensor, draw(600, np.random.default_rng(1))))


@given(st.integers(0, 999), st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_running_statistics_match_numpy(seed, lengths):
    rng, columns = np.random.default_rng(seed), Columns(2)
    batches = [np.column_stack([1e6 + rng.standard_normal(n), np.full(n, 0.1)]) for n in lengths]
    for batch in batches:
        columns.add(batch)
    rows = np.concatenate(batches)
    np.testing.assert_allclose(columns.mean, rows.mean(0))
    np.testing.assert_allclose(columns.spread(50), [rows[:, 0].std(), 0], rtol=1e-6)


@given(st.integers(1, 6), st.integers(1, 20))
def test_ages_count_back_through_a_wrapped_replay_and_its_dataset(capacity, count):
    def rows(start, stop):
        numbers = np.arange(start, stop, dtype=np.float32)
        return Transitions(
            numbers[:, None], numbers[:, None], numbers, numbers[:, None], numbers < -9, numbers < -9
        )

    replay = Replay(Dataset(**rows(-3, 0)._asdict()), capacity, torch.device("cpu"))
    for number in range(count):
        replay.add(rows(number, number + 1))
    rewards = replay.take(replay.slots_by_age(torch.arange(len(replay)))).rewards
    assert rewards.tolist() == [*range(count)[::-1][:capacity], -1, -2, -3]


def test_stacked_networks_match_separate_ones():
    layers, x = layers_of(make_members(3, [4, 8, 2])), torch.linspace(-1, 1, 60).view(3, 5, 4)
    for member, outputs in enumerate(run_members(layers, x)):
        first, first_bias, last, last_bias = (layer[member].float() for layer in layers)
        expected = torch.nn.functional.silu(x[member] @ first + first_bias) @ last + last_bias
        torch.testing.assert_close(outputs, expected, atol=0.03, rtol=0.02)


def test_the_reference_fits_targets_of_every_scale(model, inputs):
    step = model.reference(optimistic=False).step(*inputs, None)
    following, rewards = truth(*(part.numpy() for part in inputs))
    errors = np.abs(step.next_observations.numpy() - following).mean(0)
    assert errors[0] < NOISE / 3 and errors[1] < 3e-5 and errors[2] == 0
    assert np.abs(step.rewards.numpy() - rewards).mean() < 0.05 * rewards.std()
    assert ((step.terminations > 0.5) == (inputs[0][:, 0] > 0.5)).float().mean() > 0.97


def test_noise_is_calibrated(model, inputs):
    for dynamics in (model.reference(optimistic=False), model.sample(None, np.random.default_rng(0))):
        drawn, expected = (dynamics.step(*inputs, g)[0] for g in (torch.Generator().manual_seed(0), None))
        assert float((drawn - expected)[:, 0].std()) == pytest.approx(NOISE, rel=0.25)


def test_the_reference_is_the_mean_of_the_members(model, inputs):
    members = model.sample(None, np.random.default_rng(0))
    each = members.step(*(part.repeat(3, 1) for part in inputs), None).next_observations.view(3, -1, 3)
    step = model.reference(optimistic=False).step(*inputs, None)
    torch.testing.assert_close(step.next_observations, each.mean(0), atol=1e-4, rtol=0)
    torch.testing.assert_close(step.uncertainty.double(), each.std(0), atol=1e-4, rtol=0)
    assert {int(model.sample(1, np.random.default_rng(seed)).chosen) for seed in range(20)} == {0, 1, 2}


def test_optimism_pays_only_away_from_the_data(model, inputs):
    def bonus(states):
        hopeful, plain = (
            model.reference(flag).step(states, inputs[1], None).rewards for flag in (True, False)
        )
        return (hopeful - plain) / model.units.reward_scale

    near, far = bonus(inputs[0]), bonus(inputs[0] + torch.tensor([0, 0.1, 0]))
    assert near.min() >= 0 and near.mean() < 0.2 * model.optimism and far.mean() > model.optimism


def test_a_member_never_trains_on_its_held_out_rows():
    clean, spoilt = (fit(200, spoil, hidden=[8]).network.layers[0] for spoil in (None, 1))
    assert [torch.equal(*pair) for pair in zip(clean, spoilt, strict=True)] == [False, True, False]


def test_known_functions_replace_the_learned_ones(inputs):
    model = fit(50, hidden=[4], reward=lambda s, a, t: t[:, 0] + a[:, 0], termination=lambda s, a, t: a < 0)
    step = model.sample(None, np.random.default_rng(0)).step(*inputs, None)
    torch.testing.assert_close(step.rewards, (step.next_observations[:, 0] + inputs[1][:, 0]).float())
    assert torch.equal(step.terminations.bool(), inputs[1][:, 0] < 0)
    model.reward = lambda s, a, t: s
    with pytest.raises(ValueError, match="reward function must return one value for each of 600 rows"):
        model.reference(optimistic=False).step(*inputs, None)


@pytest.mark.parametrize(
    "bad", [{"n_members": 1}, {"hidden": [0]}, {"updates_per_step": 0}, {"optimism": -1}, {"reward": 3}]
)
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Ensemble(**bad)


def test_a_known_function_without_a_gradient_borrows_the_learned_one(model, inputs, monkeypatch):
    monkeypatch.setattr(model, "reward", lambda s, a, t: np.zeros(len(a)))
    actions = inputs[1].requires_grad_()
    rewards = model.reference(optimistic=False).step(inputs[0], actions, None).rewards
    assert not rewards.any()
    (slopes,) = torch.autograd.grad(rewards.sum(), actions)
    assert (slopes + 2e4 * actions).abs().mean() < 0.25 * 1e4


@pytest.mark.parametrize("slope", [0, 1])
def test_optimism_is_strong_until_the_state_matters_to_the_reward(slope):
    states, actions = np.random.default_rng(0).uniform(-1, 1, (2, 300, 1)).astype(np.float32)
    rewards = (slope * states - actions**2)[:, 0]
    data = Dataset(observations=states, actions=actions, rewards=rewards, next_observations=states + actions)
    model = CDPO("MlpPolicy", dataset=data, model=Ensemble(2, [16], 1), seed=0).learn(1).model
    hopeful, plain = (
        model.reference(flag).step(torch.tensor(states), torch.tensor(actions), None).rewards
        for flag in (True, False)
    )
    assert ((hopeful - plain).mean() > rewards.std()) == (slope == 0)


def test_optimism_falls_with_unrest(model, inputs, monkeypatch):
    def bonus():
        hopeful, plain = (
            model.reference(flag).step(3 * inputs[0], inputs[1], None) for flag in (True, False)
        )
        return float((hopeful.rewards - plain.rewards).mean().detach())

    restless = bonus()
    monkeypatch.setattr(model.context, "unrest", 0.25)
    assert 0 < bonus() == pytest.approx(restless / 4, rel=1e-3)


def test_there_is_no_bonus_where_only_staying_alive_pays():
    states, actions = np.random.default_rng(0).uniform(-1, 1, (2, 300, 1)).astype(np.float32)
    data = Dataset(states, actions, np.ones(300), states + actions, terminations=states[:, 0] > 0.8)
    model = CDPO("MlpPolicy", dataset=data, model=Ensemble(2, [16], 1), seed=0).learn(1).model
    step = model.reference(True).step(torch.tensor(9 * states), torch.tensor(actions), None)
    np.testing.assert_allclose(step.rewards.detach(), 1)
