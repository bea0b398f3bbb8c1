"""A table with its columns' roles, read column by column."""

from typing import Any

import numpy as np
import pyarrow as pa

from dualrl_plugins.data.fields import as_flags
from dualrl_plugins.data.formats import cells
from dualrl_plugins.data.formats.columns import Roles, names_in
from dualrl_plugins.data.formats.tables import Table
from dualrl_plugins.data.schema.values import Values


class Source:
    """Blank rows are skipped. A closing row has an observation and no action."""

    def __init__(self, table: Table, roles: Roles, plain: bool) -> None:
        self.table, self.header, self.roles, self.plain = table, table.header, roles, plain
        self.notes: dict[int, str] = {}  # why a column was left out
        self._filled: Any = None
        self._held: dict[Any, Any] = {}

    def find_blank_rows(self, used: list[int]) -> None:
        self.closing = np.logical_and.reduce([cells.blank(self.column(p)) for p in self.places("actions")])
        if self.closing.any():
            empty = np.logical_and.reduce([cells.blank(self.column(place)) for place in used])
            if empty.any():
                self._filled, self.closing = ~empty, self.closing[~empty]
        if not len(self.closing):
            raise ValueError("The dataset is empty: the table has no rows.")

    def places(self, role: str) -> list[int]:
        return list(names_in(self.roles.get(role, [])))

    def names(self, role: str) -> list[str]:
        return [self.header[place] for place in self.places(role)]

    def unused(self) -> list[int]:
        taken = set(names_in({role: source for role, source in self.roles.items() if role != "categories"}))
        return [place for place in range(len(self.header)) if place not in taken]

    def title(self, role: str, place: int) -> str:
        return f"{role} (column {self.header[place]})"

    def column(self, place: int) -> Any:
        if place not in self._held:
            self._held[place] = self.table.column(place)
        column = self._held[place]
        if self._filled is None:
            return column
        if isinstance(column, pa.Array):
            return column.filter(self._filled)
        return [cell for cell, kept in zip(column, self._filled, strict=True) if kept]

    def codes(self, place: int) -> np.ndarray:
        """A column of labels as 0, 1, 2, ... in order of appearance."""
        if (place, "codes") not in self._held:
            self._held[place, "codes"] = cells.label_codes(self.title("episodes", place), self.column(place))
        return self._held[place, "codes"]

    def release(self, *places: int) -> None:
        """Free these columns, or all. One that is asked for again is read again."""
        for place in places or list(self._held):
            self._held.pop(place, None)
        pa.default_memory_pool().release_unused()

    def parsed(self, role: str, place: int, kind: str | None = None) -> Values:
        """Numbers, categories or dates. Cells may be empty, unless an env is to take them."""
        if self.plain and role.endswith("observations"):
            return cells.to_field(self.title(role, place), self.column(place), self.table.mark)
        kind = "category" if place in self.places("categories") else kind
        try:
            return cells.parse(self.title(role, place), self.column(place), self.table.mark, kind)
        except ValueError as error:
            if kind is None and "is not a number" in str(error):
                raise ValueError(f"{error} If the column holds labels, list it under 'categories'.") from None
            raise

    def acted(self, place: int) -> Any:
        """The column with another row's cell in each closing row, which keeps the rows' numbers."""
        column = self.column(place)
        if not self.closing.any():
            return column
        rows = np.where(self.closing, self.closing.argmin(), np.arange(len(self.closing)))
        return column.take(rows) if isinstance(column, pa.Array) else [column[row] for row in rows]

    def numbers(self, role: str, place: int, on_closing: float = 0) -> Any:
        """A column with a number in every row, except perhaps in the closing rows."""
        column, title = self.column(place), self.title(role, place)
        if not self.closing.any() or not (empty := cells.blank(column) & self.closing).any():
            return cells.to_field(title, column, self.table.mark)
        numbers = cells.to_field(title, self.acted(place), self.table.mark).copy()
        numbers[self.closing] = on_closing
        if (given := np.flatnonzero(self.closing & ~empty)).size:
            numbers = numbers.astype(float)
            numbers[given] = cells.to_field(title, column.take(given), self.table.mark)
        return numbers

    def stacked(self, role: str, on_closing: float = 0) -> Any:
        columns = [self.numbers(role, place, on_closing) for place in self.places(role)]
        return columns[0] if isinstance(self.roles[role], int) else np.column_stack(columns)

    def flags(self, role: str) -> np.ndarray:
        """Several columns, such as `died` and `discharged`, count as one that is true where any is."""
        each = [as_flags(self.title(role, place), self.numbers(role, place)) for place in self.places(role)]
        return np.logical_or.reduce(each)
