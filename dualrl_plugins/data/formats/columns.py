"""Which columns of a table play which role, as far as their names say."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from dualrl_plugins.data.formats.layout import ALIASES, field_named

# A field comes from one column, from a list of them side by side, or for a Dict space from a dict of those.
ColumnMap = Mapping[str, Any]
Roles = dict[str, Any]  # the same, with positions for names
NAMED_PARTS = ("observations", "next_observations", "action_masks", "next_action_masks")
NUMBERED_PARTS = (*NAMED_PARTS, "actions", "costs")
FIELDS = [field for field in ALIASES if field != "initial_observations"]
ROLES = [*FIELDS, "order", "categories", "ignore"]
HOW_TO_MAP = (
    "columns={'observations': ['x', 'v'], 'actions': 'force', 'episodes': 'run'}, or on the command line "
    "--column actions=force"
)
BOOKKEEPING = re.compile(
    r"|unnamed \d+|index level \d+|level \d+|(.+ )?(id|uuid|index|idx|timestamp|is pad)|.+ at"
)


class MissingColumnError(ValueError):
    """The names at hand lack a column that is needed."""


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def is_bookkeeping(name: str) -> bool:
    return bool(BOOKKEEPING.fullmatch(" ".join(words(name))))


def names_in(source: Any) -> Iterator[Any]:
    """Every column that a field's source, or a whole column map, uses."""
    if isinstance(source, Mapping | list | tuple):
        for part in source.values() if isinstance(source, Mapping) else source:
            yield from names_in(part)
    else:
        yield source


def map_columns(function: Any, source: Any) -> Any:
    if isinstance(source, Mapping):
        return {key: map_columns(function, part) for key, part in source.items()}
    return (
        [map_columns(function, part) for part in source]
        if isinstance(source, list | tuple)
        else function(source)
    )


def checked_roles(chosen: ColumnMap) -> dict[str, Any]:
    roles = {name if name in ROLES else field_named(name) or name: source for name, source in chosen.items()}
    if unknown := [name for name in roles if name not in ROLES]:
        raise ValueError(
            f"columns maps fields to columns, and {unknown[0]!r} is not one of: {', '.join(ROLES)}."
        )
    return roles


def position(wanted: Any, header: list[str]) -> int:
    """The column with that name, in whatever case and spacing, or else with that number."""
    name = " ".join(str(wanted).split())
    places = [place for place, other in enumerate(header) if other == name] or [
        place for place, other in enumerate(header) if words(other) == words(name) and words(name)
    ]
    if not places and name.isdecimal() and int(name) < len(header):
        return int(name)
    if not places:
        raise MissingColumnError(f"There is no column {wanted!r}: the columns are {_shown(header)}.")
    if len(places) > 1:
        raise ValueError(f"{len(places)} columns are named {wanted!r}.")
    return places[0]


def _shown(header: list[str]) -> str:
    return ", ".join([name for name in header if name][:40])


def match_columns(header: list[str], chosen: ColumnMap, needed: str = "actions") -> Roles:
    """Each role's positions in `header`: as `chosen`, else by conventional names."""
    roles = map_columns(lambda name: position(name, header), chosen)
    taken = set(names_in({role: source for role, source in roles.items() if role != "categories"}))
    candidates = _candidates({place: name for place, name in enumerate(header) if place not in taken})
    if needed not in roles and needed not in candidates:
        raise MissingColumnError(
            f"No column holds the {needed}: the columns are {_shown(header)}. "
            f"Use a conventional name ({', '.join(ALIASES[needed].split())}), or pass {HOW_TO_MAP}."
        )
    for field, parts in candidates.items():
        if field not in roles and not (field == "steps" and "order" in roles):
            roles[field] = _choose(field, parts, header)
    return roles


def pair_next_observations(roles: Roles, header: list[str]) -> None:
    """Take each next observation from the column named after its observation's, whatever their order."""
    guessed = roles.get("next_observations")
    suffixes = {_split(header[place])[1]: place for place in names_in(guessed) if place is not None}
    spelled = {tuple(words(name)): place for place, name in enumerate(header)}

    def partner(place: int) -> int | None:
        field, suffix = _split(header[place])
        if field == "observations" and suffix in suffixes:
            return suffixes[suffix]
        name = words(header[place])
        return spelled.get(("next", *name), spelled.get((*name, "next")))

    paired = map_columns(partner, roles["observations"])
    if None not in names_in(paired):
        roles["next_observations"] = paired
    elif guessed is not None and not (isinstance(guessed, int) and isinstance(roles["observations"], int)):
        raise ValueError(
            f"It is unclear how the columns {_shown([header[place] for place in names_in(guessed)])} pair "
            "with the observations. List them in that order under 'next_observations', or under 'ignore'."
        )


def _split(name: str) -> tuple[str | None, int | str]:
    """A name's field and suffix. The suffixes of `obs`, `obs_2` and `obs_x` are "", 2 and "x"."""
    parts = words(name)
    for length in range(len(parts), 0, -1):
        if (field := field_named("".join(parts[:length]))) in FIELDS:
            suffix = "_".join(parts[length:])
            return field, int(suffix) if suffix.isdecimal() else suffix
    return None, ""


def _candidates(names: dict[int, str]) -> dict[str, list[tuple[int | str, int]]]:
    """(suffix, position) pairs by field."""
    candidates = defaultdict(list)
    for place, name in names.items():
        field, suffix = _split(name)
        if field and (suffix == "" or field in (NUMBERED_PARTS if isinstance(suffix, int) else NAMED_PARTS)):
            candidates[field].append((suffix, place))
    for field in NAMED_PARTS[:2]:  # `state_id` is the observation only if nothing else is
        if real := [
            (suffix, place) for suffix, place in candidates.get(field, ()) if not is_bookkeeping(names[place])
        ]:
            candidates[field] = real
    return candidates


def _choose(field: str, parts: list[tuple[Any, int]], names: list[str]) -> int | list[int]:
    kinds = {"whole" if suffix == "" else type(suffix) for suffix, _ in parts}
    if field == "steps":
        parts = parts[:1]  # any counter gives the order
    if len(kinds) > 1 or max(Counter(suffix for suffix, _ in parts).values()) > 1:
        rivals = ", ".join(names[place] for _, place in parts[:10])
        raise ValueError(
            f"It is unclear which of these columns hold the {field}: {rivals}. Pass {HOW_TO_MAP}."
        )
    return parts[0][1] if kinds == {"whole"} else [place for _, place in sorted(parts)]
