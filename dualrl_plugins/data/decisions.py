"""Asks a model about the rows of a table, and answers in the table's own labels."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from dualrl_plugins.core.spaces import is_finite
from dualrl_plugins.data.conform import as_box
from dualrl_plugins.data.fields import Field, map_leaves
from dualrl_plugins.data.formats import cells
from dualrl_plugins.data.formats.columns import MissingColumnError, match_columns, names_in, position
from dualrl_plugins.data.formats.tables import Table
from dualrl_plugins.data.masks import as_masks, parts
from dualrl_plugins.data.schema import Schema
from dualrl_plugins.data.schema.actions import Actions
from dualrl_plugins.data.schema.encoding import Column, Encoding
from dualrl_plugins.data.schema.values import Categories, Days, listed


@dataclass
class Rows:
    observations: Field
    masks: np.ndarray | None
    novel: np.ndarray  # a cell is empty where the log's never were


def schema_for(model: Any, header: list[str]) -> Schema:
    """The model's schema or, for one that learned from arrays, the columns with conventional names."""
    if (schema := getattr(model, "schema", None)) is not None:
        return schema
    roles = match_columns(header, {}, needed="observations")
    space, places = model.observation_space, roles["observations"]
    if isinstance(space, spaces.Dict) or isinstance(places, int):
        shape = [] if isinstance(space, spaces.Dict) else list(as_box(space)[0].shape)
        whole = Column(header[next(names_in(places))], "array", shape=shape)
        encoding = Encoding([whole], True, False, "")
    else:
        columns = [Column(header[place], "number") for place in places]
        encoding = Encoding(columns, space.shape == (), False, "int64" if is_finite(space) else "float64")
    masks = [header[place] for place in names_in(roles.get("action_masks", []))]
    return Schema(encoding, Actions(["action"], mask_names=masks))


def locate(schema: Schema, header: list[str]) -> dict[str, int]:
    """Where the model's columns are. Mask columns may be left out, all together."""
    places, absent = {}, []
    for name in (*(column.name for column in schema.columns), *schema.actions.mask_names):
        try:
            places[name] = position(name, header)
        except MissingColumnError:
            absent.append(name)
    if absent and absent != schema.actions.mask_names:
        raise MissingColumnError(
            f"Columns are missing that the model needs: {listed(absent, 40)}. There are {listed(header, 40)}."
        )
    return places


def read_rows(schema: Schema, table: Table, first_row: int = 0) -> Rows:
    """Errors count rows from `first_row`."""
    places, gaps = locate(schema, table.header), []

    def parsed(column: Column) -> Any:
        raw, title = table.column(places[column.name]), f"Column {column.name}"
        if column.kind == "array":
            return cells.to_field(title, raw, table.mark)
        values = cells.parse(title, raw, table.mark, column.kind)
        if not isinstance(values, Categories) and not column.missing:
            gaps.append(np.isnan(values.days if isinstance(values, Days) else column.numbers(values)))
        return values

    def encoded(encoding: Encoding) -> Field:
        rows = encoding.encode(list(map(parsed, encoding.columns)))
        return rows.ravel() if isinstance(encoding.space(), spaces.Discrete) else rows

    with cells.counting_from(first_row):
        observations = map_leaves(encoded, schema.observations)
        masks = None
        if (names := schema.actions.mask_names) and names[0] in places:
            flags = [
                cells.to_field(f"Column {name}", table.column(places[name]), table.mark) for name in names
            ]
            masks = schema.actions.masks(as_masks("action_masks", np.column_stack(flags)))
    return Rows(observations, masks, np.logical_or.reduce(gaps) if gaps else np.array(False))


def read_frame(model: Any, frame: Any, size: int | None = None) -> Iterator[tuple[slice, Rows]]:
    """A data frame's rows as `model` observes them, `size` at a time, since categories widen each row."""
    table = Table(frame)
    schema = schema_for(model, table.header)
    places = locate(schema, table.header)
    table.prepare(places.values(), ())
    columns = {name: table.column(place) for name, place in places.items()}
    count = len(next(iter(columns.values())))
    for start in range(0, max(count, 1), size or count + 1):
        rows = slice(start, start + (size or count))
        yield rows, read_rows(schema, Table({name: column[rows] for name, column in columns.items()}), start)


def in_labels(schema: Schema | None, actions: np.ndarray) -> np.ndarray:
    """Elements of the action space as the log wrote them."""
    if schema is None or schema.actions.plain:
        return actions
    columns = [np.array(each.labels, object)[each.codes] for each in schema.actions.decode(actions)]
    return columns[0] if actions.ndim == 1 else np.column_stack(columns)


def from_labels(schema: Schema | None, labels: Any) -> Any:
    """The inverse of `in_labels`, for one action or many."""
    if schema is None or schema.actions.plain:
        return labels
    rows = np.asarray(labels, object).reshape(-1, len(schema.actions.names))
    coded = [Categories(column.tolist(), np.arange(len(rows))) for column in rows.T]
    return schema.actions.encode(coded).reshape(np.shape(labels))


def decide(
    model: Any, schema: Schema, rows: Rows, rng: np.random.Generator | None, state: Any = None
) -> dict[str, Any]:
    """New columns for `rows`: the action, its probability, and whether the row is unlike the log's."""
    space, masks = model.action_space, {} if rows.masks is None else {"action_masks": rows.masks}
    chance, recalled = None, {} if state is None else {"state": state}
    if is_finite(space):
        chances = model.action_probabilities(rows.observations, **masks, **recalled)
        scores = chances if rng is None else chances / rng.standard_exponential(chances.shape)
        combinations = getattr(model.policy, "actions", None)  # a table has a column for each
        groups = parts(space) if combinations is None else [slice(0, None)]
        picks = np.column_stack([scores[:, part].argmax(axis=1) for part in groups])
        chance = np.take_along_axis(chances, picks + [part.start for part in groups], axis=1).prod(axis=1)
        actions = picks + np.ravel(space.start) if combinations is None else combinations[picks[:, 0]]
    else:
        actions = model.predict(rows.observations, deterministic=rng is None, **recalled)[0]
    actions = actions.reshape(len(actions), -1)
    columns = schema.actions.decode(actions) if schema.actions.labels else list(actions.T)
    names = schema.actions.names if len(schema.actions.names) == len(columns) else range(len(columns))
    titles = [str(name) if str(name).lower().startswith("action") else f"action_{name}" for name in names]
    decided = dict(zip(["action"] if len(columns) == 1 else titles, columns, strict=True))
    if chance is not None:
        decided["probability"] = chance.round(6)
    if schema.familiarity is not None:
        decided["unfamiliar"] = schema.familiarity.unfamiliar(rows.observations) | rows.novel
    return decided
