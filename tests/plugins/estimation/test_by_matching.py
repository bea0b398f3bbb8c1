from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, SAC

from dualrl_agents import DualV
from dualrl_plugins import Dataset, estimate_return
from dualrl_plugins.evaluation.features import Regression
from dualrl_plugins.evaluation.matching import Spheres, Walls

GAMMA = 0.9


def acting(rule):
    return SimpleNamespace(predict=lambda observations, deterministic: (rule(observations), None))


def regulator_log(size, seed=0, noise=0.1, widest_action=1.5):
    """s' = s + a + noise, at a cost of s² + a², from s = 1."""
    rng = np.random.default_rng(seed)
    states, actions = rng.uniform(-1.5, 1.5, (size, 1)), rng.uniform(-widest_action, widest_action, (size, 1))
    following = states + actions + noise * rng.standard_normal((size, 1))
    return Dataset(
        states,
        actions,
        -(states**2 + actions**2),
        following,
        initial_observations=np.ones((1000, 1)),
        action_space=spaces.Box(-1.5, 1.5),
    )


def regulator_return(gain, noise=0.1):
    """The closed form for a = -gain·s."""
    cost = (1 + gain**2) / (1 - GAMMA * (1 - gain) ** 2)
    return -cost * (1 + GAMMA * noise**2 / (1 - GAMMA))


@pytest.mark.parametrize(("gain", "noise"), [(0.2, 0.0), (0.2, 0.1), (0.6, 0.1), (1.0, 0.3)])
def test_a_noisy_regulator_matches_its_closed_form(gain, noise):
    estimate = estimate_return(acting(lambda s: -gain * s), regulator_log(10_000, noise=noise), GAMMA)
    truth = regulator_return(gain, noise)
    assert estimate.value == pytest.approx(truth, rel=0.15 if noise else 0.01)
    assert estimate.low < truth < estimate.high and estimate.coverage > 0.98


def test_more_data_narrows_the_interval():
    few, many = (estimate_return(acting(lambda s: -s / 2), regulator_log(n), GAMMA) for n in (300, 10_000))
    assert many.high - many.low < (few.high - few.low) / 2


def test_actions_that_the_log_never_took_are_not_vouched_for():
    data = regulator_log(3000, widest_action=0.2)
    estimate = estimate_return(acting(lambda s: -s), data, GAMMA)
    assert estimate.coverage == 0
    assert (estimate.low, estimate.high) == pytest.approx((data.rewards.min() / (1 - GAMMA), 0))


def test_ends_and_their_rewards():
    """A walk that pays 10 on passing 1, and ends there."""
    rng = np.random.default_rng(0)
    states, actions = rng.uniform(0, 1, (4000, 1)), rng.integers(2, size=4000)
    following = states + np.where(actions, 0.15, -0.15)[:, None]
    ended = following[:, 0] > 1
    data = Dataset(
        states, actions, 10.0 * ended, following, ended, initial_observations=np.full((500, 1), 0.3)
    )
    estimate = estimate_return(acting(lambda s: np.ones(len(s), int)), data, GAMMA)
    assert estimate.value == pytest.approx(10 * GAMMA**4, rel=0.02)


def test_walls_explain_ends_with_the_fewest_coordinates():
    arrivals = np.array([[0, 0], [1, 1], [2, 5], [2, 5], [2, 5], [2, 0]], float)
    walls = Walls(arrivals, arrivals[:, 0] > 1)
    assert walls.crossed(np.array([[1.5, 0], [0, 9], [-9, 0]])).tolist() == [True, False, False]


def test_angles_return_to_their_circles():
    first, second, speed = np.random.default_rng(0).uniform(-1, 1, (3, 100))
    points = np.column_stack([np.cos(first), np.cos(second), np.sin(first), speed, np.sin(second), -speed])
    drifted = Spheres(points.astype(np.float32)).nearest(points * [1.2, 0.7, 1.2, 3, 0.7, 1])
    assert drifted == pytest.approx(points * [1, 1, 1, 3, 1, 1])


def test_regression_interpolates_clean_columns_and_smooths_noisy_ones():
    rng = np.random.default_rng(0)
    inputs, probes = rng.uniform(-1, 1, (1000, 2)), rng.uniform(-0.9, 0.9, (100, 2))
    fit = Regression(inputs, np.column_stack([np.sin(3 * inputs[:, 0]), rng.standard_normal(1000)]), rng)
    assert fit(probes)[:, 0] == pytest.approx(np.sin(3 * probes[:, 0]), abs=2e-3)
    assert np.abs(fit(probes)[:, 1]).mean() < 0.15


@pytest.mark.parametrize(
    ("algorithm", "name", "options"),
    [
        (PPO, "CartPole-v1", {}),
        (DQN, "CartPole-v1", {"buffer_size": 1}),
        (SAC, "Pendulum-v1", {"buffer_size": 1, "policy_kwargs": {"net_arch": [16]}}),
        (DualV, "Pendulum-v1", {"policy_kwargs": {"net_arch": [16]}}),
    ],
)
def test_a_model_is_valued_as_its_own_episodes_show(algorithm, name, options):
    model = algorithm("MlpPolicy", name, seed=0, **options)
    data = Dataset.collect(gym.make(name, max_episode_steps=60), model, 1800)
    episodes = np.split(data.rewards, data.episode_ends[:-1] + 1)
    measured = np.mean([rewards @ GAMMA ** np.arange(len(rewards)) for rewards in episodes])
    global_states = torch.get_rng_state(), np.random.get_state()[2]  # noqa: NPY002
    estimate = estimate_return(model, data, GAMMA, deterministic=False)
    assert estimate.value == pytest.approx(measured, rel=0.07)
    assert estimate == estimate_return(model, data, GAMMA, deterministic=False)
    assert torch.equal(global_states[0], torch.get_rng_state())
    assert global_states[1] == np.random.get_state()[2]  # noqa: NPY002


def test_images_and_categories_in_a_dict():
    """A lamp pays 1 while lit, and the action sets it. Only the image shows it."""
    lit, actions = np.random.default_rng(0).integers(2, size=(2, 400))

    def seen(lamps):
        images = np.broadcast_to(255 * lamps[:, None, None, None], (len(lamps), 12, 12, 1)).astype(np.uint8)
        return {"image": images, "room": np.zeros(len(lamps), int), "heat": np.ones((len(lamps), 2))}

    data = Dataset(seen(lit), actions, lit, seen(actions), initial_observations=seen(np.ones(50, int)))
    estimate = estimate_return(acting(lambda s: (s["image"][:, 0, 0, 0] == 0).astype(int)), data, GAMMA)
    assert estimate.value == pytest.approx(1 / (1 - GAMMA**2), rel=0.01) and estimate.coverage > 0.95


@pytest.mark.parametrize("size", [1, 2, 9])
def test_a_few_rows_give_a_wide_interval(size):
    data = regulator_log(size)
    estimate = estimate_return(acting(lambda s: -s), data, GAMMA)
    assert estimate.high - estimate.low > 0.9 * -data.rewards.min() / (1 - GAMMA)


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        (np.ones((3, 1)), "A table cannot"),
        (acting(lambda s: s * np.nan), "NaN"),
        (SimpleNamespace(predict=lambda s, deterministic: (s, s)), "recurrent"),
    ],
)
def test_unusable_policies_are_named(policy, cause):
    with pytest.raises(ValueError, match=cause):
        estimate_return(policy, regulator_log(50), GAMMA)
