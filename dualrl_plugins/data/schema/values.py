"""A column once it is parsed: an array of numbers with NaN where missing, `Categories` or `Days`."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

type Values = Any


@dataclass
class Categories:
    labels: list[Any]
    codes: np.ndarray  # positions in `labels`, and -1 where the cell is empty

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> Categories:
        return Categories(self.labels, self.codes[rows])

    def among(self, labels: Sequence[Any]) -> np.ndarray:
        """The codes as positions in other `labels`, with -2 for a label that those lack."""
        places = {spelling(label): place for place, label in enumerate(labels)}
        return np.array([*(places.get(spelling(label), -2) for label in self.labels), -1], np.int32)[
            self.codes
        ]


@dataclass
class Days:
    """Since 1970, in UTC where a zone was given."""

    days: np.ndarray

    def __len__(self) -> int:
        return len(self.days)

    def __getitem__(self, rows: Any) -> Days:
        return Days(self.days[rows])


def as_text(label: Any) -> str:
    """The same for 12, 12.0 and "12", since files and data frames type one column in different ways."""
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def spelling(label: Any) -> str:
    """What two ways to type one word share, such as "Call" and "call.". Single letters keep their case."""
    text = unicodedata.normalize("NFKC", as_text(label))
    return text.casefold().rstrip(".") if len(text) > 1 else text


def as_categories(values: Values) -> Categories:
    if isinstance(values, Categories):
        return values
    distinct = np.unique(values)
    distinct = distinct[distinct == distinct]
    codes: Any = np.searchsorted(distinct, values).astype(np.int32)
    codes[values != values] = -1
    return Categories(distinct.tolist(), codes)


def joined(parts: Sequence[Values]) -> Values:
    """The rows of several parsed columns in turn."""
    if len(parts) == 1:
        return parts[0]
    if any(isinstance(part, Days) for part in parts):
        return Days(np.concatenate([getattr(part, "days", part) for part in parts]))
    if not any(isinstance(part, Categories) for part in parts):
        return np.concatenate(parts)
    parts = [as_categories(part) for part in parts]
    labels = ordered(list({spelling(label): label for part in parts[::-1] for label in part.labels}.values()))
    return Categories(labels, np.concatenate([part.among(labels) for part in parts]))


def ordered(labels: list[Any]) -> list[Any]:
    """Numbers by size and text by spelling, so that no code depends on the order of the rows."""
    return sorted(labels, key=as_text if any(isinstance(label, str) for label in labels) else None)


def listed(labels: Sequence[Any], most: int = 8) -> str:
    return ", ".join(repr(label)[:40] for label in labels[:most]) + ", …" * (len(labels) > most)
