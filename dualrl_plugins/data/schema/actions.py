"""A log's own action labels as elements of an action space, and back."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from dualrl_plugins.data.inference import MAX_ACTIONS
from dualrl_plugins.data.schema.values import Categories, Days, Values, as_categories, as_text, listed


@dataclass(frozen=True)
class Actions:
    """Each column's labels are numbered in order. Consecutive whole numbers stand for themselves."""

    names: list[str]
    labels: list[list[Any]] | None = None  # None for quantities
    mask_names: list[str] = field(default_factory=list)
    mask_places: list[int] | None = None  # each label's place among those columns; -1 if it has none

    @classmethod
    def fit(cls, names: list[str], parsed: list[Values]) -> Actions:
        if any(isinstance(values, Days) for values in parsed):
            raise ValueError(f"The actions ({', '.join(names)}) are dates. List them under 'categories'.")
        texts = [isinstance(values, Categories) for values in parsed]
        if all(isinstance(v, Categories) or (np.ndim(v) == 1 and v.dtype.kind != "f") for v in parsed):
            labels = [as_categories(values).labels for values in parsed]
            if (most := max(map(len, labels))) <= MAX_ACTIONS:
                return cls(names, labels)
            if any(texts):
                raise ValueError(f"The actions have {most:,} different labels. The limit is {MAX_ACTIONS:,}.")
        if any(texts):
            raise ValueError(
                f"The actions ({', '.join(names)}) mix labels with quantities. To choose among the logged "
                "quantities, list their columns under 'categories'."
            )
        return cls(names)

    @property
    def plain(self) -> bool:
        return all(map(_consecutive, self.labels or ()))

    @property
    def starts(self) -> list[int]:
        return [labels[0] if _consecutive(labels) else 0 for labels in self.labels or ()]

    def space(self) -> spaces.Space | None:
        if self.labels is None:
            return None
        if len(self.labels) == 1:
            return spaces.Discrete(len(self.labels[0]), start=self.starts[0])
        return spaces.MultiDiscrete(list(map(len, self.labels)), start=self.starts)

    def encode(self, parsed: list[Values]) -> np.ndarray:
        """One column for each of `parsed`."""
        if self.labels is None:
            if any(isinstance(values, Categories) for values in parsed):
                raise ValueError(f"The actions ({', '.join(self.names)}) must be numbers here, not labels.")
            return np.column_stack(parsed)
        columns = []
        for name, labels, start, values in zip(self.names, self.labels, self.starts, parsed, strict=True):
            values = as_categories(values)
            codes = values.among(labels)
            if (codes < 0).any():
                raise ValueError(
                    f"Column {name} has the action {values.labels[values.codes[codes.argmin()]]!r}, which is "
                    f"new to the model: its log had {listed(labels)}. Learn afresh from both logs together."
                )
            columns.append(codes.astype(np.int64) + start)
        return np.column_stack(columns)

    def decode(self, actions: np.ndarray) -> list[Values]:
        columns = actions.reshape(len(actions), -1).T
        if self.labels is None:
            return list(columns) if len(columns) == len(self.names) else [actions]
        parts = zip(self.labels, columns, self.starts, strict=True)
        return [Categories(labels, column - start) for labels, column, start in parts]

    def with_masks(self, names: list[str], width: int) -> Actions | None:
        """With mask columns matched to the labels by name or else by position. None if neither fits."""
        if self.labels is None:
            return None
        if len(self.labels) == 1 and width == len(names):
            places = _places(self.labels[0], names)
            numbered = _places(list(range(width)), names) == list(range(width))
            if max(places) >= 0 and not (numbered and min(places) >= 0):
                return replace(self, mask_names=names, mask_places=places)
        if any(isinstance(label, str) for labels in self.labels for label in labels):
            return None  # nothing says in which order the columns take them
        if sum(map(len, self.labels)) == width:
            return replace(self, mask_names=names)
        if all(isinstance(label, int) and label >= 0 for labels in self.labels for label in labels):
            sizes = [labels[-1] + 1 for labels in self.labels]
            if sum(sizes) == width or (len(sizes) == 1 and sizes[0] < width):
                sizes = [width] if len(sizes) == 1 else sizes
                return replace(self, labels=[list(range(size)) for size in sizes], mask_names=names)
        return None

    def masks(self, flags: np.ndarray) -> np.ndarray:
        """The mask columns in the order of the actions. An action that has none is always allowed."""
        if self.mask_places is None:
            return flags
        return np.column_stack([flags, np.ones(len(flags), bool)])[:, self.mask_places]


def _consecutive(labels: list[Any]) -> bool:
    return all(type(label) is int for label in labels) and labels[-1] - labels[0] == len(labels) - 1


def _places(labels: list[Any], names: list[str]) -> list[int]:
    """For each label the column whose name ends in it. `allowed_no_call` is `no call`'s and not `call`'s."""

    def words(text: str) -> tuple[str, ...]:
        return tuple(re.findall(r"[^\W_]+", text.lower()))

    known, places = {words(as_text(label)): index for index, label in enumerate(labels)}, [-1] * len(labels)
    spelled = [words(name) for name in names]
    for place, name in sorted(enumerate(spelled), key=lambda pair: -len(pair[1])):  # the shortest name wins
        if ending := next((name[cut:] for cut in range(len(name)) if name[cut:] in known), None):
            places[known[ending]] = place
    return places
