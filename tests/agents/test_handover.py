import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3

from dualrl_agents import BC, CDPO, DualV
from dualrl_agents.handover.critics import Steps
from dualrl_plugins import Dataset

VECTOR, STEER = spaces.Box(900, 1100, (3,)), spaces.Box(np.float32([-2, 1]), np.float32([0, 4]))
PICK, IMAGE = spaces.Discrete(3), spaces.Box(0, 255, (36, 40, 3), np.uint8)


class Noise(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space, self.steps = observation_space, action_space, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), self.np_random.normal(), self.steps % 5 == 0, False, {}


class Masked(Noise):
    def action_masks(self):
        return np.arange(3) != self.steps % 3


def trained(env, data=None, **network):
    seen = env.observation_space
    policy = (
        "MultiInputPolicy" if isinstance(seen, spaces.Dict) else "CnnPolicy" if seen is IMAGE else "MlpPolicy"
    )
    settings = {"policy_kwargs": {"net_arch": [8, 8]} | network, "batch_size": 16, "learning_rate": 0.02}
    return BC(policy, dataset=data or Dataset.collect(env, n_steps=60), seed=0, **settings).learn(5)


def assert_acts_alike(model, agent):
    states = agent.dataset.observations
    np.testing.assert_allclose(
        *(each.predict(states, deterministic=True)[0] for each in (model, agent)), atol=1e-4
    )


@pytest.mark.parametrize(
    ("algorithm", "seen", "actions", "network"),
    [
        (PPO, VECTOR, STEER, {}),
        (PPO, spaces.MultiDiscrete([2, 3]), spaces.MultiDiscrete([3, 2]), {"activation_fn": torch.nn.Tanh}),
        (A2C, IMAGE, STEER, {"features_extractor_kwargs": {"features_dim": 4}}),
        (SAC, spaces.Dict([("x", VECTOR), ("gear", PICK)]), STEER, {}),
        (TD3, VECTOR, STEER, {"activation_fn": torch.nn.PReLU}),
        (DQN, VECTOR, PICK, {"activation_fn": torch.nn.PReLU}),
        (DQN, VECTOR, PICK, {"net_arch": []}),
    ],
)
def test_it_acts_as_the_agent_and_saves_and_learns(algorithm, seen, actions, network, tmp_path):
    agent, env = trained(Noise(seen, actions), **network), Noise(seen, actions)
    quick = (
        {"n_steps": 8}
        if algorithm in (PPO, A2C)
        else {"train_freq": 4, "gradient_steps": 1, "buffer_size": 99}
    )
    model = agent.to_sb3(
        algorithm, env, critic_updates=2, **quick | ({"batch_size": 8} if algorithm is PPO else {})
    )
    assert type(model) is algorithm and env.steps == 0
    assert_acts_alike(model, agent)
    model.save(tmp_path / "model")
    loaded = algorithm.load(tmp_path / "model", env)
    assert_acts_alike(loaded, agent)
    before = agent.predict(agent.dataset.observations, deterministic=True)[0]
    assert loaded.learn(8).num_timesteps == model.learn(8).num_timesteps == 8
    np.testing.assert_equal(agent.predict(agent.dataset.observations, deterministic=True)[0], before)


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_a_logs_narrow_actions_are_kept_and_the_file_needs_no_dualrl(algorithm, tmp_path):
    log = Dataset.collect("Pendulum-v1", n_steps=60)
    data = Dataset(log.observations, 1 + log.actions / 9, log.rewards, log.next_observations)
    agent = trained(gym.make("Pendulum-v1"), data)
    model = agent.to_sb3(algorithm, "Pendulum-v1", critic_updates=1)
    assert_acts_alike(model, agent)
    model.save(tmp_path / "model")
    script = f"""
import sys
sys.modules.update(dualrl_agents=None, dualrl_plugins=None)
from stable_baselines3 import {algorithm.__name__} as algorithm
print(algorithm.load(sys.argv[1]).predict([1.0, 0, 0], deterministic=True)[0][0])"""
    if algorithm is PPO:
        printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model"], text=True)
        assert float(printed) == pytest.approx(agent.predict([1.0, 0, 0], deterministic=True)[0][0], abs=1e-5)


