"""Logs with one row per step: CSV, Parquet and data frames."""

import csv
import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from dualrl_plugins.data.fields import Field, Fields
from dualrl_plugins.data.formats.cells import find_decimal_mark, is_text, to_field
from dualrl_plugins.data.formats.columns import ColumnMap, MissingColumnError, match_columns, names_in
from dualrl_plugins.data.formats.guards import RefusedError, check_fits, reading
from dualrl_plugins.data.formats.layout import mark_episodes
from dualrl_plugins.data.formats.ordering import order_episodes

DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 50
LONGEST_LINE = 1 << 22


def read_csv(path: Path, chosen: ColumnMap | None) -> Fields:
    check_fits(path, {"its text": 3 * path.stat().st_size})
    header_line, delimiter, header, sources = _find_header(path, chosen)
    used = [str(place) for place in set(names_in(sources))]
    faults = []

    def on_odd_row(row: Any) -> str:
        if not row.text.strip(f"{delimiter} \t"):
            return "skip"
        faults.append(
            f"Line {row.number} of {path}, {row.text[:60]!r}, has {row.actual_columns} cells, but the header "
            f"has {row.expected_columns}. Is the file cut short?"
        )
        return "error"

    rows = pa.csv.ReadOptions(
        use_threads=False,  # threads lose the line numbers
        block_size=LONGEST_LINE,
        skip_rows=header_line + 1,
        column_names=[str(place) for place in range(len(header))],
    )
    layout = pa.csv.ParseOptions(
        delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=on_odd_row
    )

    def batches(as_text: list[str]) -> Any:
        types = dict.fromkeys(as_text, pa.large_string())
        cells = pa.csv.ConvertOptions(
            check_utf8=False, include_columns=used, column_types=types, null_values=[]
        )
        return pa.csv.open_csv(path, rows, layout, cells)

    labels = [str(place) for place in names_in(sources.get("episodes", []))]
    mark = "," if delimiter == ";" else "."
    with reading(path):
        try:
            table = _plain_numbers(partial(batches, labels), labels) if mark == "." else None
            table = table or batches(used).read_all()
        except pa.ArrowInvalid as error:
            raise RefusedError(faults[0] if faults else f"{path} cannot be read: {error}") from None
    columns = {int(place): table[place] for place in used}
    del table  # from here on, each column is freed once it is converted
    return _to_fields(header, sources, columns, mark)


def _plain_numbers(open_batches: Callable[[], Any], labels: list[str]) -> Any:
    """The table, if all but its labels are plain numbers and flags. Then its text is never held at once."""
    with suppress(pa.ArrowInvalid), open_batches() as batches:
        kinds = {field.type for field in batches.schema if field.name not in labels}
        if kinds <= {pa.int64(), pa.float64(), pa.bool_()}:
            schema = [
                field.with_type(pa.int64()) if field.type == pa.bool_() else field for field in batches.schema
            ]
            return batches.read_all().cast(pa.schema(schema))  # flags become 0 and 1, as they do from text
    return None


