"""Marks where and how the episodes of a table end, once its rows are in order."""

import numpy as np

from dualrl_plugins.data import episodes
from dualrl_plugins.data.fields import Fields, map_leaves, take
from dualrl_plugins.data.formats.layout import MARKS, drop_after_terminations, mark_episodes
from dualrl_plugins.data.formats.ordering import Arrangement


def mark_endings(fields: Fields, plan: Arrangement, closing: np.ndarray, whole_episodes: bool) -> None:
    """`closing` flags rows that hold only a final observation. With `whole_episodes`, a label has one."""
    flags = {"starts": plan.starts | fields.get("episode_starts", False), "first": plan.first_steps}
    for name, rows in (("gap", plan.gaps), ("unfinished", plan.unfinished)):
        flags[name] = np.zeros(len(closing), bool)
        flags[name][rows] = True
    if closing.any():
        flags = _fold_closing_rows(fields, flags, closing)
    fields["episode_starts"] = flags["starts"]
    mark_episodes(fields, flags["unfinished"])
    if flags["gap"].any():  # the row after a gap begins a piece of an episode, but is no start state
        fields["truncations"] |= flags["gap"]
        fields["initial_observations"] = take(fields["observations"], flags["first"])
    if "unknown" in flags:
        certain = fields["terminations"] & (fields["ambiguity"] is None)
        if (lost := flags["unknown"] & ~certain).any():
            episodes.close(fields, np.flatnonzero(lost[1:] & ~flags["starts"][1:]))
            episodes.keep_rows(fields, ~lost)
    elif whole_episodes:
        drop_after_terminations(fields, flags["starts"])


def _fold_closing_rows(
    fields: Fields, flags: dict[str, np.ndarray], closing: np.ndarray
) -> dict[str, np.ndarray]:
    """Give each closing row's observation, flags and reward to the step before it, and drop the row."""
    closers = np.flatnonzero(closing & ~flags["starts"])
    for name in filter(fields.__contains__, MARKS[:3]):
        fields[name][closers - 1] |= fields[name][closers]
    if "rewards" in fields:
        fields["rewards"][closers - 1] += fields["rewards"][closers]
    flags["starts"] = flags["starts"] | np.append(False, closing[:-1])
    flags["unfinished"][closers] = False
    if "next_observations" not in fields:
        stops = np.append(flags["starts"][1:], True) | flags["gap"]
        for name in filter(fields.__contains__, MARKS[:3]):
            stops = stops | (fields[name] & ~np.append(closing[1:], False))
        following = np.arange(len(closing)) + ~stops
        for name in filter(fields.__contains__, ("observations", "action_masks")):
            fields.setdefault(f"next_{name}", take(fields[name], following))
        flags["unknown"] = stops
    for name in fields:
        fields[name] = map_leaves(lambda array: array[~closing], fields[name])
    return take(flags, ~closing)
