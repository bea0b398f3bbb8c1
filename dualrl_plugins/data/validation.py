"""The checks that every dataset passes, wherever it came from."""

from dualrl_plugins.data.conform import conform
from dualrl_plugins.data.episodes import flags
from dualrl_plugins.data.fields import Fields, as_field, as_flags, as_reals, check_lengths, row_shapes

OBSERVED = ("observations", "next_observations", "initial_observations")
PER_ROW = {
    "observations": as_field,
    "actions": as_field,
    "rewards": as_reals,
    "next_observations": as_field,
    "terminations": as_flags,
    "truncations": as_flags,
    "costs": lambda name, values: as_reals(name, values, max_axes=2),
    "dropped_rewards": as_reals,  # at a row whose successor was dropped, that successor's reward
}


def validate(fields: Fields) -> None:
    """Turn `fields` into checked arrays, in place. Absent fields go, and the two flags come as a pair."""
    for name in [name for name, value in fields.items() if value is None]:
        del fields[name]
    for name in ("observations", "actions"):
        if name not in fields:
            raise ValueError(f"The data has no {name}.")
    for name, convert in (PER_ROW | {"initial_observations": as_field}).items():
        if name in fields:
            fields[name] = convert(name, fields[name])
    check_lengths({name: fields[name] for name in PER_ROW if name in fields})
    if "initial_observations" in fields:
        check_lengths({"initial_observations": fields["initial_observations"]})
    if "action_space" in fields:
        fields["actions"] = conform("actions", fields["actions"], fields["action_space"])
    for name in filter(fields.__contains__, OBSERVED):
        if "observation_space" in fields:
            fields[name] = conform(name, fields[name], fields["observation_space"])
        shapes, expected = row_shapes(fields[name]), row_shapes(fields["observations"])
        if shapes != expected:
            raise ValueError(f"{name} has rows of shape {shapes}, but observations has {expected}.")
    if fields.keys() & {"terminations", "truncations", "next_observations"}:
        fields["terminations"], fields["truncations"] = flags(fields)
