import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from dualrl_plugins import Dataset
from dualrl_plugins.data.fields import leaves

FIELDS = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations", "costs")


class Counter(gym.Env):
    """Counts its steps in a Dict observation that it overwrites in place. Action 2 ends the episode."""

    observation_space = spaces.Dict(
        count=spaces.Box(0, 99, (1,), np.float32), image=spaces.Box(0, 255, (36, 36, 3), np.uint8)
    )
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = {"count": np.zeros(1, np.float32), "image": np.zeros((36, 36, 3), np.uint8)}
        return self.shown, {}

    def step(self, action):
        self.shown["count"] += 1
        self.shown["image"][:] = self.np_random.integers(256, size=(36, 36, 3))
        return self.shown, float(action), bool(action == 2), False, {"cost": float(self.shown["count"][0])}


@pytest.fixture(scope="session")
def make_counter():
    return lambda: gym.wrappers.TimeLimit(Counter(), 3)


@pytest.fixture(scope="session")
def cartpole():
    return gym.make("CartPole-v1", max_episode_steps=15)


@pytest.fixture(scope="session")
def log(cartpole):
    """Whole episodes, of which some terminate and some time out, and none does both."""
    data = Dataset.collect(cartpole, n_steps=300)
    return data.episodes((data.terminations ^ data.truncations)[data.episode_ends])


@pytest.fixture(scope="session")
def assert_same():
    def check(actual, expected, names=FIELDS):
        for name in names:
            ours, theirs = (dict(leaves(getattr(data, name), name)) for data in (actual, expected))
            assert ours.keys() == theirs.keys()
            for key, array in theirs.items():
                np.testing.assert_array_equal(ours[key], array, err_msg=key)

    return check
