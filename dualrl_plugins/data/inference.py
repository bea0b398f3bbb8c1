"""Spaces for data that states none. A stated space is a promise to check; an inferred one gives way."""

import math
import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
from gymnasium import spaces

from dualrl_plugins.core.spaces import SPACES, Indexer, agree, is_finite
from dualrl_plugins.data.conform import ROUNDING, as_box, conform
from dualrl_plugins.data.fields import DataWarning, Field, Fields, column_range, rows_where

OBSERVED = ("observations", "next_observations", "initial_observations")
# Whole numbers name states if a table of them has no more entries than the log has rows, within these limits.
MIN_TABLE, MAX_TABLE = 4096, 1 << 20
MAX_ACTIONS = 4096  # in one part of an action; a wider range of whole numbers is a quantity


def fits_table(sizes: Collection[int], n_rows: int) -> bool:
    return math.prod(sizes) <= min(max(n_rows, MIN_TABLE), MAX_TABLE)


def inferred_names(fields: Fields) -> frozenset[str]:
    return frozenset(fields.get("inferred_spaces", ())) | (set(SPACES) - fields.keys())


def own_space(fields: Fields, name: str) -> spaces.Space:
    if name in fields:
        return fields[name]
    if name == "action_space":
        return infer_action_space(fields)
    return _infer([fields[key] for key in OBSERVED if key in fields], acting=False)


def infer_action_space(fields: Fields) -> spaces.Space:
    if "actions" not in fields:
        raise ValueError("The data has no actions to infer their space from. Pass an env, or action_space.")
    space = _infer([fields["actions"]], acting=True)
    if isinstance(space, spaces.Discrete) and "action_masks" in fields:  # they list unlogged actions too
        return spaces.Discrete(max(space.n, fields["action_masks"].shape[1]), start=space.start)
    return space


def _infer(fields: list[Field], acting: bool) -> spaces.Space:
    """Floats are continuous, whatever their values, and bytes with axes are images."""
    first = fields[0]
    if isinstance(first, dict):
        return spaces.Dict({key: _infer([field[key] for field in fields], acting) for key in first})
    shape = first.shape[1:] or (1,)
    if first.dtype == np.uint8 and len(shape) > 1:
        return spaces.Box(0, 255, shape, np.uint8)
    whole = len(shape) == 1 and all(field.dtype.kind != "f" for field in fields)
    if whole or acting:
        ends = np.array([end for field in fields for end in column_range(field)], float)
        low, high = (end.reshape(shape) for end in column_range(ends))
        start = np.minimum(low, 0)
        sizes = [int(size) for size in (high - start + 1).flat]
        if whole and (max(sizes) <= MAX_ACTIONS if acting else fits_table(sizes, len(first))):
            if shape == (1,):
                return spaces.Discrete(sizes[0], start=int(start[0]))
            return spaces.MultiDiscrete(sizes, start=start.astype(np.int64))
    if not acting:
        return spaces.Box(-np.inf, np.inf, shape, np.float32)
    margin = (low == high) * ROUNDING * np.maximum(1, abs(low))
    return spaces.Box((low - margin).astype(np.float32), (high + margin).astype(np.float32))


def settle_spaces(fields: Fields, wanted: dict[str, Any], guessed: Collection[str]) -> None:
    """Set each space: the wanted one, else the data's own. `guessed` names wanted ones that were inferred."""
    inferred = set(inferred_names(fields))
    for name in SPACES:
        space = wanted.get(name)
        if space is None and name == "action_space" and not fields.keys() & {"actions", name}:
            continue
        if space is None:
            space = own_space(fields, name)
        elif name in guessed:
            inferred.add(name)
            if name == "action_space":
                space = _widened(space, fields["actions"]) if "actions" in fields else space
            else:
                for key in filter(fields.__contains__, OBSERVED):
                    fields[key] = nearest_known(key, fields[key], space)
        else:
            if name not in inferred and _differ(fields[name], space):
                raise ValueError(f"The dataset was made for {fields[name]}, not for {space}.")
            inferred.discard(name)
        fields[name] = space
    fields["inferred_spaces"] = tuple(sorted(inferred))


def _differ(own: Any, wanted: Any) -> bool:
    """Whether two stated spaces mean different things by the same rows. `conform` judges their shapes."""
    if is_finite(own) and is_finite(wanted):
        return Indexer(own).size != Indexer(wanted).size
    if isinstance(own, spaces.Dict) and isinstance(wanted, spaces.Dict):
        return any(_differ(own[key], wanted[key]) for key in own.keys() & wanted.keys())
    if isinstance(own, spaces.Box) and isinstance(wanted, spaces.Box) and own.shape == wanted.shape:
        return not agree(own, wanted)
    return False


def _widened(space: Any, actions: Field) -> spaces.Space:
    """An inferred action space, stretched to hold `actions` too."""
    if isinstance(space, spaces.Dict):
        return space
    low, high, dtype = as_box(space)
    actions = conform("actions", actions, _unbounded(space))
    lowest, highest = column_range(actions)
    low, high = np.minimum(low, lowest), np.maximum(high, highest)
    if isinstance(space, spaces.Box):
        return spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype.type)
    kind: Any = spaces.Discrete if isinstance(space, spaces.Discrete) else spaces.MultiDiscrete
    return kind((high - low + 1).astype(dtype)[()], start=low.astype(dtype)[()])


def _unbounded(space: spaces.Space) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, as_box(space)[0].shape, np.float64)


def nearest_known(name: str, field: Field, space: spaces.Space) -> Field:
    """Observations for a model whose states were inferred: one beyond them counts as the nearest of them."""
    if isinstance(space, spaces.Dict) and isinstance(field, dict):
        return field | {
            key: nearest_known(f"{name}/{key}", field[key], space[key]) for key in space.keys() & field.keys()
        }
    if not is_finite(space) or isinstance(field, dict):
        return field
    low, high, _ = as_box(space)
    if math.prod(field.shape[1:]) != low.size:
        return field  # `conform` says what is wrong
    if count := np.count_nonzero(rows_where(lambda rows: (rows < low) | (rows > high), field)):
        message = f"{count:,} {name} lie beyond the states that the model has seen, and count as the nearest."
        warnings.warn(message, DataWarning, stacklevel=2)
        return field.clip(low, high)
    return field
