import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv

from dualrl_agents import ILQ, DualQ, DualV
from dualrl_plugins import Dataset

SMALL = {"policy_kwargs": {"net_arch": [8]}, "batch_size": 16, "learning_starts": 10, "seed": 0}


class Drift(gym.Env):
    """The observation and the reward are the number of steps so far."""

    observation_space, action_space = gym.spaces.Box(0, np.inf, (1,)), gym.spaces.Discrete(2)

    def __init__(self, **info):
        self.steps, self.info = 0, info

    def reset(self, *, seed=None, options=None):
        return np.float32([self.steps]), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.steps]), self.steps, False, False, self.info


def test_scales_follow_the_data_after_the_buffer_is_full():
    units = DualQ("MlpPolicy", Drift(), buffer_size=20, **SMALL).learn(100).learner.scales.units
    assert units.highest_reward >= 75


def test_online_imitation_widens_its_scaling():
    agent = ILQ("MlpPolicy", Drift(), dataset=Dataset.collect(Drift(), n_steps=5), online=True, **SMALL)
    assert float(agent.learn(100).policy.scaler(torch.tensor([[100.0]]))) < 3


def test_an_env_that_reports_no_cost_beside_one_that_does_pays_nothing():
    agent = DualQ("MlpPolicy", DummyVecEnv([lambda: Drift(cost=2.0), Drift]), **SMALL).learn(4)
    assert agent.replay.collected().costs.tolist() == [2, 0, 2, 0]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.uint64])
def test_unsigned_data_learns_as_signed_data_does(dtype, same_policy):
    def trained(dtype):
        states, actions, following = np.random.default_rng(0).integers(3, size=(3, 40)).astype(dtype)
        return DualV("MlpPolicy", dataset=Dataset(states, actions, np.ones(40), following), **SMALL).learn(3)

    assert same_policy(trained(dtype), trained(np.int64))


class Normed(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 3)
        self.layers = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Dropout())

    def forward(self, observations):
        return self.layers(observations)


def test_dropout_and_batch_statistics_act_in_updates_alone(tiny_agent):
    agent = tiny_agent(DualV, "continuous", policy_kwargs={"features_extractor_class": Normed}).learn(3)
    assert agent.policy.extractor.layers[0].num_batches_tracked > 0
    batch = agent.dataset.observations
    alone, together = (agent.predict(rows, deterministic=True)[0] for rows in (batch[0], batch))
    np.testing.assert_allclose(alone, together[0], atol=1e-6)
