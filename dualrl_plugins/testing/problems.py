"""Tiny problems whose answers are known."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from dualrl_plugins.interfaces.simulator import Simulator, Step

GAMMA = 0.9
SLIDER_STEPS = 5
SLIDER_PASS = -0.8  # a return that no constant action reaches


def lake() -> gym.Env:
    """Nine slippery states, with one hole and one goal."""
    return gym.make("FrozenLake-v1", desc=["SFF", "FHF", "FFG"], max_episode_steps=20)


def slide(positions: Any, actions: Any, discrete: bool, goal: float = 0.0) -> tuple[Any, Any]:
    """The next positions and the rewards, for arrays or tensors."""
    moves = (actions[..., None] - 1) / 2 if discrete else actions / 4
    following = (positions + moves).clip(-1, 1)
    return following, -((following[..., 0] - goal) ** 2)


class Slider(gym.Env):
    """A point on a line, which is paid for being near `goal`."""

    def __init__(self, discrete: bool = False, goal: float = 0.0) -> None:
        self.discrete, self.goal = discrete, goal
        self.observation_space = gym.spaces.Box(-1, 1, (1,))
        self.action_space = gym.spaces.Discrete(3) if discrete else gym.spaces.Box(-2, 2, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._position, self._steps = self.np_random.uniform(-1, 1, 1), 0
        return self._position.astype(np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._position, reward = slide(self._position, np.asarray(action), self.discrete, self.goal)
        self._steps += 1
        return self._position.astype(np.float32), float(reward), False, self._steps >= SLIDER_STEPS, {}


def sliders(goal: float = 0.0) -> list[Callable[[], gym.Env]]:
    """Makers of the slider with continuous actions, and with discrete ones."""
    return [partial(Slider, discrete, goal) for discrete in (False, True)]


class SliderDynamics(Simulator):
    def step(self, observations: Tensor, actions: Tensor, generator: torch.Generator | None) -> Step:
        following, rewards = slide(observations, actions, discrete=not actions.is_floating_point())
        return Step(following, rewards, torch.zeros_like(rewards), torch.zeros_like(following))
