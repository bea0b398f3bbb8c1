"""A dataset's fields: arrays of numbers with one row per step, or dicts of such arrays."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

Field = Any  # an array, or for Dict spaces a dict of fields
Fields = dict[str, Any]  # fields by name, with the spaces and other facts about the whole
CHUNK_ELEMENTS = 1 << 18
CHUNK_ROWS = 1024


class DataWarning(UserWarning):
    """Some rows or fields could not be used as they were."""


def map_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply `function` to the matching arrays of dicts, named tuples or bare arrays. None stays None."""
    first = trees[0]
    if any(tree is None for tree in trees):
        return None
    if isinstance(first, Mapping):
        return {key: map_leaves(function, *(tree[key] for tree in trees)) for key in first}
    if isinstance(first, tuple) and hasattr(first, "_fields"):
        return type(first)(*(map_leaves(function, *parts) for parts in zip(*trees, strict=True)))
    return function(*trees)


def take(field: Field, rows: Any) -> Field:
    return map_leaves(lambda array: array[rows], field)


def join(fields: list[Field], name: str) -> Field:
    """The rows of `fields` in turn."""
    shapes = [None if field is None else row_shapes(field) for field in fields]
    for index, shape in enumerate(shapes):
        if shape != shapes[0]:
            first, other = (
                "none" if rows is None else f"rows of shape {rows}" for rows in (shapes[0], shape)
            )
            raise ValueError(f"{name} cannot be joined: part 0 has {first}, and part {index} has {other}.")
    return map_leaves(lambda *arrays: np.concatenate(arrays), *fields)


def leaves(field: Field, name: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Each array of `field`, with a name such as `observations/image`."""
    if isinstance(field, Mapping):
        for key, part in field.items():
            yield from leaves(part, f"{name}/{key}")
    else:
        yield name, field


def count_rows(field: Field) -> int:
    return len(next(leaves(field))[1])


def row_shapes(field: Field) -> Any:
    return map_leaves(lambda array: array.shape[1:], field)


def in_chunks(function: Callable[[Field], np.ndarray], rows: Field) -> np.ndarray:
    """`function(rows)`, a part at a time, for a function that widens each row, as a one-hot input does."""
    firsts = range(0, max(count_rows(rows), 1), CHUNK_ROWS)
    return np.concatenate([function(take(rows, slice(row, row + CHUNK_ROWS))) for row in firsts])


def rows_where(test: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """Flags the rows in which `test` holds for some element. Chunks keep its temporary arrays small."""
    flags = np.zeros(len(arrays[0]), bool)
    width = max(1, arrays[0][:1].size)
    step = max(1, CHUNK_ELEMENTS // width)
    for start in range(0, len(flags), step):
        hits = test(*(array[start : start + step] for array in arrays))
        flags[start + np.flatnonzero(hits) // width] = True
    return flags


def column_range(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest of each column. NumPy is ten times as slow over many narrow rows."""
    fold = CHUNK_ROWS // max(array[:1].size, 1)
    if fold < 2 or len(array) < CHUNK_ROWS or not array.flags.c_contiguous:
        return array.min(axis=0), array.max(axis=0)
    wide = array[: len(array) // fold * fold].reshape(-1, fold, *array.shape[1:])
    ends = np.concatenate([wide.min(axis=0), wide.max(axis=0), array[-fold:]])
    return ends.min(axis=0), ends.max(axis=0)


def refuse_rows(name: str, array: np.ndarray, test: Callable[[np.ndarray], np.ndarray], fault: str) -> None:
    """Raise an error that names the first row in which `test` holds."""
    bad = rows_where(test, array)
    if bad.any():
        row = int(bad.argmax())
        value = np.array2string(np.asarray(array[row]), threshold=20)
        raise ValueError(f"{name}, row {row}: {value} {fault}. Rows like it: {bad.sum():,} of {len(bad):,}.")


def as_field(name: str, values: Any) -> Field:
    """`values` as finite numbers, without a copy where they are an array already."""
    if isinstance(values, list | tuple) and values and isinstance(values[0], Mapping):
        values = map_leaves(lambda *rows: rows, *values)
    if isinstance(values, Mapping) and values:
        return {key: as_field(f"{name}/{key}", part) for key, part in values.items()}
    try:
        array = np.asarray(values)
    except ValueError:
        row = next((i for i, value in enumerate(values) if np.shape(value) != np.shape(values[0])), 0)
        raise ValueError(f"{name}, row {row}: its shape differs from that of row 0.") from None
    if array.ndim == 0 or array.dtype.kind not in "biuf":
        raise ValueError(
            f"{name} must hold numbers, one row per step, not {array.dtype} of shape {array.shape}."
        )
    if array.dtype.kind == "f":
        refuse_rows(name, array, lambda chunk: ~np.isfinite(chunk), "is not finite")
    return array


def as_reals(name: str, values: Any, max_axes: int = 1) -> np.ndarray:
    array = _as_column(name, values, max_axes)
    return array.astype(np.result_type(array.dtype, np.float32), copy=False)


def as_flags(name: str, values: Any) -> np.ndarray:
    array = _as_column(name, values, max_axes=1)
    if array.dtype != bool:
        refuse_rows(name, array, lambda chunk: (chunk != 0) & (chunk != 1), "is neither true nor false")
    return array.astype(bool, copy=False)


def _as_column(name: str, values: Any, max_axes: int) -> np.ndarray:
    array = as_field(name, values)
    if isinstance(array, dict) or (array.ndim > max_axes and array.shape[1:] != (1,)):
        raise ValueError(f"{name} must have one number per row, not rows of shape {row_shapes(array)}.")
    return array[:, 0] if array.ndim > max_axes else array


def check_lengths(fields: Fields) -> None:
    """Every array must have as many rows as the first, and at least one."""
    arrays = [leaf for name, field in fields.items() for leaf in leaves(field, name)]
    first_name, first = arrays[0]
    for name, array in arrays:
        if len(array) != len(first):
            raise ValueError(f"{name} has {len(array)} rows, but {first_name} has {len(first)}.")
    if not len(first):
        raise ValueError(f"The dataset is empty: {first_name} has no rows.")
