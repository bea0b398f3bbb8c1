"""Which columns of a table make up which field."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dualrl_plugins.data.formats.layout import ALIASES, field_named

# A field comes from one column, from a list of them side by side, or for a Dict space from a dict of those.
ColumnMap = Mapping[str, Any]
VECTORS = ("observations", "next_observations", "actions", "costs")
TABLE_FIELDS = [field for field in ALIASES if field != "initial_observations"]
HOW_TO_MAP = "columns={'observations': ['x', 'v'], 'actions': 'force', 'episodes': 'run'}"


class MissingColumnError(ValueError):
    """The names at hand lack a column that is needed."""


def names_in(source: Any) -> Iterator[Any]:
    """Every column that a field's source, or a whole column map, uses."""
    if isinstance(source, Mapping | list | tuple):
        for part in source.values() if isinstance(source, Mapping) else source:
            yield from names_in(part)
    else:
        yield source


def match_columns(header: Sequence[Any], chosen: ColumnMap | None) -> dict[str, Any]:
    """For each field the positions of its columns in `header`: as `chosen`, else by conventional names."""
    names = [" ".join(str(name).split()) for name in header]
    found = {_checked_field(field): _positions(source, names) for field, source in (chosen or {}).items()}
    taken = set(names_in(found))
    candidates = _candidates({place: name for place, name in enumerate(names) if place not in taken})
    for field in ("observations", "actions"):
        if field not in found and field not in candidates:
            raise MissingColumnError(
                f"No column holds the {field}: the columns are {', '.join(names[:40])}. "
                f"Use a conventional name ({', '.join(ALIASES[field].split())}), or pass {HOW_TO_MAP}."
            )
    for field, parts in candidates.items():
        if field not in found:
            found[field] = _choose(field, parts, names)
    return found


def _checked_field(name: str) -> str:
    field = field_named(name)
    if field not in TABLE_FIELDS:
        raise ValueError(
            f"columns maps fields to columns, and {name!r} is not one of: {', '.join(TABLE_FIELDS)}."
        )
    return field


def _positions(source: Any, names: list[str]) -> Any:
    if isinstance(source, Mapping):
        return {key: _positions(part, names) for key, part in source.items()}
    if isinstance(source, list | tuple):
        return [_positions(part, names) for part in source]
    wanted = " ".join(str(source).split())
    places = [place for place, name in enumerate(names) if name == wanted] or [
        place for place, name in enumerate(names) if name.lower() == wanted.lower()
    ]
    if not places:
        raise MissingColumnError(f"There is no column {source!r}: the columns are {', '.join(names[:40])}.")
    if len(places) > 1:
        raise ValueError(f"{len(places)} columns are named {source!r}.")
    return places[0]


def _candidates(names: dict[int, str]) -> dict[str, list[tuple[int | str, int]]]:
    """(suffix, position) pairs by field. The suffixes of `obs`, `obs_2` and `obs_x` are "", 2 and "x"."""
    candidates = defaultdict(list)
    for place, name in names.items():
        words = re.findall(r"[^\W\d_]+|\d+", name.lower())
        for length in range(len(words), 0, -1):
            field, suffix = field_named("".join(words[:length])), "_".join(words[length:])
            if field in TABLE_FIELDS:
                numbered = suffix.isdecimal()
                if not suffix or field in (VECTORS if numbered else VECTORS[:2]):
                    candidates[field].append((int(suffix) if numbered else suffix, place))
                break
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
