"""The checks that every dataset passes, wherever it came from."""

import numpy as np

from dualrl_plugins.core.spaces import is_finite
from dualrl_plugins.data.conform import conform
from dualrl_plugins.data.episodes import flags
from dualrl_plugins.data.fields import (
    Fields,
    as_field,
    as_flags,
    as_reals,
    check_lengths,
    count_rows,
    refuse_rows,
    row_shapes,
)
from dualrl_plugins.data.inference import OBSERVED, infer_action_space, inferred_names
from dualrl_plugins.data.masks import as_masks, check_masks

PER_ROW = {
    "observations": as_field,
    "actions": as_field,
    "rewards": as_reals,
    "next_observations": as_field,
    "terminations": as_flags,
    "truncations": as_flags,
    "costs": lambda name, values: as_reals(name, values, max_axes=2),
    "action_masks": as_masks,
    "next_action_masks": as_masks,
    "propensities": as_reals,
    "dropped_rewards": as_reals,  # at a row whose successor was dropped, that successor's reward
}


def validate(fields: Fields) -> None:
    """Turn `fields` into checked arrays, in place. Absent fields go, and the two flags come as a pair."""
    for name in [name for name, value in fields.items() if value is None]:
        del fields[name]
    if "observations" not in fields:
        raise ValueError("The data has no observations.")
    if "actions" not in fields and (needing := sorted(fields.keys() & {"action_masks", "propensities"})):
        raise ValueError(f"The data has {needing[0]}, but no actions.")
    if fields.get("terminations") is True:  # each row is a whole episode
        fields["observations"] = as_field("observations", fields["observations"])
        fields["terminations"] = np.ones(count_rows(fields["observations"]), bool)
    for name, convert in (PER_ROW | {"initial_observations": as_field}).items():
        if name in fields:
            fields[name] = convert(name, fields[name])
    check_lengths({name: fields[name] for name in PER_ROW if name in fields})
    if "initial_observations" in fields:
        check_lengths({"initial_observations": fields["initial_observations"]})
    if fields.keys() >= {"action_space", "actions"}:
        fields["actions"] = conform("actions", fields["actions"], fields["action_space"])
    stated = "observation_space" not in inferred_names(fields)
    for name in filter(fields.__contains__, OBSERVED):
        if "observation_space" in fields:
            fields[name] = conform(name, fields[name], fields["observation_space"], stated)
        shapes, expected = row_shapes(fields[name]), row_shapes(fields["observations"])
        if shapes != expected:
            raise ValueError(f"{name} has rows of shape {shapes}, but observations has {expected}.")
    if fields.keys() & {"terminations", "truncations", "next_observations"}:
        fields["terminations"], fields["truncations"] = flags(fields)
    if "next_action_masks" in fields and "action_masks" not in fields:
        raise ValueError("The data has next_action_masks, but no action_masks.")
    if fields.keys() & {"action_masks", "propensities"}:
        _check_choices(fields)


def _check_choices(fields: Fields) -> None:
    space = fields["action_space"] if "action_space" in fields else infer_action_space(fields)
    if "action_masks" in fields:
        check_masks(fields, space)
    if "propensities" in fields:
        most = 1 + 1e-6 if is_finite(space) else float("inf")  # a continuous action's is a density
        fault = "is not a probability above 0"
        refuse_rows("propensities", fields["propensities"], lambda p: (p <= 0) | (p > most), fault)
