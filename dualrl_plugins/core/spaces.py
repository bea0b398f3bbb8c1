"""Gymnasium spaces as JSON, whether two agree, and finite spaces as table rows."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

SPACES = ("observation_space", "action_space")


def space_to_json(space: spaces.Space) -> dict[str, Any]:
    """A description of `space` that `json.dumps` accepts and `space_from_json` inverts."""
    match space:
        case spaces.Discrete():
            return {"type": "Discrete", "n": int(space.n), "start": int(space.start), **_integers(space)}
        case spaces.Box():
            bounds = {"low": _compact(space.low), "high": _compact(space.high)}
            return {"type": "Box", **bounds, "shape": list(space.shape), "dtype": str(space.dtype)}
        case spaces.MultiDiscrete():
            sizes = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
            return {"type": "MultiDiscrete", **sizes, **_integers(space)}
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
            return spaces.Discrete(n, start=start, dtype=description.get("dtype", "int64"))
        case {"type": "Box", "low": low, "high": high, "shape": shape, "dtype": dtype}:
            low, high = np.full(shape, low, dtype), np.full(shape, high, dtype)
            return spaces.Box(low, high, dtype=dtype)
        case {"type": "MultiDiscrete", "nvec": nvec, "start": start}:
            return spaces.MultiDiscrete(nvec, start=start, dtype=description.get("dtype", "int64"))
        case {"type": "MultiBinary", "n": n}:
            return spaces.MultiBinary(n)
        case {"type": "Tuple", "spaces": parts}:
            return spaces.Tuple([space_from_json(part) for part in parts])
        case {"type": "Dict", "spaces": parts}:
            return spaces.Dict([(key, space_from_json(part)) for key, part in parts.items()])
    raise ValueError(f"{description!r} does not describe a space.")


def _compact(bound: np.ndarray) -> Any:
    return bound.flat[0].item() if (bound == bound.flat[0]).all() else bound.tolist()


def _integers(space: spaces.Space) -> dict[str, str]:
    return {} if space.dtype == np.int64 else {"dtype": str(space.dtype)}


def check_spaces(model: Any, env: Any) -> None:
    """Refuse an env that `model` would misread, or whose actions are not the model's.

    Bounds that the model only inferred from a log (`inferred_spaces`) give way, if the env takes its actions.
    """
    for name in SPACES:
        ours, theirs = getattr(model, name), getattr(env, name)
        if name not in getattr(model, "inferred_spaces", ()):
            fits = agree(ours, theirs)
        elif (
            name == "action_space" and (schema := getattr(model, "schema", None)) and not schema.actions.plain
        ):
            fits = agree(ours, theirs)  # the model's actions are only the places of the log's labels
        elif name == "action_space" or is_finite(ours):
            fits = _lies_within(ours, theirs)
        else:
            fits = agree(ours, theirs, bounds=False)
        if not fits:
            raise ValueError(f"The env's {name} is {theirs}, but the model's is {ours}.")


def agree(ours: Any, theirs: Any, *, bounds: bool = True) -> bool:
    """Whether two spaces differ at most in dtypes, the order of keys, or where an image has its channels."""
    match ours, theirs:
        case spaces.Dict(), spaces.Dict():
            return ours.keys() == theirs.keys() and all(
                agree(ours[k], theirs[k], bounds=bounds) for k in ours
            )
        case spaces.Tuple(), spaces.Tuple():
            return len(ours) == len(theirs) and all(map(agree, ours, theirs, strict=True))
        case spaces.Box(), spaces.Box() if ours.shape != theirs.shape:
            return theirs.dtype == np.uint8 and channel_axis(ours, theirs.shape) is not None
        case spaces.Box(), spaces.Box():
            return not bounds or np.allclose(_limits(ours), _limits(theirs), atol=0)
        case (spaces.Discrete(), spaces.Discrete()) | (spaces.MultiDiscrete(), spaces.MultiDiscrete()):
            return np.array_equal(_limits(ours), _limits(theirs))
    return ours == theirs


def channel_axis(space: spaces.Space, shape: tuple[int, ...]) -> int | None:
    """The axis that holds the channels, if `shape` ends in `space`'s image with them at the other end."""
    wanted, given = space.shape or (), shape[-3:]
    if space.dtype != np.uint8 or len(wanted) != 3 or len(given) != 3 or given == wanted:
        return None
    return -1 if (given[2], *given[:2]) == wanted else -3 if (*given[1:], given[0]) == wanted else None


def _lies_within(ours: Any, theirs: Any) -> bool:
    if not (is_finite(theirs) if is_finite(ours) else isinstance(theirs, spaces.Box)):
        return False
    (low, high), (lowest, highest) = _limits(ours), _limits(theirs)
    if low.shape != lowest.shape:
        return False
    margin = 2e-5 * np.maximum(1, abs(low)) * isinstance(ours, spaces.Box)  # a constant column is widened
    return bool(((low + margin >= lowest) & (high - margin <= highest)).all())


def _limits(space: Any) -> np.ndarray:
    """The lowest and the highest element of a Box or of a finite space."""
    if isinstance(space, spaces.Tuple):
        return np.stack([_limits(part) for part in space], axis=1)
    if isinstance(space, spaces.Box):
        return np.array([space.low, space.high], float)
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.array([space.start, space.start + (sizes - 1)], float)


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
        self.sizes, self.starts = tuple(sizes.tolist()), starts.astype(np.int64)
        self._is_scalar = isinstance(space, spaces.Discrete)
        self.size = math.prod(self.sizes)
        self.strides = [math.prod(self.sizes[axis + 1 :]) for axis in range(len(sizes))]

    def __call__(self, elements: Any) -> np.ndarray:
        """The row of each element. Raises `ValueError` for one outside the space."""
        array = np.asarray(elements)
        if self._is_scalar and array.shape == (1,) and array.dtype.kind == "i":  # each step of a single env
            row = array.item() - self.starts.item()
            if 0 <= row < self.size:
                return np.array([row])
        offsets = array[..., None] if self._is_scalar else array
        try:
            return np.ravel_multi_index(tuple((offsets - self.starts).T), self.sizes).T
        except TypeError, ValueError:
            raise ValueError(f"{elements!r} is not in {self.space}.") from None

    def elements(self) -> np.ndarray:
        """Every element, in the order of their rows."""
        grid = np.stack(np.unravel_index(np.arange(self.size), self.sizes), axis=-1) + self.starts
        return grid[:, 0] if self._is_scalar else grid
