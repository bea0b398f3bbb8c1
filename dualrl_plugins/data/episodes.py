"""Where episodes begin and end, and how."""

from enum import StrEnum

import numpy as np

from dualrl_plugins.data.fields import Fields, count_rows, leaves, rows_where, take

LEAST_CHAINED = 0.9  # rows are episodes when this share of the steps leads to the following row


class Doubt(StrEnum):
    """What a file leaves open about time-outs."""

    MIXED_IN = "mixed_in"  # `terminations` marks them too
    UNMARKED = "unmarked"  # perhaps nothing marks them


def flags(fields: Fields) -> tuple[np.ndarray, np.ndarray]:
    """Terminations and truncations, all false where absent."""
    size = count_rows(fields["actions"])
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
        if chained < LEAST_CHAINED * unflagged or (not unflagged and fields["truncations"][:-1].any()):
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


def imply_next_observations(fields: Fields) -> int:
    """Take next observations from the following rows, drop the rows that have none, and count those.

    A terminal step repeats its own observation, since nothing that follows a termination counts.
    """
    terminations = fields["terminations"]
    usable = terminations | ~fields["truncations"]
    usable[-1] = terminations[-1]
    if not usable.any():
        raise ValueError("No row has a known next observation. Give next observations, or longer episodes.")
    following = np.flatnonzero(usable)
    following += ~terminations[usable]
    next_observations, cut_short = take(fields["observations"], following), ~usable[following]
    if not usable.all():
        if "rewards" in fields:
            dropped_rewards = fields["rewards"][following] * cut_short
        for name in ("observations", "actions", "rewards", "terminations", "truncations", "costs"):
            if name in fields:
                fields[name] = take(fields[name], usable)
        fields["truncations"] |= cut_short
        if "rewards" in fields:
            fields["dropped_rewards"] = dropped_rewards
    fields["next_observations"] = next_observations
    return len(usable) - len(following)


def settle_time_outs(fields: Fields, ends: np.ndarray, limit: int | None, doubt: Doubt) -> None:
    """Flag as truncated, and not as terminated, each step at which an episode reached the time limit."""
    if limit is None:
        return
    if not len(ends):
        raise ValueError(
            "This data marks time-outs and terminations alike, and its rows are not episodes in order, so no "
            "time limit can tell them apart. If only terminations are marked, name the field 'terminations'."
        )
    starts = first_rows(ends)
    lengths = ends + 1 - starts
    if lengths.max() > limit:
        if doubt == Doubt.MIXED_IN:
            raise ValueError(
                f"The episode from row {starts[lengths.argmax()]} has {lengths.max()} steps, but the env's "
                f"time limit is {limit}. Pass the env that made the data, with the same max_episode_steps."
            )
        if "next_observations" in fields:
            return  # these show that the episode went on, so the data was made with another limit
    counts = lengths // limit
    time_outs = np.zeros(ends[-1] + 1, bool)
    time_outs[np.repeat(starts, counts) + limit * spans(np.ones_like(counts), counts) - 1] = True
    fields["terminations"] = fields["terminations"] & ~time_outs
    fields["truncations"] = fields["truncations"] | time_outs
