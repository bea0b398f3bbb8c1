"""Moves a dataset's fields from one schema to another, since two logs seldom hold the same labels."""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from dualrl_plugins.core.spaces import SPACES
from dualrl_plugins.data.fields import Field, Fields, map_leaves
from dualrl_plugins.data.inference import OBSERVED, inferred_names
from dualrl_plugins.data.masks import MASKS, parts
from dualrl_plugins.data.schema import Schema
from dualrl_plugins.data.schema.actions import Actions
from dualrl_plugins.data.schema.encoding import Encoding
from dualrl_plugins.data.schema.values import Categories, joined, listed, spelling


def adopt(fields: Fields, schema: Schema) -> None:
    """Give `fields` their schema, and the spaces that follow from it, where none is stated."""
    inferred = inferred_names(fields)
    flat = isinstance(schema.observations, Encoding)
    implied = schema.observations.space() if flat else None, schema.actions.space()
    for name, space in zip(SPACES, implied, strict=True):
        if name in inferred:
            fields.pop(name, None)
            fields.update({} if space is None else {name: space})
    fields.update(schema=schema, inferred_spaces=tuple(sorted(inferred)))


def translate(fields: Fields, target: Schema) -> None:
    """Rewrite `fields` as if their table had been read with `target`."""
    source: Schema = fields["schema"]
    if (source.observations, source.actions) == (target.observations, target.actions):
        return

    def rewritten(old: Encoding, new: Encoding, rows: Field) -> Field:
        return rows if old == new else new.encode(_in_order(old, old.decode(rows), new))

    if map_leaves(type, source.observations) != map_leaves(type, target.observations):
        raise ValueError("The two logs' observations have different keys.")
    for name in _present(fields, OBSERVED):
        fields[name] = map_leaves(rewritten, source.observations, target.observations, fields[name])
    if source.actions.labels != target.actions.labels:
        columns = source.actions.decode(fields["actions"])
        if len(columns) != len(target.actions.names):
            raise ValueError(
                f"The actions are {target.actions.names} in one log, and {source.actions.names} in the other."
            )
        if target.actions.labels is None:
            columns = [_as_numbers(values) for values in columns]
        actions = target.actions.encode(columns)
        fields["actions"] = actions[:, 0] if actions.shape[1] == 1 else actions
        for name in _present(fields, MASKS):
            fields[name] = _moved(fields[name], source.actions, target.actions.labels or [])
    adopt(fields, replace(target, readings=source.readings))
    if "observation_space" in fields["inferred_spaces"]:  # its whole numbers may go beyond the target's
        fields.pop("observation_space", None)


def _present(fields: Fields, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if fields.get(name) is not None]


def _in_order(old: Encoding, parsed: list[Any], new: Encoding) -> list[Any]:
    """`parsed` in the order of `new`: by name, unless the two tables share no name."""
    by_name = {column.name.lower(): values for column, values in zip(old.columns, parsed, strict=True)}
    absent = [column.name for column in new.columns if column.name.lower() not in by_name]
    if len(absent) == len(new.columns) == len(parsed):
        return parsed
    if absent:
        raise ValueError(f"This log's observations lack the columns {listed(absent)}.")
    return [by_name[column.name.lower()] for column in new.columns]


def _moved(masks: np.ndarray, source: Actions, labels: list[list[Any]]) -> np.ndarray:
    """The masks for other labels. An action that this log does not know counts as not on offer."""
    places, padded = [], np.column_stack([masks, np.zeros(len(masks), bool)])
    for part, old, new in zip(parts(source.space()), source.labels or (), labels, strict=True):
        known = {spelling(label): part.start + place for place, label in enumerate(old)}
        places += [known.get(spelling(label), -1) for label in new]
    return padded[:, places]


def _as_numbers(values: Any) -> np.ndarray:
    if not isinstance(values, Categories):
        return values
    if any(isinstance(label, str) for label in values.labels):
        raise ValueError(
            f"The log's actions are text ({listed(values.labels)}), and numbers are needed here."
        )
    return np.array(values.labels)[values.codes]


def unlabel(fields: Fields, action_space: Any = None) -> None:
    """Give the actions back as the table's own numbers, for an env or for data that has no schema."""
    schema: Schema = fields["schema"]
    actions = np.column_stack([_as_numbers(values) for values in schema.actions.decode(fields["actions"])])
    fields["actions"] = actions[:, 0] if actions.shape[1] == 1 else actions
    if "action_masks" in fields and isinstance(action_space, spaces.Discrete):
        offered = [(action_space.start + np.arange(action_space.n)).tolist()]
        for name in _present(fields, MASKS):
            fields[name] = _moved(fields[name], schema.actions, offered)
    fields.pop("action_space", None)
    fields["schema"] = replace(schema, actions=Actions(schema.actions.names))


def unify(logs: list[Fields]) -> Schema | None:
    """Bring several logs under one schema that knows all their labels, or under none if one has none."""
    if not all("schema" in log for log in logs):
        for log in logs:
            if "schema" in log and not all(column.plain for column in log["schema"].columns):
                raise ValueError("A table with categories, dates or empty cells joins only other tables.")
            if "schema" in log and not log["schema"].actions.plain:
                unlabel(log)
        return None
    first: Schema = logs[0]["schema"]
    if all(log["schema"] == first for log in logs):
        return first

    def refitted(*pairs: Any) -> Encoding:
        encodings, shown = pairs[: len(logs)], pairs[len(logs) :]
        columns = [
            _in_order(old, old.decode(rows), encodings[0])
            for old, fields in zip(encodings, shown, strict=True)
            for rows in fields
        ]
        if encodings[0].columns[0].kind == "array" and encodings[0].bare:
            return encodings[0]
        names = [column.name for column in encodings[0].columns]
        return Encoding.fit(names, [joined(each) for each in zip(*columns, strict=True)], encodings[0].bare)

    schemas = [log["schema"] for log in logs]
    observed = [
        map_leaves(lambda _, *rows: rows, schema.observations, *(log[key] for key in OBSERVED if key in log))
        for schema, log in zip(schemas, logs, strict=True)
    ]
    encodings = map_leaves(refitted, *(schema.observations for schema in schemas), *observed)
    labelled = [schema.actions.labels is not None for schema in schemas]
    actions = Actions(first.actions.names)
    if all(labelled):
        decoded = [schema.actions.decode(log["actions"]) for schema, log in zip(schemas, logs, strict=True)]
        actions = replace(actions, labels=[joined(each).labels for each in zip(*decoded, strict=True)])
        if actions.labels == first.actions.labels:
            actions = first.actions
        elif names := max((schema.actions.mask_names for schema in schemas), key=len):
            actions = actions.with_masks(names, len(names)) or replace(actions, mask_names=names)
    merged = replace(first, observations=encodings, actions=actions, familiarity=None)
    for log in logs:
        translate(log, merged)
    return merged
