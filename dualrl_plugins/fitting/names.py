"""A log's columns and actions in its own words, where it came from a table."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from dualrl_plugins.data.fields import leaves
from dualrl_plugins.data.schema.values import Categories, Days, as_text


class Named(NamedTuple):
    """One column as numbers, with NaN where it is empty. `say` puts one of them into words."""

    name: str
    numbers: np.ndarray
    say: Callable[[float], str]
    ordered: bool = True


def observation_columns(schema: Any, observations: Any) -> list[Named]:
    if schema is not None:
        return list(_decoded(schema.observations, observations))
    parts = leaves(observations)
    return [one for name, array in parts for one in _named(name.removeprefix("/") or "observation", array)]


def action_columns(schema: Any, actions: np.ndarray) -> list[Named]:
    if schema is None:
        return list(_named("action", actions))
    parts = zip(schema.actions.names, schema.actions.decode(actions), strict=False)
    return [one for name, values in parts for one in _named(name, values)]


def _decoded(encoding: Any, observations: Any) -> Iterator[Named]:
    if isinstance(encoding, dict):
        for key, part in encoding.items():
            yield from _decoded(part, observations[key])
    else:
        for column, values in zip(encoding.columns, encoding.decode(observations), strict=True):
            yield from _named(column.name, values)


def _named(name: str, values: Any) -> Iterator[Named]:
    if isinstance(values, Categories):
        codes = np.where(values.codes < 0, np.nan, values.codes)
        yield Named(name, codes, lambda code: as_text(values.labels[int(code)]), ordered=False)
    elif isinstance(values, Days):
        yield Named(name, values.days, lambda day: str(np.datetime64(int(day), "D")))
    else:
        for path, array in leaves(values, name):
            columns = array.reshape(len(array), -1).T
            for index, column in enumerate(columns):
                yield Named(path if len(columns) == 1 else f"{path} {index}", column, _rounder(column))


def _rounder(column: np.ndarray) -> Callable[[float], str]:
    """Gives as many decimals as tell the column's typical values apart."""
    known = column[~np.isnan(column)].astype(float)
    spread = np.ptp(np.quantile(known, [0.1, 0.9])) or np.ptp(known) if len(known) else 0
    decimals = 0 if (known % 1 == 0).all() else max(1 - math.floor(math.log10(spread or 1)), 0)
    return lambda value: f"{value:z,.{decimals}f}"
