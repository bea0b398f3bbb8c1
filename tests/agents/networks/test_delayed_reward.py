"""Every objective, with every head, on a chain whose reward comes only at the far end."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from dualrl_agents import IQL, DualQ, DualV, ReBRAC
from dualrl_plugins import Dataset, TabularMDP, solve

GAMMA, LENGTH, CONSOLATION = 0.8, 3, 0.2
SMALL = {
    "gamma": GAMMA,
    "batch_size": 64,
    "learning_rate": 0.01,
    "seed": 0,
    "policy_kwargs": {"net_arch": [16]},
}
HEADS = {
    "discrete": spaces.Discrete(2),
    "multi": spaces.MultiDiscrete([2, 3]),
    "box": spaces.Box(-1, 1, (1,)),
}
STATES = np.arange(LENGTH)


class Chain(gym.Env):
    """Stopping pays a little at once. Going on pays 1, but only from the last state."""

    observation_space = spaces.Discrete(LENGTH)

    def __init__(self, head):
        self.action_space = HEADS[head]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(LENGTH))
        return self.state, {}

    def step(self, action):
        goes_on, last = bool(np.ravel(action)[0] > 0), self.state == LENGTH - 1
        self.state += goes_on and not last
        return self.state, float(last) if goes_on else CONSOLATION, last or not goes_on, False, {}


def exact_values():
    transitions, rewards = np.zeros((LENGTH, 2, LENGTH)), np.full((LENGTH, 2), CONSOLATION)
    transitions[STATES[:-1], 1, STATES[1:]], rewards[:, 1] = 1, STATES == LENGTH - 1
    return solve(
        TabularMDP(transitions, rewards, np.ones(LENGTH) / LENGTH, 1 - transitions.sum(2)), GAMMA
    ).values


def assert_solved(agent, tolerance):
    assert (agent.predict(STATES, deterministic=True)[0].reshape(LENGTH, -1)[:, 0] > 0).all()
    np.testing.assert_allclose(agent.values(STATES), exact_values(), atol=tolerance)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (DualV, {"alpha": 0.02}),
        (DualQ, {}),
        (IQL, {"expectile": 0.97, "target_rate": 0.2, "inverse_temperature": 10.0, "return_range": 1.0}),
        (ReBRAC, {"target_rate": 0.2, "critic_penalty": 0.0}),
    ],
    ids=["dual-v", "dual-q", "iql", "rebrac"],
)
def test_offline_values_and_choices_are_the_exact_solvers(cls, settings, head):
    log = Dataset.collect(Chain(head), n_steps=2000)
    assert_solved(cls("MlpPolicy", dataset=log, **SMALL | settings).learn(250), 0.13)


@pytest.mark.parametrize(("cls", "head"), [(DualV, "discrete"), *((DualQ, head) for head in HEADS)])
def test_online_values_and_choices_are_the_exact_solvers(cls, head):
    assert_solved(cls("MlpPolicy", Chain(head), learning_starts=100, **SMALL).learn(400), 0.13)


def test_undiscounted_values_count_the_whole_episode():
    agent = DualQ(
        "MlpPolicy", dataset=Dataset.collect(Chain("discrete"), n_steps=2000), **SMALL | {"gamma": 1}
    )
    np.testing.assert_allclose(agent.learn(250).values(STATES), 1, atol=0.1)


def test_undiscounted_values_need_episodes_that_end():
    with pytest.raises(ValueError, match="episodes that end"):
        DualV("MlpPolicy", dataset=Dataset.collect("Pendulum-v1", n_steps=50), gamma=1).learn(1)
