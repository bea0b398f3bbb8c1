"""Envs from their ids, and what they report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from dualrl_plugins.core import registry

TRANSFORMS = (gym.ObservationWrapper, gym.ActionWrapper, gym.RewardWrapper)  # these change the problem


def make_env(env_id: str, arguments: dict[str, Any] | None = None) -> gym.Env:
    registry.register_envs()
    try:
        return gym.make(env_id, **arguments or {})
    except (gym.error.Error, TypeError) as error:
        raise ValueError(f"Cannot make the env {env_id!r}: {error}") from error


def as_env(env: Any) -> Any:
    """The env that an id names, or `env` itself."""
    return make_env(env) if isinstance(env, str) else env


def reported_costs(infos: Sequence[dict[str, Any]]) -> np.ndarray | None:
    """Each env's cost for one step, or None if none reported any. One that reported none paid nothing."""
    known = next((info["cost"] for info in infos if "cost" in info), None)
    if known is None:
        return None
    return np.array([info.get("cost", np.zeros_like(known)) for info in infos], float)  # 0 may precede 0.5


def ask[T](env: Any, question: Callable[[gym.Env], T]) -> T | None:
    """`question(first env)` for a Stable-Baselines3 VecEnv, run in the process where that env lives.

    `get_attr` would pickle the env or its spec, and a worker dies if that holds a lambda or a socket.
    None for an env in another process that has no wrapper at all.
    """
    if local := getattr(env.unwrapped, "envs", None):
        return question(local[0])
    return env.get_attr("dualrl_answer", 0)[0] if env.env_is_wrapped(_Question(question), 0)[0] else None


@dataclass
class _Question:
    """Poses as a wrapper class: `env_is_wrapped` is the one call that hands a worker's env to our code."""

    function: Callable[[gym.Env], Any]

    def __instancecheck__(self, env: Any) -> bool:
        env.dualrl_answer = self.function(env)
        return True


def describe_env(env: gym.Env) -> str:
    spec = env.unwrapped.spec
    return (
        " ".join([spec.id, *(f"{key}={value}" for key, value in spec.kwargs.items())]) if spec else str(env)
    )


def discretized(env: gym.Env, home: gym.Env | None) -> gym.Env:
    """`env` as a policy from `home` sees it: binned, if `env` is continuous and `home` has `discretize`."""
    if home is None or not hasattr(home.unwrapped, "discretize"):
        return env
    if not isinstance(env.observation_space, gym.spaces.Box):
        return env
    return gym.wrappers.TransformObservation(env, home.unwrapped.discretize, home.observation_space)
