import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from dualrl_plugins import Dataset


class Noise(gym.Env):
    """Random observations and rewards in any spaces, in episodes of five steps."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        if not self.action_space.contains(action):
            raise ValueError(f"{action!r} is not in {self.action_space}.")
        self.steps += 1
        return self.observation_space.sample(), self.np_random.normal(), self.steps == 5, False, {}


@pytest.fixture
def noise_env():
    """Builds a `Noise` env of the named kind, and gives the policy that reads it."""

    def make(kind):
        vector, steer = spaces.Box(-5, 9, (3,)), spaces.Box(np.float32([-2, 1]), np.float32([0, 4]))
        image, pick = spaces.Box(0, 255, (36, 36, 1), np.uint8), spaces.Discrete(3, start=-1)
        pair = spaces.Tuple([spaces.Discrete(2, start=4), spaces.Discrete(3)])
        policy, observations, actions = {
            "table": ("TabularPolicy", spaces.Discrete(5, start=10), pick),
            "tuple table": ("TabularPolicy", pair, pick),
            "tuple": ("MlpPolicy", pair, pick),
            "discrete": ("MlpPolicy", vector, pick),
            "continuous": ("MlpPolicy", vector, steer),
            "image": ("CnnPolicy", image, pick),
            "dict": ("MultiInputPolicy", spaces.Dict(x=vector, gear=spaces.Discrete(3, start=1)), steer),
        }[kind]
        return policy, Noise(observations, actions)

    return make


@pytest.fixture
def tiny_agent(noise_env):
    """Builds an agent with tiny networks on a `Noise` env, with 100 steps of data unless told otherwise."""

    def make(cls, kind, **settings):
        policy, env = noise_env(kind)
        network = {"net_arch": [8]}
        if kind == "image":
            network["features_extractor_kwargs"] = {"features_dim": 8}
        defaults = {"env": env, "seed": 0, "batch_size": 16, "learning_starts": 10, "policy_kwargs": network}
        if policy == "TabularPolicy":
            defaults = {"env": env, "seed": 0}
        return cls(policy, **defaults | {"dataset": Dataset.collect(env, n_steps=100)} | settings)

    return make


@pytest.fixture
def same_policy():
    """Whether two agents' policies agree bit for bit."""

    def same(one, other):
        pairs = zip(one.policy.state_dict().values(), other.policy.state_dict().values(), strict=True)
        return all(torch.equal(*pair) for pair in pairs)

    return same
