"""Parsed columns as one array of observations, and back."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from dualrl_plugins.data.fields import Field
from dualrl_plugins.data.inference import fits_table
from dualrl_plugins.data.schema.values import Categories, Days, Values, as_categories, listed

MAX_CATEGORIES = 1000
SAMPLE = 100_000  # rows, for a median
CYCLES = {"day": 1.0, "week": 7.0, "year": 365.2425}


@dataclass(frozen=True)
class Column:
    """One column of a table, and the columns of the array that stand for it.

    A number is itself. A category is one indicator for each label. A date is its day, with the sine and
    cosine of each cycle. If the log had empty cells, they get `fill`, and one more column marks them.
    """

    name: str
    kind: str  # number, category, date, or array: several numbers in a cell
    labels: list[Any] = field(default_factory=list)
    missing: bool = False
    fill: float = 0.0
    span: list[float] = field(default_factory=list)  # of a date, or of whole numbers
    cycles: list[float] = field(default_factory=list)  # in days
    shape: list[int] = field(default_factory=list)  # of an array's cells

    @classmethod
    def fit(cls, name: str, values: Values) -> Column:
        if isinstance(values, Categories):
            if len(values.labels) > MAX_CATEGORIES:
                raise ValueError(
                    f"The column {name} has {len(values.labels):,} different texts, and a category may have "
                    f"{MAX_CATEGORIES:,}. Group them, or leave the column out of the observations."
                )
            return cls(name, "category", values.labels, bool((values.codes < 0).any()))
        if isinstance(values, dict):
            return cls(name, "array")
        numbers = values.days if isinstance(values, Days) else values
        if numbers.ndim > 1:
            return cls(name, "array", shape=list(numbers.shape[1:]))
        absent = np.isnan(numbers)
        known = numbers[~absent] if absent.any() else numbers
        sample = known[:: len(known) // SAMPLE + 1]
        fill = float(np.quantile(sample, 0.5, method="lower")) if len(known) and sample.dtype != bool else 0.0
        has_span = len(known) and (isinstance(values, Days) or numbers.dtype.kind != "f")
        span = [float(known.min()), float(known.max())] if has_span else []
        if not isinstance(values, Days):
            return cls(name, "number", missing=bool(absent.any()), fill=fill, span=span)
        # A cycle that the log has not gone round twice says nothing about its next turn.
        cycles = [days for days in CYCLES.values() if span and span[1] - span[0] >= 2 * days]
        cycles = [days for days in cycles if np.ptp(sample % days) > 1e-6]
        return cls(name, "date", missing=bool(absent.any()), fill=fill, span=span or [0, 0], cycles=cycles)

    @property
    def plain(self) -> bool:
        return self.kind in ("number", "array") and not self.missing

    @property
    def width(self) -> int:
        own = len(self.labels) if self.kind == "category" else math.prod(self.shape) + 2 * len(self.cycles)
        return own + self.missing

    def codes(self, values: Values) -> np.ndarray:
        """A category's positions among the labels. An empty cell comes after them."""
        values = as_categories(values)
        codes = values.among(self.labels)
        if (unknown := codes < (-1 if self.missing else 0)).any():
            row = unknown.argmax()
            cell = "an empty cell" if codes[row] == -1 else repr(values.labels[values.codes[row]])
            raise ValueError(
                f"Column {self.name}, row {row}: {cell} is an unknown category. The model's log "
                f"had {listed(self.labels)}."
            )
        return np.where(codes < 0, len(self.labels), codes)

    def numbers(self, values: Values) -> np.ndarray:
        if isinstance(values, Categories) or (isinstance(values, Days) and self.kind != "date"):
            raise ValueError(f"The column {self.name} must hold {self.kind}s, as it did in the model's log.")
        numbers = values.days if isinstance(values, Days) else values
        if list(numbers.shape[1:]) != self.shape:
            raise ValueError(
                f"Column {self.name} has cells of shape {numbers.shape[1:]}, not {(*self.shape,)}."
            )
        return numbers

    def features(self, values: Values) -> Iterator[np.ndarray]:
        if self.kind == "category":
            codes = self.codes(values)
            yield from (codes == code for code in range(self.width))
            return
        numbers = self.numbers(values)
        if self.kind == "array":
            yield from numbers.reshape(len(numbers), -1).T
            return
        if (absent := np.isnan(numbers)).any():
            numbers = np.where(absent, self.fill, numbers)
        yield numbers.clip(self.span[0], self.span[1]) - self.span[0] if self.kind == "date" else numbers
        for days in self.cycles:
            yield from (wave(numbers * (2 * np.pi / days)) for wave in (np.sin, np.cos))
        if self.missing:
            yield absent

    def values(self, block: np.ndarray, coded: bool) -> Values:
        """The inverse of `features` or, if `coded`, of `codes`."""
        if self.kind == "category":
            codes = block[:, 0] if coded else block.argmax(axis=1)
            return Categories(self.labels, np.where(codes < len(self.labels), codes, -1))
        if self.kind == "array":
            return block.reshape(-1, *self.shape)
        numbers = np.where(block[:, -1] > 0, np.nan, block[:, 0]) if self.missing else block[:, 0]
        return Days(numbers.astype(float) + self.span[0]) if self.kind == "date" else numbers