def _find_header(path: Path, chosen: ColumnMap | None) -> tuple[int, str, list[str], dict[str, Any]]:
    """The first line, and the delimiter, with which the needed columns are found."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = list(itertools.islice(iter(lambda: file.readline(LONGEST_LINE), ""), MAX_TITLE_LINES))
    widest, failure = 0, ValueError(f"The dataset is empty: {path} has no header.")
    for (number, line), delimiter in itertools.product(enumerate(lines), DELIMITERS):
        if "\0" in line:
            raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.")
        try:
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            return number, delimiter, header, match_columns(header, chosen)
        except csv.Error:
            continue  # one huge cell: this is not the delimiter
        except MissingColumnError as error:
            if (width := sum(map(bool, header))) > widest:
                widest, failure = width, error
    raise failure


def read_parquet(path: Path, chosen: ColumnMap | None) -> Fields:
    with reading(path):
        file = pa.parquet.ParquetFile(path)
    with file:
        header, metadata = file.schema_arrow.names, file.metadata
        sources = match_columns(header, chosen)
        used = {place: header[place] for place in names_in(sources)}
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
        values = sum(
            chunk.num_values for chunk in chunks if chunk.path_in_schema.startswith(tuple(used.values()))
        )
        check_fits(path, {"its rows": 8 * max(values, metadata.num_rows)})
        with reading(path):
            columns = {place: _tidy(file.read([name])[0]) for place, name in used.items()}
    return _to_fields(header, sources, columns, ".")


def read_frame(frame: Any, chosen: ColumnMap | None) -> Fields:
    header = list(frame.column_names if isinstance(frame, pa.Table) else getattr(frame, "columns", frame))
    sources = match_columns(header, chosen)
    return _to_fields(
        header, sources, {place: _to_arrow(frame[header[place]]) for place in names_in(sources)}, "."
    )


def _to_arrow(column: Any) -> Any:
    try:
        return column if isinstance(column, pa.ChunkedArray) else pa.array(column, from_pandas=True)
    except pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError:
        return list(column)  # Arrow takes no cells with several axes, such as images


def _tidy(column: Any) -> Any:
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column, pa.DictionaryArray):
        column = column.dictionary_decode()
    return pc.ascii_trim_whitespace(column.fill_null("")) if is_text(column) else column


def _blank(column: Any) -> np.ndarray:
    if not isinstance(column, pa.Array):
        return np.zeros(len(column), bool)
    blank = pc.equal(pc.binary_length(column), 0) if is_text(column) else column.is_null()
    return blank.to_numpy(zero_copy_only=False)


def _to_fields(
    header: list[Any], sources: dict[str, Any], columns: dict[int, Any], usual_mark: str
) -> Fields:
    for place in columns:
        columns[place] = _tidy(columns[place])
    if len(lengths := {len(column): header[place] for place, column in columns.items()}) > 1:
        raise ValueError(
            f"The columns differ in length: {', '.join(f'{b} has {a}' for a, b in lengths.items())}."
        )
    filled = ~np.logical_and.reduce([_blank(column) for column in columns.values()])
    if not filled.any():
        raise ValueError("The dataset is empty: the table has no rows.")
    if not filled.all():
        columns.update({place: column.filter(filled) for place, column in columns.items()})
    label_place = sources.pop("episodes", None)
    mark = find_decimal_mark(
        {str(header[place]): columns[place] for place in names_in(sources) if is_text(columns[place])},
        usual_mark,
    )
    uses = Counter(names_in([sources, label_place]))

    def convert(field: str, place: int) -> Field:
        uses[place] -= 1
        pa.default_memory_pool().release_unused()
        column = columns[place] if uses[place] else columns.pop(place)
        return to_field(f"{field} (column {header[place]})", column, mark)

    fields = {field: _assemble(source, partial(convert, field)) for field, source in sources.items()}
    steps = fields.pop("steps", None)
    pa.default_memory_pool().release_unused()
    if label_place is None:
        return mark_episodes(fields)
    labels = [_label_codes(str(header[place]), columns[place]) for place in names_in(label_place)]
    return order_episodes(fields, np.ravel_multi_index(labels, [codes.max() + 1 for codes in labels]), steps)


def _assemble(source: Any, convert: Callable[[int], Field]) -> Field:
    if isinstance(source, Mapping):
        return {key: _assemble(part, convert) for key, part in source.items()}
    if isinstance(source, list):
        return np.column_stack([convert(place) for place in source])
    return convert(source)


def _label_codes(name: str, labels: Any) -> np.ndarray:
    """Episode labels of any type as 0, 1, 2, ... in order of appearance."""
    if (blank := _blank(labels)).any():
        raise ValueError(f"episodes (column {name}), row {blank.argmax()}: the cell is empty.")
    labels = labels if isinstance(labels, pa.Array) else pa.array(map(str, labels))
    return labels.dictionary_encode().indices.to_numpy().astype(np.int64)
