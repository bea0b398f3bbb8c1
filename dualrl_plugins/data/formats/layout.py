"""The names that other programs give to fields, and what their ways of marking episodes mean."""

import re
from collections.abc import Iterable

import numpy as np

from dualrl_plugins.data.episodes import TimeoutAmbiguity
from dualrl_plugins.data.fields import Fields, as_flags, check_lengths

ALIASES = {
    "observations": "observation obs state",
    "actions": "action act",
    "rewards": "reward rew",
    "next_observations": "next_observation next_obs next_state new_obs observation_next obs_next state_next",
    "terminations": "termination terminated terminal",
    "truncations": "truncation truncated timeout timed_out",
    "dones": "done",
    "costs": "cost",
    "action_masks": "action_mask",
    "next_action_masks": "next_action_mask",
    "propensities": "propensity propensities propensity_score pscore",
    "episode_starts": "episode_start",
    "episodes": "episode episode_id episode_index episode_number ep eps_id trajectory trajectory_id traj_id",
    "steps": "step step_id step_index timestep t",
    "initial_observations": "initial_observation",
}
_FIELD_NAMED = {
    alias.replace("_", "") + plural: field
    for field, aliases in ALIASES.items()
    for alias in aliases.split()
    for plural in ("", "s")
}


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


def mark_episodes(fields: Fields) -> Fields:
    """Replace `dones` and `episode_starts` by the two flags, and record what stays in doubt."""
    names = ("terminations", "truncations", "dones", "episode_starts")
    marks = {name: as_flags(name, fields.pop(name)) for name in names if name in fields}
    if not marks:
        return fields
    check_lengths({"actions": fields["actions"]} | marks)
    terminations, truncations, dones, starts = map(marks.get, names)
    ends = dones if starts is None else np.append(starts[1:], True)
    doubt = None
    if terminations is None and ends is not None:
        terminations = ends if dones is None else dones
        if truncations is None:
            doubt = TimeoutAmbiguity.MIXED_IN if starts is None or terminations.any() else None
        else:
            terminations = terminations & ~truncations
    if ends is not None and terminations is not None:
        cut_short = (ends if dones is None else ends | dones) & ~terminations
        truncations = cut_short if truncations is None else truncations | cut_short
    elif truncations is None:
        doubt = TimeoutAmbiguity.UNMARKED
    fields.update(terminations=terminations, truncations=truncations, ambiguity=doubt)
    return fields
