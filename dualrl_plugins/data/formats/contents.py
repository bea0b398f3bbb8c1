"""Reads a table's observations, actions and what goes with them, and says how each column was read."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dualrl_plugins.data.fields import Fields, as_reals, map_leaves, refuse_rows
from dualrl_plugins.data.formats import cells
from dualrl_plugins.data.formats.columns import names_in
from dualrl_plugins.data.formats.guards import check_fits
from dualrl_plugins.data.formats.source import Source
from dualrl_plugins.data.masks import as_masks
from dualrl_plugins.data.schema import Schema
from dualrl_plugins.data.schema.actions import Actions
from dualrl_plugins.data.schema.encoding import Column, Encoding
from dualrl_plugins.data.schema.values import Categories, Days, Values, joined, listed

type Reorder = Callable[[Any], Any]


def read_observations(source: Source, fields: Fields, in_order: Reorder) -> Any:
    """Adds the observations, and any next ones, to `fields`. Gives their encoding."""
    roles = [role for role in ("observations", "next_observations") if role in source.roles]
    shapes = [map_leaves(lambda places: np.size(places), source.roles[role]) for role in roles]
    if shapes[0] != shapes[-1]:
        raise ValueError("observations and next_observations must name as many columns, under the same keys.")

    def taken(role: str, place: int) -> Values:
        values = in_order(source.parsed(role, place))
        source.release(place)
        return values

    def encoded(*sources: Any) -> list[Any]:
        places = [list(names_in(each)) for each in sources]
        parsed = [[taken(role, place) for place in each] for role, each in zip(roles, places, strict=True)]
        names, bare = [source.header[place] for place in places[0]], isinstance(sources[0], int)
        seen = [
            each[0] if isinstance(each[0], dict) or np.ndim(_numbers(each[0])) > 1 else joined(each)
            for each in zip(*parsed, strict=True)
        ]
        encoding = Encoding.fit(names, seen, bare)
        del seen
        if encoding.dtype:
            size = 2 * len(source.closing) * sum(encoding.widths) * np.dtype(encoding.dtype).itemsize
            widest = max(encoding.columns, key=lambda column: column.width).name
            check_fits("The table", {f"the column {widest}": size * (not encoding.bare)})
        return [encoding, *(encoding.encode(each) for each in parsed)]

    results = map_leaves(encoded, *(source.roles[role] for role in roles))
    for index, role in enumerate(roles, 1):
        fields[role] = map_leaves(lambda result, index=index: result[index], results)
    return map_leaves(lambda result: result[0], results)


def _numbers(values: Values) -> Any:
    return (
        values.codes
        if isinstance(values, Categories)
        else values.days
        if isinstance(values, Days)
        else values
    )


def read_choices(
    source: Source, fields: Fields, loose_masks: list[int], in_order: Reorder, labels: Any
) -> Actions:
    """Adds actions, rewards, costs, masks and propensities. `loose_masks` count if they name an action."""
    roles, names = source.roles, source.names("actions")
    if isinstance(roles["actions"], Mapping):
        actions = Actions(names)
        chosen = map_leaves(lambda places: _side_by_side(source, places), roles["actions"])
    else:
        parsed = [action_values(source, place) for place in source.places("actions")]
        quantities = source.plain or any(isinstance(values, dict) for values in parsed)
        actions = Actions(names) if quantities else Actions.fit(names, parsed)
        if labels and len(labels) == len(names):
            actions = Actions(names, labels)
        if actions.labels and len(names) == 1 and loose_masks:
            named = actions.with_masks([source.header[place] for place in loose_masks], len(loose_masks))
            if named and (places := named.mask_places or _all_numbered(actions, source, loose_masks)):
                stems = {source.header[loose_masks[place]][:3] for place in places if place >= 0}
                roles["action_masks"] = [place for place in loose_masks if source.header[place][:3] in stems]
        actions = _read_masks(source, fields, actions, in_order)
        chosen = (
            parsed[0]
            if actions.labels is None and isinstance(roles["actions"], int)
            else actions.encode(parsed)
        )
        if actions.labels and isinstance(roles["actions"], int):
            chosen = chosen[:, 0]
    fields["actions"] = in_order(chosen)
    for role in filter(roles.__contains__, ("rewards", "costs", "propensities")):
        values = source.stacked(role, on_closing=role == "propensities")
        fields[role] = in_order(as_reals(role, values, max_axes=1 + (role == "costs")))
    if "probabilities" in roles and actions.plain and np.ndim(chosen) == 1 and actions.labels:
        chances = source.stacked("probabilities")  # some writers fill them with ones
        if (
            chances.ndim == 2
            and chances.shape[1] > chosen.max()
            and np.allclose(chances.sum(axis=1), 1, atol=1e-3)
        ):
            fields["propensities"] = in_order(chances[np.arange(len(chosen)), chosen])
    return actions


def _all_numbered(actions: Actions, source: Source, places: list[int]) -> list[int]:
    numbered = all(source.header[place].endswith(str(index)) for index, place in enumerate(places))
    return list(range(len(places))) * numbered


def _side_by_side(source: Source, places: Any) -> Any:
    columns = [source.numbers("actions", place) for place in names_in(places)]
    return columns[0] if isinstance(places, int) else np.column_stack(columns)


def action_values(source: Source, place: int) -> Values:
    title, column, mark = source.title("actions", place), source.acted(place), source.table.mark
    if source.plain:
        return cells.to_field(title, column, mark)
    if (empty := cells.blank(column)).any():
        raise ValueError(f"{title}, row {empty.argmax()}: the cell is empty.")
    values = cells.parse(title, column, mark, "category" if cells.is_worded(column) else None)
    if isinstance(values, np.ndarray):
        refuse_rows(title, values, np.isnan, "is not a number")
        if (
            source.closing.any()
            and not cells.is_text(column)
            and (values % 1 == 0).all()
            and values.ndim == 1
        ):
            values = values.astype(np.int64)  # a data frame turns whole numbers into floats to hold the gaps
    return (
        cells.as_categories(values)
        if place in source.places("categories") and not isinstance(values, Days)
        else values
    )


def _read_masks(source: Source, fields: Fields, actions: Actions, in_order: Reorder) -> Actions:
    for role in filter(source.roles.__contains__, ("action_masks", "next_action_masks")):
        masks = as_masks(role, np.column_stack([source.stacked(role, on_closing=1)]))
        matched = actions.with_masks(source.names(role), masks.shape[1])
        if matched is None and actions.labels:
            raise ValueError(
                f"It is unclear how the columns {', '.join(source.names(role))} match the actions "
                f"{listed(actions.labels[0])}. Give each action a column whose name ends in its label."
            )
        matched = matched or Actions(actions.names, mask_names=source.names(role))
        fields[role] = in_order(matched.masks(masks))
        if role == "action_masks":
            actions = matched
    return actions


def describe(source: Source, schema: Schema) -> dict[str, str]:
    """How each column was read, by name."""
    notes: dict[int, list[str]] = {place: [] for place in range(len(source.header))}
    observed = dict(zip(source.places("observations"), schema.columns, strict=True))
    for role in source.roles:
        for index, place in enumerate(source.places(role)):
            if role == "observations":
                notes[place].append(f"observation: {_describe(observed[place])}")
            elif role == "actions":
                labels = schema.actions.labels and schema.actions.labels[index]
                notes[place].append(
                    f"action: {len(labels)} labels ({listed(labels)})" if labels else "action: a number"
                )
            elif role not in ("categories", "ignore"):
                notes[place].append(role.replace("_", " "))
    return {
        name or f"(column {place})": "; ".join(notes[place])
        or ": ".join(filter(None, ("not used", source.notes.get(place))))
        for place, name in enumerate(source.header)
    }


def _describe(column: Column) -> str:
    kinds = {
        "category": f"{len(column.labels)} categories ({listed(column.labels)})",
        "array": f"an array of shape {(*column.shape,)}" if column.shape else "a dict of arrays",
        "date": "a date",
        "number": "a whole number from {:,.0f} to {:,.0f}".format(*column.span)
        if column.span
        else "a number",
    }
    return kinds[column.kind] + ", at times missing" * column.missing
