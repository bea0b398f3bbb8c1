"""Where episodes begin and end, and how."""

import warnings
from enum import StrEnum
from typing import Any

import numpy as np

from dualrl_plugins.data.fields import DataWarning, Fields, count_rows, leaves, map_leaves, rows_where, take
from dualrl_plugins.data.masks import MASKS
from dualrl_plugins.data.time_limits import time_limits

PER_STEP = (
    "observations",
    "actions",
    "rewards",
    "terminations",
    "truncations",
    "costs",
    "propensities",
    *MASKS,
)
MAX_REPEATS = 16  # of an action, by a wrapper that does not say so
UNFLAGGED = (
    "No column says how episodes end, so all count as cut short. If they ended for good, as when a customer "
    "leaves, name a column of terminations, or pass ends='terminated' (--ends terminated)."
)
ONE_STEP = (
    "If each row is a whole episode, load the log with one_step=True (--one-step), or give Dataset "
    "terminations=True. If a column tells episodes apart, name it under 'episodes' (--column episodes=NAME)."
)
MIN_CHAINED = 0.9  # rows are episodes when this share of the steps leads to the following row


class TimeoutAmbiguity(StrEnum):
    """What a file leaves open about time-outs."""

    MIXED_IN = "mixed_in"  # `terminations` marks them too
    UNMARKED = "unmarked"  # perhaps nothing marks them
    UNFLAGGED = "unflagged"  # the file only says where episodes end


class Ends(StrEnum):
    """How episodes end where the file leaves it open, and no env's time limit settles it."""

    TERMINATED = "terminated"
    TRUNCATED = "truncated"
    EARLY = "early"  # the longest episodes met the time limit, so the shorter ones terminated


def flags(fields: Fields) -> tuple[np.ndarray, np.ndarray]:
    """Terminations and truncations, all false where absent."""
    size = count_rows(fields["observations"])
    return fields.get("terminations", np.zeros(size, bool)), fields.get("truncations", np.zeros(size, bool))


def find_ends(fields: Fields) -> np.ndarray:
    """The last row of each episode, or no rows if these are independent transitions.

    An episode ends at a flag, and wherever the following row does not start from its next observation.
    """
    if "terminations" not in fields:
        return np.empty(0, int)
    ends = fields["terminations"] | fields["truncations"]
    if "next_observations" in fields:
        breaks, arrivals = np.zeros(len(ends) - 1, bool), dict(leaves(fields["next_observations"]))
        for name, array in leaves(fields["observations"]):
            breaks |= rows_where(_differ, array[1:], arrivals[name][:-1])
        unflagged = np.count_nonzero(~ends[:-1])
        chained = np.count_nonzero(~(ends[:-1] | breaks))
        if chained < MIN_CHAINED * unflagged or (not unflagged and fields["truncations"][:-1].any()):
            return np.empty(0, int)
        ends[:-1] |= breaks
    ends[-1] = True
    return np.flatnonzero(ends)


def _differ(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if left.dtype == right.dtype:
        return left != right
    return left.astype(np.float32) != right.astype(np.float32)


def first_rows(ends: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], ends + 1])[:-1]


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges from each start with each length, one after another."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


def close(fields: Fields, rows: np.ndarray) -> None:
    """Mark episodes as cut short at those of `rows` that carry no flag. Writes into `truncations`."""
    if len(rows):
        fields["truncations"][rows] |= ~fields["terminations"][rows]


def keep_rows(fields: Fields, kept: np.ndarray) -> None:
    """Leave out the other rows, and count them."""
    for name in filter(lambda name: fields.get(name) is not None, (*PER_STEP, "next_observations")):
        fields[name] = map_leaves(lambda array: array.compress(kept, axis=0), fields[name])
    fields["dropped_rows"] = fields.get("dropped_rows", 0) + int(np.count_nonzero(~kept))


