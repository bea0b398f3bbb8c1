"""Many copies of a tabular environment, stepped as arrays."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from dualrl_envs.tabular import TabularEnv
from dualrl_plugins.core.checks import check_count


class TabularVectorEnv(VectorEnv):
    """A copy whose episode has ended resets on the next step, as in Gymnasium's own vector envs."""

    env_class: Any
    metadata = {**TabularEnv.metadata, "autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(self, num_envs: int = 1, max_episode_steps: int | None = None, **arguments: Any) -> None:
        self.num_envs = check_count("num_envs", num_envs)
        self.max_episode_steps = None if max_episode_steps == -1 else max_episode_steps
        self.single_env: TabularEnv = self.env_class(**arguments)
        self.render_mode = self.single_env.render_mode
        self.single_observation_space = self.single_env.observation_space
        self.single_action_space = self.single_env.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._states = self.single_env.sample_starts(self.num_envs, self.np_random)
        self._ages = np.zeros(self.num_envs, int)
        self._ended = np.empty(0, int)
        return self.single_env.observe(self._states), {}

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        env, ended, actions = self.single_env, self._ended, np.asarray(actions)
        well_formed = actions.shape == (self.num_envs,) and actions.dtype.kind in "iu"
        if not well_formed or actions.min() < 0 or actions.max() >= env.n_actions:
            raise ValueError(f"Expected {self.num_envs} actions in {env.action_space}, not {actions!r}.")
        self._states, rewards, terminations = env.advance(self._states, actions, self.np_random)
        self._ages += 1
        if len(ended):
            self._states[ended] = env.sample_starts(len(ended), self.np_random)
            self._ages[ended], rewards[ended], terminations[ended] = 0, 0.0, False
        truncations = self._ages == (self.max_episode_steps or -1)
        self._ended = (terminations | truncations).nonzero()[0]
        return env.observe(self._states), rewards, terminations, truncations, {}

    def render(self) -> Any:
        return tuple(map(self.single_env.draw, self._states)) if self.render_mode else None
