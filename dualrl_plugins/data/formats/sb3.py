"""Reads a Stable-Baselines3 replay buffer."""

from typing import Any

import numpy as np
from gymnasium import spaces

from dualrl_plugins.data.episodes import TimeoutAmbiguity
from dualrl_plugins.data.fields import Fields, take
from dualrl_plugins.data.rows import unweave


def read_replay_buffer(buffer: Any) -> Fields:
    if not hasattr(buffer, "timeouts"):
        raise ValueError(f"Expected a Stable-Baselines3 ReplayBuffer or DictReplayBuffer, not {buffer!r}.")
    if not buffer.size():
        raise ValueError("The dataset is empty: the replay buffer holds no steps.")
    times = (np.arange(buffer.size()) + buffer.pos * buffer.full) % buffer.buffer_size  # oldest first
    if buffer.full and buffer.optimize_memory_usage:
        times = times[1:]  # its observation gave way to the newest next observation
    ended, timed_out = buffer.dones.astype(bool), buffer.timeouts.astype(bool)
    streams = {
        "observations": buffer.observations,
        "actions": buffer.actions,
        "rewards": buffer.rewards,
        "terminations": ended & ~timed_out,
        "truncations": timed_out,
    }
    if not buffer.optimize_memory_usage:  # that mode overwrites each episode's final observation
        streams["next_observations"] = buffer.next_observations
    # Once the buffer has wrapped around, each env's oldest episode has lost its start.
    is_start = np.vstack([np.full(buffer.n_envs, not buffer.full), ended[times[:-1]]])
    usable = np.ones_like(is_start)
    if buffer.full and not buffer.handle_timeout_termination:
        usable = ~ended[times] | (is_start.cumsum(axis=0) > 0)  # so its length cannot tell how it ended
    fields = unweave(streams, times, usable)
    if not usable.all():
        kept = usable.T.ravel()
        fields["truncations"][(kept.cumsum() - 1)[np.flatnonzero(~kept[1:] & kept[:-1])]] = True
    if is_start.any():
        fields["initial_observations"] = take(fields["observations"], is_start.T[usable.T])
    fields["actions"] = _env_actions(fields["actions"], buffer.action_space)
    return fields | {
        "observation_space": buffer.observation_space,
        "action_space": buffer.action_space,
        "ambiguity": None if buffer.handle_timeout_termination else TimeoutAmbiguity.MIXED_IN,
        "dropped_rows": int(np.count_nonzero(~usable)),
    }


def _env_actions(stored: np.ndarray, space: Any) -> np.ndarray:
    """The buffer holds continuous actions flat, and rescaled to ±1."""
    if not isinstance(space, spaces.Box):
        return stored
    return space.low + (stored.reshape(-1, *space.shape) + 1) / 2 * (space.high - space.low)