def test_masks_need_maskable_ppo():
    maskable = pytest.importorskip("sb3_contrib").MaskablePPO
    agent = trained(Masked(VECTOR, PICK))
    with pytest.raises(ValueError, match="MaskablePPO"):
        agent.to_sb3(PPO, Masked(VECTOR, PICK))
    model = agent.to_sb3(maskable, Masked(VECTOR, PICK), critic_updates=1, n_steps=8, batch_size=8)
    asked = {"observation": agent.dataset.observations, "action_masks": agent.dataset.action_masks}
    np.testing.assert_equal(*(each.predict(**asked, deterministic=True)[0] for each in (model, agent)))


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_the_critic_has_the_policys_values_and_not_the_logs(algorithm):
    lake = gym.make("FrozenLake-v1", desc=["SFFG"], is_slippery=False)
    agent = CDPO("TabularPolicy", lake, dataset=Dataset.collect(lake, n_steps=2000), gamma=0.8, seed=0).learn(
        1
    )
    model, states = agent.to_sb3(algorithm, lake, critic_updates=500, seed=0), torch.arange(3)
    values = model.q_net(states).amax(1) if algorithm is DQN else model.policy.predict_values(states)[:, 0]
    np.testing.assert_allclose(values.detach(), [0.64, 0.8, 1], atol=0.06)
    assert model.predict(np.arange(3), deterministic=True)[0].tolist() == [2] * 3


def test_twin_critics_have_the_values_in_the_envs_units():
    states = np.random.default_rng(0).uniform(900, 1100, (300, 3)).astype(np.float32)
    actions = np.tile(np.float32([-1, 2]), (300, 1))
    data = Dataset(states, actions, states[:, 0], states, action_space=STEER)
    agent = BC("MlpPolicy", dataset=data, gamma=0.5, seed=0, policy_kwargs={"net_arch": [8]}).learn(20)
    model = agent.to_sb3(TD3, Noise(VECTOR, STEER), critic_updates=400, buffer_size=999, seed=0)
    for values in model.critic_target(torch.tensor(states), torch.tensor(model.policy.scale_action(actions))):
        np.testing.assert_allclose(values.detach()[:, 0], 2 * states[:, 0], atol=30)
    assert model.replay_buffer.size() == 300


def test_an_agent_with_no_rewards_plays_unless_told_not_to():
    env, log = Noise(VECTOR, PICK), Dataset.collect(Noise(VECTOR, PICK), n_steps=20)
    agent = trained(env, Dataset(log.observations, log.actions))
    with pytest.raises(ValueError, match="play_steps="):
        agent.to_sb3(PPO, env, play_steps=0)
    agent.to_sb3(PPO, env, play_steps=30, critic_updates=1)
    assert env.steps == 30


@given(st.integers(1, 40), st.integers(0, 99))
def test_returns_follow_their_recursion(n_rows, seed):
    rewards, discounts, values, traces, luck = torch.rand(5, n_rows, generator=torch.manual_seed(seed))
    chained = (luck < 0.9).float()
    chained[-1], expected = 0, torch.zeros(n_rows + 1)
    for row in reversed(range(n_rows)):
        share = chained[row] * traces[(row + 1) % n_rows]
        expected[row] = rewards[row] + discounts[row] * (
            (1 - share) * values[row] + share * expected[row + 1]
        )
    steps = Steps(None, None, rewards, discounts, chained, None)
    np.testing.assert_allclose(steps.returns(values, traces), expected[:-1], rtol=1e-5)


def test_what_cannot_be_handed_over_is_refused():
    pole = DualV("MlpPolicy", "CartPole-v1")
    for agent, algorithm, arguments, cause in [
        (pole, SAC, {}, "cannot take the actions"),
        (pole, "PPO", {}, "takes the class"),
        (pole, PPO, {"policy_kwargs": {"net_arch": [4]}}, "settles net_arch"),
        (DualV("MlpPolicy", "CartPole-v1", history=2), PPO, {}, "keeps no history"),
        (CDPO("MlpPolicy", "CartPole-v1", solver="mpc"), PPO, {}, "no policy to hand over"),
        (DualV("MlpPolicy", "Acrobot-v1"), PPO, {}, "observation_space"),
    ]:
        with pytest.raises(ValueError, match=cause):
            agent.to_sb3(algorithm, "CartPole-v1", **arguments)
