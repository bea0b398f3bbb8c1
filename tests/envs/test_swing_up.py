import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.env_checker import check_env as check_env_for_sb3

ID = "dualrl_envs:dualrl/InvertedPendulumSwingUp-v0"


def pump_then_balance(observation):
    position, cosine, sine, speed, spin = observation
    if cosine > 0.85:
        return np.clip([3.5 * np.arctan2(sine, cosine) + 0.8 * spin + 0.2 * position + 0.4 * speed], -1, 1)
    energy = spin**2 / 36 + cosine - 1
    return np.clip([energy * np.sign(spin * cosine) - 0.25 * position - 0.2 * speed], -1, 1)


def rewards_of(policy, **arguments):
    env = gym.make(ID, **arguments)
    observation, rewards, truncated = env.reset(seed=0)[0], [], False
    while not truncated:
        observation, reward, _, truncated, _ = env.step(policy(observation))
        rewards.append(reward)
    return np.array(rewards)


@pytest.mark.filterwarnings("ignore:.*infinity")
def test_passes_both_checkers():
    env = gym.make(ID, render_mode="rgb_array").unwrapped
    check_env(env)
    check_env_for_sb3(env, skip_render_check=False)
    assert env.reset(seed=0)[0][1] < -0.99


def test_the_pole_can_be_swung_up_and_held():
    dense, sparse = rewards_of(pump_then_balance), rewards_of(pump_then_balance, sparse=True)
    assert len(dense) == 200
    assert 0 <= dense.min() < dense.max() <= 1
    assert dense.sum() > 160
    assert not sparse[:10].any()
    assert (sparse[60:] == 1).all()


def test_action_cost_is_quadratic():
    rewards = rewards_of(lambda _: np.array([0.1]), sparse=True, action_cost=2.0)
    np.testing.assert_allclose(rewards, -0.02)


def test_missing_mujoco_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install .*\[mujoco\]"):
        gym.make(ID)
