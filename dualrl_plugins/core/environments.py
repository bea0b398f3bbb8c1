"""Envs from their ids, and what they report."""

from collections.abc import Sequence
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
    return None if known is None else np.array([info.get("cost", np.zeros_like(known)) for info in infos])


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
