"""What an agent acts with, behind Stable-Baselines3's `predict`."""

from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces
from torch import nn


def as_batch(observation: Any, space: spaces.Space) -> tuple[Any, bool]:
    """`observation` as arrays with a leading batch axis, and whether it came without one."""
    if isinstance(space, spaces.Dict):
        if not isinstance(observation, dict) or not observation.keys() >= space.keys():
            raise ValueError(f"The observation must be a dict with the keys {list(space)}.")
        parts = {key: as_batch(observation[key], part) for key, part in space.items()}
        return {key: batch for key, (batch, _) in parts.items()}, all(one for _, one in parts.values())
    if isinstance(observation, tuple):
        if any(isinstance(part, dict) for part in observation):
            raise ValueError("Pass the observation alone: `obs, info = env.reset()`.")
        if isinstance(space, spaces.Tuple):
            observation = np.stack(observation, axis=-1)  # a VecEnv gives one array for each part
    shape = (len(space),) if isinstance(space, spaces.Tuple) else space.shape
    array = np.asarray(observation)
    if array.shape == shape:
        return array[None], True
    if array.shape[1:] != shape:
        raise ValueError(f"An observation of shape {array.shape} is neither in {space} nor a batch of them.")
    return array, False


class Policy(nn.Module):
    """`forward` maps a batch of raw observations, as tensors, to the env's deterministic actions."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.rng = np.random.default_rng()

    def act(
        self, observations: Any, rng: np.random.Generator | None, masks: np.ndarray | None = None
    ) -> np.ndarray:
        """The env's actions for a NumPy batch: drawn with `rng`, or the likeliest without one.

        `masks`, of shape (batch, actions), is True where an action is allowed.
        """
        raise NotImplementedError

    def probabilities(self, observations: Any, masks: np.ndarray | None = None) -> np.ndarray:
        """π(·|s) for a NumPy batch, shape (batch, actions)."""
        raise NotImplementedError

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[Any, Any]:
        batch, single = as_batch(observation, self.observation_space)
        actions = self.act(batch, None if deterministic else self.rng)
        return actions[0] if single else actions, state  # a NumPy scalar hashes; a 0-d array would not

    def set_training_mode(self, mode: bool) -> None:
        self.train(mode)

    def save(self, path: object) -> NoReturn:
        raise ValueError("A policy is saved with its agent. Use agent.save(path), or agent.export(path).")
