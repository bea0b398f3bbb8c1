"""The names that other programs give to fields, and what their ways of marking episodes mean."""

import re
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from dualrl_plugins.data.episodes import TimeoutAmbiguity, keep_rows
from dualrl_plugins.data.fields import DataWarning, Fields, as_flags, check_lengths, count_rows, join

MARKS = ("terminations", "truncations", "dones", "episode_starts")
ALIASES = {
    "observations": "observation obs state state_feature",
    "actions": "action act",
    "rewards": "reward rew",
    "next_observations": "next_observation next_obs next_state new_obs observation_next obs_next state_next",
    "terminations": "termination terminated terminal is_terminal is_terminated churned",
    "truncations": "truncation truncated timeout timed_out is_truncated is_timeout time_limit_truncated",
    "dones": "done is_done is_last game_over episode_end episode_done episode_terminal",
    "costs": "cost",
    "action_masks": "action_mask",
    "next_action_masks": "next_action_mask",
    "propensities": "propensity propensities propensity_score pscore action_prob action_probability",
    "episode_starts": "episode_start is_first",
    "episodes": "episode episode_id episode_index episode_number ep eps_id trajectory trajectory_id traj_id",
    "steps": "step step_id step_index step_number timestep frame_index transition_number",
    "initial_observations": "initial_observation",
}
_FIELD_NAMED = {
    alias.replace("_", "") + plural: field
    for field, aliases in ALIASES.items()
    for alias in aliases.split()
    for plural in ("", "s")
}


class Arrays(dict):
    """What a reader gives for a file that is no table: a dataset's fields, by name."""


def field_named(name: str) -> str | None:
    """The field that `name` stands for, whatever its case, spacing and punctuation."""
    return _FIELD_NAMED.get(re.sub(r"[\W_]", "", name.lower()))


def array_field(key: str) -> str | None:
    """The field that an archive's key, such as `obs` or `observations/image`, belongs to."""
    field = field_named(key.split("/")[0])
    return None if field in ("episodes", "steps") else field  # in an archive these are often mere counts


def gather(arrays: dict[str, np.ndarray], keys: Iterable[str]) -> Fields:
    """`arrays` by field, with a dict for keys such as `observations/image`. `keys` are all the file has."""
    fields: Fields = {}
    for name, field in nest(arrays).items():
        known = array_field(name) or name
        if known in fields:
            raise ValueError(f"The file gives {known} twice, once as {name!r}.")
        fields[known] = field
    for name in ("observations", "actions"):
        if name not in fields:
            raise ValueError(f"The file has no {name}. Its keys are: {', '.join(list(keys)[:30])}.")
    return fields


def nest(arrays: dict[str, np.ndarray]) -> Fields:
    nested: Fields = {}
    for key, array in arrays.items():
        *parents, last = key.split("/")
        level = nested
        for parent in parents:
            level = level.setdefault(parent, {})
        level[last] = array
    return nested


def mark_episodes(fields: Fields, unfinished: Any = -1) -> Fields:
    """Replace `dones` and `episode_starts` by the two flags, and record what stays in doubt.

    At the `unfinished` rows the log may just have stopped, so only a flag makes a termination there.
    """
    marks = {name: as_flags(name, fields.pop(name)) for name in MARKS if name in fields}
    if not marks:
        return fields
    check_lengths({"actions": fields["actions"]} | marks)
    terminations, truncations, dones, starts = map(marks.get, MARKS)
    ends = dones if starts is None else np.append(starts[1:], True)
    ambiguity = None
    if terminations is None and ends is not None:
        terminations = (ends if dones is None else dones).copy()
        if dones is None:
            terminations[unfinished] = False
        if truncations is not None:
            terminations &= ~truncations
        elif dones is None:
            ambiguity = TimeoutAmbiguity.UNFLAGGED
        elif starts is None or terminations.any():
            ambiguity = TimeoutAmbiguity.MIXED_IN
    if ends is not None and terminations is not None:
        cut_short = (ends if dones is None else ends | dones) & ~terminations
        truncations = cut_short if truncations is None else truncations | cut_short
    elif truncations is None:
        ambiguity = TimeoutAmbiguity.UNMARKED
    fields.update(terminations=terminations, truncations=truncations, ambiguity=ambiguity)
    if starts is None and ambiguity is None and terminations is not None and truncations is not None:
        resets = np.flatnonzero(truncations)
        # Time-outs that keep their beat through terminations show that those reset nothing, as in AntMaze.
        if len(resets) > 1 and np.ptp(np.diff(resets, prepend=-1)) <= 1:
            drop_after_terminations(fields, np.append(True, truncations[:-1]), least_share=0.5)
    return fields


def drop_after_terminations(
    fields: Fields, starts: np.ndarray, least_share: float = 1.0
) -> np.ndarray | None:
    """Where the flag stays on until the env is reset, keep each episode up to its first. Gives those rows.

    It counts as staying on if, in `least_share` of the cases, the episode's next row has it too.
    """
    flagged = fields["terminations"]
    inside = np.flatnonzero(flagged[:-1] & ~starts[1:])
    if not len(inside) or flagged[inside + 1].mean() < least_share or flagged[starts].mean() > 0.5:
        return None
    before = np.cumsum(flagged) - flagged
    kept = before == np.maximum.accumulate(before * starts)
    keep_rows(fields, kept)
    message = f"Left out {np.count_nonzero(~kept):,} rows that follow their episode's termination."
    warnings.warn(message, DataWarning, stacklevel=2)
    return kept


def join_episodes(episodes: list[Fields]) -> Fields:
    """Whole episodes, each given as arrays by field, as one set of fields with `episode_starts`."""
    for index, episode in enumerate(episodes):
        check_lengths({f"episode {index}'s {name}": field for name, field in episode.items()})
    names = [name for name in episodes[0] if all(name in episode for episode in episodes)]
    starts = np.concatenate([np.arange(count_rows(episode["actions"])) == 0 for episode in episodes])
    return {name: join([episode.pop(name) for episode in episodes], name) for name in names} | {
        "episode_starts": starts
    }