@dataclass(frozen=True)
class Encoding:
    """Columns side by side. Where they are `coded`, each is one whole number, and a row names a state."""

    columns: list[Column]
    bare: bool  # one column, whose cells are the observations as they are
    coded: bool
    dtype: str

    @classmethod
    def fit(cls, names: list[str], parsed: list[Values], bare: bool) -> Encoding:
        columns = [Column.fit(*pair) for pair in zip(names, parsed, strict=True)]
        if any(isinstance(values, dict) for values in parsed):
            if not bare:
                raise ValueError(
                    f"Of the columns {', '.join(names)}, one holds dicts, so it must stand alone."
                )
            return cls(columns, True, False, "")
        countable = all(c.kind == "category" or (c.kind == "number" and c.span) for c in columns)
        if countable and fits_table([size for _, size in map(_range, columns)], len(parsed[0])):
            return cls(columns, bare, True, "int64")
        if all(column.plain for column in columns):
            dtype = np.result_type(*parsed)
            return cls(columns, bare, False, "float64" if countable else str(dtype))
        return cls(columns, False, False, "float32")

    @property
    def widths(self) -> list[int]:
        return [1 if self.coded else column.width for column in self.columns]

    def space(self) -> spaces.Space | None:
        """None where the rows themselves show it."""
        if not self.coded:
            return None
        starts, sizes = np.array([_range(column) for column in self.columns]).T
        if len(sizes) == 1:
            return spaces.Discrete(sizes[0], start=starts[0])
        return spaces.MultiDiscrete(sizes, start=starts)

    def encode(self, parsed: list[Values]) -> Field:
        """Empties `parsed`, so that each column is freed once it is copied."""
        if self.bare and self.columns[0].kind == "array":
            return parsed.pop()
        whole = np.dtype(self.dtype).kind != "f" and not self.coded
        fractions = whole and any(getattr(values, "dtype", np.dtype(int)).kind == "f" for values in parsed)
        rows, place = np.empty((len(parsed[0]), sum(self.widths)), float if fractions else self.dtype), 0
        for column in self.columns:
            values = parsed.pop(0)
            if self.coded and column.kind == "category":
                features: Any = [column.codes(values)]
            else:
                features = column.features(values)
            for feature in features:
                rows[:, place] = feature.round() if self.coded and feature.dtype.kind == "f" else feature
                place += 1
        return rows[:, 0] if self.bare else rows

    def decode(self, rows: Field) -> list[Values]:
        if self.bare and self.columns[0].kind == "array":
            return [rows]
        blocks = np.split(rows.reshape(len(rows), -1), np.cumsum(self.widths)[:-1], axis=1)
        return [column.values(block, self.coded) for column, block in zip(self.columns, blocks, strict=True)]


def _range(column: Column) -> tuple[int, int]:
    """The first code and the number of codes."""
    if column.kind == "category":
        return 0, column.width
    start = min(int(column.span[0]), 0)
    return start, int(column.span[1]) - start + 1
