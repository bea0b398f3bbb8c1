"""Action masks: a column for each action, true where allowed. A MultiDiscrete's parts lie side by side."""

import inspect
from annotationlib import Format
from typing import Any

import numpy as np
from gymnasium import spaces

from dualrl_plugins.data.fields import Fields, as_field, refuse_rows

MASKS = ("action_masks", "next_action_masks")


def parts(space: Any) -> list[slice]:
    """The columns of a mask that belong to each part of an action."""
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        raise ValueError(f"Action masks need Discrete or MultiDiscrete actions, not {space}.")
    ends = np.cumsum(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
    return list(map(slice, [0, *ends], ends, strict=False))


def allow(space: Any, masks: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Whether each row's action is allowed."""
    columns = (actions - space.start).reshape(len(masks), -1) + [part.start for part in parts(space)]
    return np.take_along_axis(masks, columns.astype(np.intp), axis=1).all(axis=1)


def draw(space: Any, masks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A uniform draw among each row's allowed actions."""
    scores = np.where(masks, rng.random(masks.shape), -1)
    choices = np.stack([scores[:, part].argmax(axis=1) for part in parts(space)], axis=1)
    return (choices.reshape(-1, *space.shape) + space.start).astype(space.dtype)


def takes_masks(model: Any) -> bool:
    """Whether a model's `predict` wants an env's masks."""
    parameters = inspect.signature(model.predict, annotation_format=Format.FORWARDREF).parameters
    return "action_masks" in parameters and getattr(model, "use_masking", True)


def as_masks(name: str, values: Any) -> np.ndarray:
    array = as_field(name, values)
    if isinstance(array, dict) or array.ndim != 2:
        raise ValueError(f"{name} must have the shape (rows, actions), with True where an action is allowed.")
    if array.dtype != bool:
        refuse_rows(name, array, lambda chunk: (chunk != 0) & (chunk != 1), "is neither true nor false")
    return array.astype(bool, copy=False)


def check_masks(fields: Fields, space: Any) -> None:
    """The masks must fit `space`, allow each logged action, and leave something to do next."""
    width = parts(space)[-1].stop
    for name in filter(fields.__contains__, MASKS):
        if fields[name].shape[1] != width:
            raise ValueError(
                f"{name} has {fields[name].shape[1]} columns, but {space} needs {width}. If those are not "
                "the actions that there are, state the action_space."
            )
    masks, actions = fields["action_masks"], fields["actions"]
    if not (allowed := allow(space, masks, actions)).all():
        row = allowed.argmin()
        raise ValueError(
            f"action_masks, row {row}: the mask forbids the logged action, {actions[row]}. True must mean "
            f"allowed. Rows like it: {np.count_nonzero(~allowed):,} of {len(allowed):,}."
        )
    if (following := fields.get("next_action_masks")) is None:
        return
    stuck = ~np.logical_and.reduce([following[:, part].any(axis=1) for part in parts(space)])
    if (going_on := stuck & ~fields.get("terminations", np.False_)).any():
        raise ValueError(
            f"next_action_masks, row {going_on.argmax()}: no action is allowed, yet the episode goes on."
        )
    if stuck.any():  # nothing after a termination counts, and an empty mask would give NaN
        fields["next_action_masks"] = following | stuck[:, None]


def following_masks(masks: np.ndarray, episode_ends: np.ndarray) -> np.ndarray:
    """Each row's next mask: the following row's inside an episode, and otherwise one that allows all."""
    if not len(episode_ends):
        return np.ones_like(masks)
    following = np.roll(masks, -1, axis=0)
    following[episode_ends] = True
    return following
