"""Envs as agents see them: Stable-Baselines3 `VecEnv`s that yield checked transitions."""

import json
import math
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecTransposeImage, unwrap_vec_normalize
from stable_baselines3.common.vec_env.util import dict_to_obs

from dualrl_plugins.core.environments import as_env, reported_costs
from dualrl_plugins.core.sharing import split_arguments
from dualrl_plugins.core.spaces import channel_axis
from dualrl_plugins.data.replay import Transitions, map_leaves
from dualrl_plugins.data.time_limits import time_limit


class SpacesOnly(gym.Env):
    """Stands in for a missing env, which Stable-Baselines3's callbacks insist on."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, **_: Any) -> Any:
        raise ValueError("This agent has no env. Pass env= when you build or load it, or call set_env.")


class SingleEnv(DummyVecEnv):
    """`DummyVecEnv` for one env, without the deep copies that cost more than a tabular env's step."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__([lambda: env if is_wrapped(env, Monitor) else Monitor(env)])

    def step(self, actions: np.ndarray) -> Any:
        env = self.envs[0]
        observation, self.buf_rews[0], terminated, truncated, info = env.step(actions[0])
        self.buf_dones[0] = done = terminated or truncated
        info = {**info, "TimeLimit.truncated": truncated and not terminated}
        if done:
            self._save_obs(0, observation)  # a copy, since `reset` may write over the env's own array
            last = self._obs_from_buf()
            info["terminal_observation"] = map_leaves(lambda leaf: leaf[0], stacked(last))
            if info["TimeLimit.truncated"] and env.has_wrapper_attr("action_masks"):
                info["terminal_action_masks"] = np.array(env.get_wrapper_attr("action_masks")())
            observation, self.reset_infos[0] = env.reset()
        self._save_obs(0, observation)
        return self._obs_from_buf(), self.buf_rews.copy(), self.buf_dones.copy(), [info]

    def _obs_from_buf(self) -> Any:
        if None in self.buf_obs:
            return self.buf_obs[None].copy()  # type: ignore[index]
        return dict_to_obs(self.observation_space, {key: rows.copy() for key, rows in self.buf_obs.items()})


def as_vec_env(env: gym.Env | VecEnv | str) -> VecEnv:
    env = as_env(env)
    if isinstance(env, gym.Env):
        return SingleEnv(env)
    if not isinstance(env, VecEnv):
        raise ValueError(f"env must be a Gymnasium Env, its id or a Stable-Baselines3 VecEnv, not {env!r}.")
    if unwrap_vec_normalize(env) is not None:
        raise ValueError("Remove VecNormalize: the agent scales observations and rewards, and saves how.")
    return env


def in_layout(env: VecEnv, space: gym.Space) -> VecEnv:
    """`env` with its images' channels first, if `space`, which agrees with its own, has them there."""
    ours, theirs = (
        [each[key] for key in sorted(each)] if isinstance(each, gym.spaces.Dict) else [each]
        for each in (space, env.observation_space)
    )
    axes = {channel_axis(one, other.shape or ()) for one, other in zip(ours, theirs, strict=True)}
    if -3 in axes:
        raise ValueError(f"The agent's images are channel-last, as in {space}. Remove VecTransposeImage.")
    return VecTransposeImage(env) if -1 in axes else env


def arranged(observation: Any, space: gym.Space) -> Any:
    """`observation` with its images' channels where `space` has them."""
    if isinstance(space, gym.spaces.Dict) and isinstance(observation, dict):
        return {key: arranged(observation[key], space[key]) for key in space if key in observation}
    axis = channel_axis(space, getattr(observation, "shape", ()))
    return observation if axis is None else np.moveaxis(observation, axis, -4 - axis)


def recipe(env: gym.Env) -> tuple[str | None, dict[str, Any], list[str]]:
    """The id and the shareable arguments that `gym.make` needs for `env`, and the names of the others."""
    spec = env.unwrapped.spec
    if spec is None:
        return None, {}, []
    shared, withheld = shareable(spec.id, spec.kwargs, type(env.unwrapped))
    if (limit := time_limit(env)) != gym.registry.get(spec.id, spec).max_episode_steps:
        shared["max_episode_steps"] = limit or -1
    return spec.id, json.loads(json.dumps(shared, default=lambda array: array.tolist())), withheld


def shareable(env_id: Any, arguments: dict[str, Any], owner: Any = None) -> tuple[dict[str, Any], list[str]]:
    """The arguments that a file may hold, and the names of those that neither it nor the id supplies."""
    given = {name: value for name, value in arguments.items() if name != "render_mode"}
    shared, withheld = split_arguments(given, owner)
    registered = gym.registry[env_id].kwargs if env_id in gym.registry else {}
    supplied = {name for name in registered.keys() & withheld if repr(registered[name]) == repr(given[name])}
    return shared, [name for name in withheld if name not in supplied]


def stacked(observations: Any) -> Any:
    """Tuple observations as one array, whose last axis runs over the parts."""
    return np.stack(observations, axis=-1) if isinstance(observations, tuple) else observations


def draw_starts(env: VecEnv, count: int = 1000) -> Any:
    draws = [stacked(env.reset()) for _ in range(math.ceil(count / env.num_envs))]
    return map_leaves(lambda *leaves: np.concatenate(leaves), *draws)


def step(env: VecEnv, observations: Any, actions: np.ndarray) -> tuple[Transitions, Any, np.ndarray, Any]:
    """Step `env`. Returns the transitions, the observations to act on next, the dones and the infos."""
    following, rewards, dones, infos = env.step(actions)
    following = reached = stacked(following)
    terminations = truncations = dones
    if True in dones.tolist():
        reached = map_leaves(np.copy, following)
        for row in np.flatnonzero(dones):
            last = stacked(infos[row]["terminal_observation"])
            map_leaves(lambda leaf, value, row=row: leaf.__setitem__(row, value), reached, last)
        truncations = dones & [info.get("TimeLimit.truncated", False) for info in infos]
        terminations = dones & ~truncations
    costs = reported_costs(infos)
    if not math.isfinite(sum(rewards.tolist())):
        raise ValueError(f"The env returned the reward {rewards} for the action {actions}.")
    check_observations(reached)
    transitions = Transitions(observations, actions, rewards, reached, terminations, truncations, costs)
    return transitions, following, dones, infos


def check_observations(observations: Any) -> Any:
    for leaf in observations.values() if isinstance(observations, dict) else (observations,):
        if leaf.dtype.kind == "f" and not np.isfinite(leaf).all():
            raise ValueError("The env returned an observation that holds NaN or an infinity.")
    return observations
