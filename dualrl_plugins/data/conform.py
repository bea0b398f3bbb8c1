"""Checks fields against spaces."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from dualrl_plugins.core.spaces import is_finite
from dualrl_plugins.data.fields import Field, column_range, refuse_rows, row_shapes
from dualrl_plugins.data.time_limits import time_limit as time_limit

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


def conform(name: str, field: Field, space: spaces.Space, bounded: bool = True) -> Field:
    """`field` in the shape and kind of number that `space` has, or an error naming the first row outside."""
    if isinstance(space, spaces.Dict) and isinstance(field, dict) and set(field) == set(space):
        return {key: conform(f"{name}/{key}", field[key], part, bounded) for key, part in space.items()}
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
    if len(field) and np.isfinite([low, high]).any() and (bounded or dtype.kind != "f"):
        lowest, highest = column_range(field)
        if not (np.all(low <= lowest) and np.all(highest <= high)):
            refuse_rows(name, field, lambda chunk: (chunk < low) | (chunk > high), f"is not in {space}")
    same_kind = field.dtype.kind in ("f" if dtype.kind == "f" else "iu")
    return field if same_kind and dtype != np.uint8 else field.astype(dtype, copy=False)


def unreliable_spaces(env: Any) -> tuple[str, ...]:
    """VecFrameStack states its bounds in another order than its frames, and pads with zeros beyond them."""
    while hasattr(env, "venv") and "stacked_obs" not in vars(env):
        env = env.venv
    return ("observation_space",) if hasattr(env, "venv") else ()


def env_spaces(env: Any) -> tuple[spaces.Space, spaces.Space]:
    """The observation and action spaces of one copy of `env`."""
    if isinstance(env, gymnasium.vector.VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space
