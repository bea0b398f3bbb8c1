"""Gymnasium spaces as JSON, and finite spaces as table rows."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces


def space_to_json(space: spaces.Space) -> dict[str, Any]:
    """A description of `space` that `json.dumps` accepts and `space_from_json` inverts."""
    match space:
        case spaces.Discrete():
            return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
        case spaces.Box():
            bounds = {"low": _compact(space.low), "high": _compact(space.high)}
            return {"type": "Box", **bounds, "shape": list(space.shape), "dtype": str(space.dtype)}
        case spaces.MultiDiscrete():
            return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
        case spaces.Tuple():
            return {"type": "Tuple", "spaces": [space_to_json(part) for part in space]}
        case spaces.Dict():
            return {"type": "Dict", "spaces": {key: space_to_json(part) for key, part in space.items()}}
    raise ValueError(f"The space {space} is not supported.")


def space_from_json(description: dict[str, Any]) -> spaces.Space:
    match description:
        case {"type": "Discrete", "n": n, "start": start}:
            return spaces.Discrete(n, start=start)
        case {"type": "Box", "low": low, "high": high, "shape": shape, "dtype": dtype}:
            low, high = np.full(shape, low, dtype), np.full(shape, high, dtype)
            return spaces.Box(low, high, dtype=dtype)
        case {"type": "MultiDiscrete", "nvec": nvec, "start": start}:
            return spaces.MultiDiscrete(nvec, start=start)
        case {"type": "MultiBinary", "n": n}:
            return spaces.MultiBinary(n)
        case {"type": "Tuple", "spaces": parts}:
            return spaces.Tuple([space_from_json(part) for part in parts])
        case {"type": "Dict", "spaces": parts}:
            return spaces.Dict([(key, space_from_json(part)) for key, part in parts.items()])
    raise ValueError(f"{description!r} does not describe a space.")


def _compact(bound: np.ndarray) -> Any:
    return bound.flat[0].item() if (bound == bound.flat[0]).all() else bound.tolist()


def is_finite(space: spaces.Space) -> bool:
    """Whether a table can have one row for each element of `space`."""
    if isinstance(space, spaces.Tuple):
        return all(isinstance(part, spaces.Discrete) for part in space)
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete)


def is_tabular(observation_space: spaces.Space, action_space: spaces.Space) -> bool:
    return is_finite(observation_space) and isinstance(action_space, spaces.Discrete)


class Indexer:
    """Numbers the elements of a Discrete, a MultiDiscrete or a Tuple of Discrete spaces from 0.

    Elements of the last two are arrays whose last axis runs over the parts.
    """

    def __init__(self, space: spaces.Space) -> None:
        if not is_finite(space):
            raise ValueError(f"A table needs a Discrete space, or a Tuple of them, not {space}.")
        self.space = space
        if isinstance(space, spaces.MultiDiscrete):
            sizes, starts = space.nvec.ravel(), space.start.ravel()
        else:
            parts: Any = space if isinstance(space, spaces.Tuple) else [space]
            sizes, starts = np.array([[part.n, part.start] for part in parts]).T
        self._sizes, self.starts = tuple(sizes.tolist()), starts.astype(np.int64)
        self._is_scalar = isinstance(space, spaces.Discrete)
        self.size = math.prod(self._sizes)
        self.strides = [math.prod(self._sizes[axis + 1 :]) for axis in range(len(sizes))]

    def __call__(self, elements: Any) -> np.ndarray:
        """The row of each element. Raises `ValueError` for one outside the space."""
        array = np.asarray(elements)
        if self._is_scalar and array.shape == (1,) and array.dtype.kind == "i":  # each step of a single env
            row = array.item() - self.starts.item()
            if 0 <= row < self.size:
                return np.array([row])
        offsets = array[..., None] if self._is_scalar else array
        try:
            return np.ravel_multi_index(tuple((offsets - self.starts).T), self._sizes).T
        except TypeError, ValueError:
            raise ValueError(f"{elements!r} is not in {self.space}.") from None

    def elements(self) -> np.ndarray:
        """Every element, in the order of their rows."""
        grid = np.stack(np.unravel_index(np.arange(self.size), self._sizes), axis=-1) + self.starts
        return grid[:, 0] if self._is_scalar else grid
