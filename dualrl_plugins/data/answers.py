"""Writes a table's rows again with a model's decisions, a batch at a time."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from dualrl_plugins.core.files import atomic_write
from dualrl_plugins.data import decisions, formats
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.data.formats import cells
from dualrl_plugins.data.formats.layout import Arrays
from dualrl_plugins.data.formats.tables import BATCH_ROWS, Table
from dualrl_plugins.data.histories import read_past
from dualrl_plugins.data.schema import Schema
from dualrl_plugins.data.schema.values import Categories

# A spreadsheet runs a cell that begins so, unless it is a mere number.
FORMULA, NUMBER = r"^[\s\x00]*[=+\-@＝＋－＠]|^[\t\r]", r"^\s*[-+]?[\d.,]+([eE][-+]?\d+)?\s*$"


def write_decisions(model: Any, source: str, out: Path, rng: np.random.Generator | None) -> tuple[int, int]:
    """Gives the number of rows, and of unfamiliar ones. `out` appears only once it is whole."""
    table = formats.open_log(source)
    if isinstance(table, Arrays | Dataset):
        raise ValueError(f"{source} is not a table. Give CSV, Parquet or JSON lines.")
    table = table if isinstance(table, Table) else Table(table)

    def match(header: list[str]) -> Schema:
        schema = decisions.schema_for(model, header)
        decisions.locate(schema, header)
        return schema

    names = [column.name for column in model.schema.columns] if getattr(model, "schema", None) else [""]
    schema = table.find_header(match, by_position=all(map(str.isdecimal, names)))
    past = read_past(model, schema, table) if getattr(model, "history", None) else None
    delimiter = "\t" if out.suffix.lower() == ".tsv" else ";" if table.usual_mark == "," else ","
    places = decisions.locate(schema, table.header)
    numeric = {column.name: places[column.name] for column in schema.columns if column.kind == "number"}
    n_rows = n_unfamiliar = 0
    with atomic_write(out) as file, ExitStack() as stack:
        writer = None
        for batch in _filled(table):
            rows = Table(dict(enumerate(batch.columns)))
            rows.header = table.header
            if table.usual_mark == ",":
                with cells.counting_from(n_rows):
                    rows.mark = cells.find_decimal_mark(
                        {name: rows.column(place) for name, place in numeric.items()}, ","
                    )
            state = past and past.states(model, slice(n_rows, n_rows + len(batch)))
            decided = decisions.decide(model, schema, decisions.read_rows(schema, rows, n_rows), rng, state)
            n_rows, n_unfamiliar = (
                n_rows + len(batch),
                n_unfamiliar + int(np.sum(decided.get("unfamiliar", 0))),
            )
            names = [
                *(f"logged_{name}" if name.lower() in decided else name for name in table.header),
                *decided,
            ]
            columns = [*batch.columns, *map(_to_arrow, decided.values())]
            if out.suffix.lower() == ".parquet":
                answer = pa.record_batch(columns, names)
                writer = writer or stack.enter_context(pa.parquet.ParquetWriter(file, answer.schema))
            else:
                comma, parsed = (
                    rows.mark == ",",
                    [place for place in numeric.values() if cells.is_text(columns[place])],
                )
                texts = [
                    column if place in parsed else _as_cells(column, comma)
                    for place, column in enumerate(columns)
                ]
                answer = pa.record_batch(texts, _as_cells(pa.array(names), False).to_pylist())
                options = pa.csv.WriteOptions(delimiter=delimiter)
                writer = writer or stack.enter_context(
                    pa.csv.CSVWriter(file, answer.schema, write_options=options)
                )
            writer.write(answer)
        if not n_rows:
            raise ValueError(f"{source} has no rows.")
    return n_rows, n_unfamiliar


def _filled(table: Table) -> Iterator[Any]:
    """The table's batches without their blank rows."""
    for whole in table.batches():
        for start in range(0, len(whole), BATCH_ROWS):
            batch = whole.slice(start, BATCH_ROWS)
            blank = np.ones(len(batch), bool)
            for column in batch.columns:
                blank &= cells.blank(cells.tidy(column))
                if not blank.any():
                    break
            if not blank.all():
                yield batch.filter(~blank) if blank.any() else batch


def _to_arrow(values: Any) -> Any:
    return pa.array(values.labels).take(values.codes) if isinstance(values, Categories) else pa.array(values)


def _as_cells(column: Any, decimal_comma: bool) -> Any:
    """A column as a CSV file holds it. Text that a spreadsheet would run gets a leading apostrophe."""
    if isinstance(column, pa.DictionaryArray):
        column = column.dictionary_decode()
    if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
        column = pa.array([None if cell is None else str(cell) for cell in column.to_pylist()], pa.string())
    if decimal_comma and pa.types.is_floating(column.type):
        return pc.replace_substring(column.cast(pa.string()), ".", ",")
    if pa.types.is_string_view(column.type):
        column = column.cast(pa.large_string())
    if not cells.is_text(column):
        return column
    initials = pc.unique(pc.binary_slice(column.cast(pa.large_binary()), 0, 1)).to_pylist()
    if all(not initial or initial.isalnum() for initial in initials):
        return column
    risky = pc.and_not(pc.match_substring_regex(column, FORMULA), pc.match_substring_regex(column, NUMBER))
    return pc.if_else(risky, pc.utf8_replace_slice(column, 0, 0, "'"), column) if risky.true_count else column
