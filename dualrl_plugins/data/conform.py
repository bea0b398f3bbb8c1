"""Checks fields against spaces, and finds the spaces and time limit that belong to some data."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from dualrl_plugins.core.spaces import Indexer, is_finite
from dualrl_plugins.data.fields import Field, refuse_rows, row_shapes

ROUNDING = 1e-5  # how far, relative to its size, a bound may be crossed by a value that was stored rounded


def as_box(space: spaces.Space) -> tuple[np.ndarray, np.ndarray, np.dtype]:
    """The lowest and highest row that `space` allows, and the rows' type."""
    low: Any
    match space:
        case spaces.Box():
            return space.low, space.high, np.dtype(space.dtype)
        case spaces.MultiBinary():
            return np.zeros(space.shape), np.ones(space.shape), np.dtype(space.dtype)
        case spaces.Discrete():
            low, size = space.start, space.n
        case spaces.MultiDiscrete():
            low, size = space.start, space.nvec
        case spaces.Tuple() if is_finite(space):
            low, size = np.array([[part.start, part.n] for part in space]).T
        case _:
            raise ValueError(f"A dataset cannot hold elements of {space}.")
    return np.asarray(low), np.asarray(low + size - 1), np.dtype(np.int64)


def conform(name: str, field: Field, space: spaces.Space) -> Field:
    """`field` in the shape and kind of number that `space` has, or an error naming the first row outside."""
    if isinstance(space, spaces.Dict) and isinstance(field, dict) and set(field) == set(space):
        return {key: conform(f"{name}/{key}", field[key], part) for key, part in space.items()}
    mismatch = ValueError(f"{name} has rows of shape {row_shapes(field)}, which do not fit {space}.")
    if isinstance(space, spaces.Dict) or isinstance(field, dict):
        raise mismatch
    low, high, dtype = as_box(space)
    shape = field.shape[1:]
    if shape != low.shape:
        if dtype == np.uint8 and len(shape) == 3 and (shape[2], *shape[:2]) == low.shape:
            field = field.transpose(0, 3, 1, 2)  # Stable-Baselines3 moves an image's channels first
        elif dtype == np.uint8 and len(shape) == 3 and (*shape[1:], shape[0]) == low.shape:
            field = field.transpose(0, 2, 3, 1)
        elif {shape, low.shape} == {(), (1,)}:
            field = field.reshape(len(field), *low.shape)
        else:
            raise mismatch
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            low, high = low - ROUNDING * np.maximum(1, abs(low)), high + ROUNDING * np.maximum(1, abs(high))
    elif field.dtype.kind == "f":
        refuse_rows(name, field, lambda chunk: chunk != chunk.round(), f"is not in {space}")
    if np.isfinite([low, high]).any():
        refuse_rows(name, field, lambda chunk: (chunk < low) | (chunk > high), f"is not in {space}")
    same_kind = field.dtype.kind in ("f" if dtype.kind == "f" else "iu")
    return field if same_kind and dtype != np.uint8 else field.astype(dtype, copy=False)


def infer_space(fields: list[Field], bounded: bool) -> spaces.Space:
    """A space for `fields`: floats are continuous, whatever their values, and bytes with axes are images."""
    first = fields[0]
    if isinstance(first, dict):
        return spaces.Dict({key: infer_space([field[key] for field in fields], bounded) for key in first})
    shape = first.shape[1:] or (1,)
    if first.dtype == np.uint8 and len(shape) > 1:
        return spaces.Box(0, 255, shape, np.uint8)
    continuous = len(shape) > 1 or any(field.dtype.kind == "f" for field in fields)
    if continuous and not bounded:
        return spaces.Box(-np.inf, np.inf, shape, np.float32)
    low = np.min([field.min(axis=0) for field in fields], axis=0).reshape(shape)
    high = np.max([field.max(axis=0) for field in fields], axis=0).reshape(shape)
    if continuous:
        margin = (low == high) * ROUNDING * np.maximum(1, abs(low))
        return spaces.Box((low - margin).astype(np.float32), (high + margin).astype(np.float32))
    start = np.minimum(low.astype(np.int64), 0)
    sizes = high.astype(np.int64) - start + 1
    return (
        spaces.Discrete(sizes[0], start=start[0])
        if shape == (1,)
        else spaces.MultiDiscrete(sizes, start=start)
    )


def choose_space(
    wanted: spaces.Space | None, own: spaces.Space | None, fields: list[Field], bounded: bool
) -> spaces.Space:
    """The wanted space, else the data's own, else an inferred one."""
    if wanted is None:
        return infer_space(fields, bounded) if own is None else own
    if own is not None and is_finite(own) and is_finite(wanted) and Indexer(own).size != Indexer(wanted).size:
        raise ValueError(f"The dataset was made for {own}, not for {wanted}.")
    return wanted


def env_spaces(env: Any) -> tuple[spaces.Space, spaces.Space]:
    """The observation and action spaces of one copy of `env`."""
    if isinstance(env, gymnasium.vector.VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def time_limit(env: Any) -> int | None:
    """The most steps in an episode of a Gymnasium env or vector env, or a Stable-Baselines3 VecEnv."""
    # A TimeLimit wrapper around an unregistered env shows in no spec.
    return _attribute(env, "_max_episode_steps") or _attribute(env, "max_episode_steps")


def registered_time_limit(env: Any) -> int | None:
    """The limit that the env's id comes with, even where this instance has had it lifted."""
    spec = _attribute(env, "spec")
    registered = gymnasium.registry.get(spec.id) if spec else None
    return registered.max_episode_steps if registered else None


def _attribute(env: Any, name: str) -> Any:
    if isinstance(env, gymnasium.vector.VectorEnv):
        base = env.unwrapped
        if not hasattr(base, "get_attr"):
            return getattr(base, name, None)
        return base.get_attr(name)[0] if base.call("has_wrapper_attr", name)[0] else None  # type: ignore[attr-defined]
    if isinstance(env, gymnasium.Env):
        return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    return env.get_attr(name)[0] if env.has_attr(name) else None
