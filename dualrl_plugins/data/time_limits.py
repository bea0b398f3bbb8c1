"""How many of an agent's steps an env allows in an episode."""

import math
from typing import Any

import gymnasium as gym

from dualrl_plugins.core.environments import ask

# Where the wrappers of Gymnasium and Stable-Baselines3 keep how many inner steps make one of theirs.
REPEATS = ("num_repeats", "_skip", "frame_skip")


def time_limit(env: Any) -> int | None:
    """The most steps in an episode of a Gymnasium env or vector env, or a Stable-Baselines3 VecEnv."""
    return time_limits(env)[0]


def time_limits(env: Any) -> tuple[int | None, int | None]:
    """The limit in force, and the one that the env's id comes with, even where that has been lifted."""
    if isinstance(env, gym.Env):
        return _through_wrappers(env)
    if not isinstance(env, gym.vector.VectorEnv):
        return ask(env, _through_wrappers) or (None, None)
    base = env.unwrapped
    if isinstance(base, gym.vector.SyncVectorEnv):
        return _through_wrappers(base.envs[0])
    if isinstance(base, gym.vector.AsyncVectorEnv):  # its workers' wrappers are out of reach
        with base.env_fns[0]() as copy:
            return _through_wrappers(copy)
    return _through_wrappers(base)


def _through_wrappers(env: Any) -> tuple[int | None, int | None]:
    if not isinstance(env, gym.Wrapper):
        registered = gym.registry.get(env.spec.id) if env.spec else None
        return getattr(env, "max_episode_steps", None), registered.max_episode_steps if registered else None
    own = vars(env)
    repeats = next((own[name] for name in REPEATS if name in own), 1)
    enforced, usual = (limit and math.ceil(limit / repeats) for limit in _through_wrappers(env.env))
    limits = enforced, own.get("_max_episode_steps"), own.get("max_episode_steps")
    return min(filter(None, limits), default=None), usual
