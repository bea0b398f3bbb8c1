"""Turns a table's columns into numbers, text cells included."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dualrl_plugins.data.fields import Field, as_field

TRUE, FALSE = ("true", "yes"), ("false", "no")
THOUSANDS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"


def is_text(column: Any) -> bool:
    return isinstance(column, pa.Array) and column.type in (pa.string(), pa.large_string())


def to_field(name: str, column: Any, decimal_mark: str = ".") -> Field:
    """An Arrow array or a Python list as finite numbers. Errors name the column and the row."""
    if not isinstance(column, pa.Array):
        return as_field(name, column)
    if column.null_count:
        raise ValueError(f"{name}, row {pc.index(column.is_null(), True).as_py()}: the cell is empty or NaN.")
    if pa.types.is_struct(column.type):
        parts = zip(column.type, column.flatten(), strict=True)
        return {key.name: to_field(f"{name}/{key.name}", part) for key, part in parts}
    return as_field(name, _to_array(name, column, decimal_mark, 1))


def _to_array(name: str, column: Any, decimal_mark: str, per_row: int) -> np.ndarray:
    if is_text(column) and len(column) and column[0].as_py().startswith(("[", "(")):
        # A vector in one cell, as pandas writes it.
        column, decimal_mark = pc.split_pattern_regex(pc.utf8_trim(column, "[]() "), r"[,\s]+"), "."
    if is_text(column):
        return _parse(name, column, decimal_mark, per_row)
    if not pa.types.is_nested(column.type):
        return column.to_numpy(zero_copy_only=False, writable=True)
    lengths = pc.list_value_length(column).to_numpy(zero_copy_only=False)
    width = int(lengths[0]) if len(lengths) else 1
    if (lengths != width).any():
        row = (lengths != width).argmax() // per_row
        raise ValueError(f"{name}, row {row}: its length differs from that of row 0.")
    values = _to_array(name, column.flatten(), decimal_mark, per_row * width)
    return values.reshape(len(column), width, *values.shape[1:])


def _parse(name: str, text: Any, decimal_mark: str, per_row: int) -> np.ndarray:
    plain = text if decimal_mark == "." else pc.replace_substring(text, decimal_mark, ".")
    if (numbers := _cast(plain)) is not None:
        return numbers
    plain = pc.utf8_ltrim(pc.replace_substring(pc.utf8_lower(plain), "−", "-"), "+")
    for words, digit in ((TRUE, "1"), (FALSE, "0")):
        plain = pc.if_else(pc.is_in(plain, pa.array(words)), digit, plain)
    if (numbers := _cast(plain)) is not None:
        return numbers
    good, bad = 0, len(plain)  # bisect for the first cell that is no number
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (good, middle) if _cast(plain[good:middle]) is None else (middle, bad)
    cell = text[good].as_py()
    fault = f"{cell[:40]!r} is not a number, true or false" if cell else "the cell is empty"
    raise ValueError(f"{name}, row {good // per_row}: {fault}.")


def _cast(text: Any) -> np.ndarray | None:
    for kind in (pa.int64(), pa.float64()):
        try:
            pc.cast(text[:100], kind)  # a cast that fails is slow, so try a little first
            return pc.cast(text, kind).to_numpy(zero_copy_only=False, writable=True)
        except pa.ArrowInvalid:
            continue
    return None


def find_decimal_mark(columns: dict[str, Any], usual: str) -> str:
    """The mark that these text columns use. Refuses one that may as well separate thousands."""
    scalars = {name: text for name, text in columns.items() if not text[0].as_py().startswith(("[", "("))}
    other = "," if usual == "." else "."
    holding = {name: pc.match_substring(text, other) for name, text in scalars.items()}
    holding = {name: cells for name, cells in holding.items() if cells.true_count}
    if not holding:
        return usual
    mixed = any(pc.match_substring(text, usual).true_count for text in scalars.values())
    if mixed or all(
        pc.match_substring_regex(scalars[name], THOUSANDS).true_count == cells.true_count
        for name, cells in holding.items()
    ):
        name, cells = next(iter(holding.items()))
        row = pc.index(cells, True).as_py()
        raise ValueError(
            f"{name}, row {row}: in {scalars[name][row].as_py()!r}, the {other!r} may mark decimals or "
            f"thousands. Save the table with {usual!r} for decimals and no thousands separators."
        )
    return other
