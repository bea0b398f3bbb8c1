import numpy as np
import pytest
from gymnasium.spaces import Box

from dualrl_agents import ILQ
from dualrl_plugins import Dataset


def constant_actions(action, size, rng):
    observations, following = rng.standard_normal((2, 200, size)).astype(np.float32)
    actions = (action + 0.05 * rng.standard_normal((200, 1))).astype(np.float32)
    return Dataset(observations, actions, next_observations=following, action_space=Box(-1, 1, (1,)))


@pytest.mark.parametrize("size", [2, 12])
def test_poor_supplementary_data_does_not_pull_the_policy_from_the_expert(size):
    rng = np.random.default_rng(0)
    expert, poor = (constant_actions(action, size, rng) for action in (0.5, -0.5))
    settings = {"policy_kwargs": {"net_arch": [16]}, "batch_size": 64, "learning_rate": 0.01, "seed": 0}
    agent = ILQ("MlpPolicy", dataset=expert, supplementary=poor, **settings).learn(400)
    assert agent.predict(poor.observations, deterministic=True)[0].mean() > 0.3
