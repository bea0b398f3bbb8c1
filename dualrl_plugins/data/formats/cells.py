"""Turns a table's columns into numbers, text cells included."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dualrl_plugins.data.fields import Field, as_field

TRUE, FALSE = ("true", "yes"), ("false", "no")
OTHER_MARK = {".": ",", ",": "."}
GROUPING_SPACE = "(\\d)[ \u00a0\u202f'](\\d{3})"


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
    if is_text(column) and _holds_vectors(column):
        column, decimal_mark = pc.split_pattern_regex(pc.ascii_trim(column, "[]() "), r"[,\s]+"), "."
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


def _holds_vectors(text: Any) -> bool:
    """Whether cells look like `[1 2]` or `(1, 2)`, as pandas writes them. `(1)` may be a negative number."""
    return bool(pc.match_substring_regex(text[:1], r"^\[|^\(.*, ").true_count)


def _parse(name: str, text: Any, decimal_mark: str, per_row: int) -> np.ndarray:
    plain = text
    if decimal_mark == ",":
        plain = pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
    if (numbers := _cast(plain)) is not None:
        return numbers
    plain = pc.replace_substring_regex(pc.replace_substring(plain, ",", ""), GROUPING_SPACE, r"\1\2")
    plain = pc.ascii_ltrim(pc.replace_substring(pc.ascii_lower(plain), "−", "-"), "+")
    for words, digit in ((TRUE, "1"), (FALSE, "0")):
        plain = pc.if_else(pc.is_in(plain, pa.array(words)), digit, plain)
    if (numbers := _cast(plain)) is not None:
        return numbers
    good, bad = 0, len(plain)  # bisect for the first cell that is no number
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (good, middle) if _cast(plain[good:middle]) is None else (middle, bad)
    cell = text[good].as_buffer().to_pybytes().decode(errors="replace")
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
    """The one mark with which every other point or comma in these text columns can separate thousands."""
    scalars = {name: text for name, text in columns.items() if not _holds_vectors(text)}
    unusual = {name: pc.match_substring(text, OTHER_MARK[usual]) for name, text in scalars.items()}
    name = next((name for name, cells in unusual.items() if cells.true_count), None)
    if name is None:
        return usual
    marks = [
        mark for mark in OTHER_MARK if all(_only_groups(text, OTHER_MARK[mark]) for text in scalars.values())
    ]
    if len(marks) != 1:
        row = pc.index(unusual[name], True).as_py()
        raise ValueError(
            f"{name}, row {row}: in {scalars[name][row].as_py()!r}, the {OTHER_MARK[usual]!r} may mark "
            f"decimals or thousands. Save the table with {usual!r} for decimals and no thousands separators."
        )
    return marks[0]


def _only_groups(text: Any, separator: str) -> bool:
    grouped = rf"^[+-]?[1-9]\d{{0,2}}([{separator}]\d{{3}})+([{OTHER_MARK[separator]}]\d*)?$"
    holding = text.filter(pc.match_substring(text, separator))
    return not pc.match_substring_regex(holding, grouped).false_count