def imply_next_observations(fields: Fields) -> int:
    """Take next observations from the following rows, drop the rows that have none, and count those.

    A terminal step repeats its own observation, since nothing that follows a termination counts.
    """
    terminations = fields["terminations"]
    usable = terminations | ~fields["truncations"]
    usable[-1] = terminations[-1]
    if not usable.any():
        raise ValueError("No row has a known next observation. Give next observations, or longer episodes.")
    dropped = np.flatnonzero(~usable)
    finals = dropped[(dropped > 0) & usable[dropped - 1] & ~terminations[dropped - 1]]
    cut_short = finals - 1 - np.searchsorted(dropped, finals)  # the rows before them, once those are gone
    sources = [
        name for name in ("observations", "action_masks") if name in fields and f"next_{name}" not in fields
    ]
    final_rows = {name: take(fields[name], finals) for name in sources}
    if len(dropped):
        final_rewards = fields["rewards"][finals] if "rewards" in fields else None
        for name in filter(fields.__contains__, PER_STEP):
            fields[name] = map_leaves(lambda array: array.compress(usable, axis=0), fields[name])
        fields["truncations"][cut_short] = True
        if final_rewards is not None:
            fields["dropped_rewards"] = np.zeros_like(fields["rewards"])
            fields["dropped_rewards"][cut_short] = final_rewards
    terminal = np.flatnonzero(fields["terminations"])

    def shifted(observations: np.ndarray, final: np.ndarray) -> np.ndarray:
        following = np.roll(observations, -1, axis=0)
        following[terminal], following[cut_short] = observations[terminal], final
        return following

    for name in sources:
        fields[f"next_{name}"] = map_leaves(shifted, fields[name], final_rows[name])
    if "action_masks" in sources:
        fields["next_action_masks"][terminal] = True
    return len(dropped)


def is_ambiguous(fields: Fields) -> bool:
    """Whether the doubt about time-outs matters. With next observations, unmarked ones do no harm."""
    if "ambiguity" not in fields:
        return False
    mixed_in = fields["ambiguity"] != TimeoutAmbiguity.UNMARKED and bool(fields["terminations"].any())
    return mixed_in or "next_observations" not in fields


def settle_without_env(fields: Fields, ends: Ends | None) -> None:
    """Take the ends that are in doubt as `ends` says. An end with no flag at all is no termination."""
    if fields.get("ambiguity") is None:
        return
    if ends is None:
        if fields["ambiguity"] != TimeoutAmbiguity.UNFLAGGED:
            return
        warnings.warn(UNFLAGGED, DataWarning, stacklevel=4)
    cut_short = fields["terminations"] & (fields.pop("ambiguity") != TimeoutAmbiguity.UNMARKED)
    if ends == Ends.TERMINATED:
        return
    if ends == Ends.EARLY and len(last_rows := find_ends(fields)):
        lengths = np.diff(last_rows, prepend=-1)
        cut_short[last_rows[(lengths < lengths.max()) | (lengths == 1)]] = False
    fields["terminations"] = fields["terminations"] & ~cut_short
    fields["truncations"] = fields["truncations"] | cut_short


def settle_time_outs(fields: Fields, env: Any) -> None:
    """Where in doubt, flag as truncated and not as terminated each step that reached the env's time limit."""
    if "ambiguity" not in fields:
        return
    enforced, usual = time_limits(env)
    if (limit := enforced or usual) is None:
        return
    ends, must_fit = (
        find_ends(fields),
        fields["ambiguity"] != TimeoutAmbiguity.UNMARKED and is_ambiguous(fields),
    )
    if not len(ends):
        if must_fit:
            raise ValueError(
                "This data marks time-outs and terminations alike, and its rows are not episodes in order, "
                "so no time limit tells them apart. If only terminations are marked, name the field so."
            )
        return
    starts = first_rows(ends)
    lengths = ends + 1 - starts
    if lengths.max() > limit:
        if must_fit and enforced:
            raise ValueError(
                f"The episode from row {starts[lengths.argmax()]} has {lengths.max()} steps, but the env's "
                f"time limit is {limit}. Pass the env that made the data, with the same max_episode_steps."
            )
        if "next_observations" in fields or not enforced:
            return  # the episode really went on
    longest = lengths.max()
    if (
        must_fit
        and 1 < longest < limit
        and longest in -(-limit // np.arange(2, MAX_REPEATS + 1))
        and np.count_nonzero(lengths == longest) >= max(3, len(ends) / 2)
    ):
        raise ValueError(
            f"Most episodes end at step {longest}, an even part of the env's time limit of {limit}. If a "
            f"wrapper repeats actions, wrap the env in TimeLimit(env, {longest}). If those are "
            "terminations, name the field so."
        )
    counts = lengths // limit
    time_outs = np.zeros(ends[-1] + 1, bool)
    time_outs[np.repeat(starts, counts) + limit * spans(np.ones_like(counts), counts) - 1] = True
    fields["terminations"] = fields["terminations"] & ~time_outs
    fields["truncations"] = fields["truncations"] | time_outs
