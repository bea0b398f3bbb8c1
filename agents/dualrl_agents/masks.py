"""Action masks as an agent gets them: from its caller, and from its envs."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from dualrl_plugins.data.masks import parts
from dualrl_plugins.data.replay import Transitions


def check(masks: Any, space: spaces.Space, n_rows: int) -> np.ndarray:
    """One mask, or one for each row, as booleans of shape (rows, actions)."""
    columns, given = parts(space), np.asarray(masks)
    shape = n_rows, columns[-1].stop
    if given.shape not in (shape, shape[1:]):
        raise ValueError(f"action_masks must have the shape {shape} or {shape[1:]} here, not {given.shape}.")
    if given.dtype != bool and (given.dtype.kind not in "iuf" or ((given != 0) & (given != 1)).any()):
        raise ValueError("action_masks must hold True, where an action is allowed, and False.")
    allowed = given.astype(bool, copy=False) if given.ndim == 2 else np.tile(given.astype(bool), (n_rows, 1))
    for part in columns:
        if not (possible := allowed[:, part].any(axis=1)).all():
            raise ValueError(f"Row {possible.argmin()} of action_masks allows no action in {space}.")
    return allowed


def read(env: VecEnv, space: spaces.Space) -> np.ndarray:
    """What each env allows now."""
    return check(np.stack([np.ravel(mask) for mask in env.env_method("action_masks")]), space, env.num_envs)


def attach(step: Transitions, before: np.ndarray, after: np.ndarray, infos: Any) -> Transitions:
    """A VecEnv resets before it can say what its last state allowed, so the step's own masks stand in."""
    reached = after.copy()
    for row in np.flatnonzero(step.terminations | step.truncations):
        reached[row] = np.ravel(infos[row].get("terminal_action_masks", before[row]))
    return step._replace(action_masks=before, next_action_masks=reached)
