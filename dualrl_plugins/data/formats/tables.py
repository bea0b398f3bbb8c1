"""Tables whose columns are fetched one at a time: data frames, Parquet and JSON lines."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.json
import pyarrow.parquet

from dualrl_plugins.data.formats.cells import tidy
from dualrl_plugins.data.formats.guards import RefusedError, check_fits, reading

BATCH_ROWS = 1 << 15


class Table:
    """A data frame, an Arrow table or a dict of columns."""

    mark: str | None = None  # the decimal mark, where the whole table has settled it
    usual_mark = "."
    file_rows: dict[str, int]  # for a folder, how many rows each file gave

    def __init__(self, frame: Any) -> None:
        if any(getattr(getattr(frame, "index", None), "names", ())):  # such as set_index("customer_id")
            frame = frame.reset_index(level=[n for n in frame.index.names if n and n not in frame.columns])
        self._frame, self.file_rows = frame, {}
        self._keys = list(getattr(frame, "column_names", None) or getattr(frame, "columns", frame))
        self.header = [plain_name(key) for key in self._keys]

    def find_header[T](self, match: Callable[[list[str]], T], by_position: bool = False) -> T:
        """`match(header)`. A file with title rows tries its first lines until one matches."""
        return match(self.header)

    def prepare(self, places: Collection[int], as_text: Collection[int]) -> None:
        """Says which columns may be asked for, and which of them are labels whatever they look like."""
        lengths = {len(self._frame[self._keys[place]]): self.header[place] for place in places}
        if len(lengths) > 1:
            sizes = ", ".join(f"{name} has {length}" for length, name in lengths.items())
            raise ValueError(f"The columns differ in length: {sizes}.")

    def column(self, place: int) -> Any:
        """An Arrow array, or a list where Arrow cannot hold the cells."""
        return tidy(_to_arrow(self._frame[self._keys[place]]))

    def batches(self) -> Iterator[Any]:
        """Every column, as Arrow record batches of a bounded size."""
        return iter(pa.table(self._frame).to_batches(BATCH_ROWS))


def plain_name(name: Any) -> str:
    return " ".join(str(name).split())


def _to_arrow(column: Any) -> Any:
    try:
        return (
            column if isinstance(column, pa.ChunkedArray | pa.Array) else pa.array(column, from_pandas=True)
        )
    except pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError:
        cells = list(column)
    if all(cell is None or np.isscalar(cell) for cell in cells):  # text among numbers
        return pa.array([None if cell is None or cell != cell else str(cell) for cell in cells])
    return cells  # Arrow takes no cells with several axes, such as images


def natural_order(name: Any) -> list[Any]:
    """A sorting key that puts part-2 before part-10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(name))]


def files_in(folder: Path, *suffixes: str) -> list[Path]:
    """Without the hidden and `_`-prefixed files that Spark and others leave beside the data."""
    found = [path for path in folder.rglob("*") if path.suffix.lower() in suffixes and path.is_file()]
    shown = [path for path in found if not any(part[0] in "._" for part in path.relative_to(folder).parts)]
    return sorted(shown, key=natural_order)


class ParquetTable(Table):
    """A file, or a folder's files as one table. Folders named `key=value` add a column."""

    def __init__(self, path: Path, files: list[Path]) -> None:
        self._path, self._metadata = path, []
        for file in files:
            with reading(file):
                self._metadata.append(pa.parquet.read_metadata(file))
        schemas = [metadata.schema.to_arrow_schema() for metadata in self._metadata]
        for file, schema in zip(files, schemas, strict=True):
            if odd := set(schema.names) ^ set(schemas[0].names):
                raise RefusedError(
                    f"{file} and {files[0]} differ in their columns: {', '.join(sorted(odd))}."
                )
        with reading(path):
            schema = pa.unify_schemas(schemas, promote_options="permissive")
            # Text is read as codes, which take a fraction of the time and room.
            texts = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
            coded = pa.dictionary(pa.int32(), pa.string())
            schema = pa.schema([field.with_type(coded) if field.name in texts else field for field in schema])
            options = {
                "format": pa.dataset.ParquetFileFormat(dictionary_columns=texts),
                "partitioning": "hive" if path.is_dir() else None,
                "partition_base_dir": str(path),
            }
            found = pa.dataset.dataset(list(map(str, files)), **options).schema
            schema = pa.schema([*schema, *(field for field in found if field.name not in schema.names)])
            self._dataset = pa.dataset.dataset(list(map(str, files)), schema, **options)
        self._keys, self.header = schema.names, [plain_name(name) for name in schema.names]
        self.file_rows = {str(file): each.num_rows for file, each in zip(files, self._metadata, strict=True)}

    def prepare(self, places: Collection[int], as_text: Collection[int]) -> None:
        used = tuple(self._keys[place] for place in places)
        groups = [each.row_group(index) for each in self._metadata for index in range(each.num_row_groups)]
        chunks = (group.column(index) for group in groups for index in range(group.num_columns))
        values = sum(chunk.num_values for chunk in chunks if chunk.path_in_schema.startswith(used))
        check_fits(self._path, {"its rows": 8 * max(values, sum(self.file_rows.values()))})

    def column(self, place: int) -> Any:
        with reading(self._path):
            column = tidy(
                self._dataset.to_table([self._keys[place]], batch_size=1 << 20, use_threads=False)[0]
            )
        pa.default_memory_pool().release_unused()
        return column

    def batches(self) -> Iterator[Any]:
        with reading(self._path):
            yield from self._dataset.to_batches(
                batch_size=BATCH_ROWS, batch_readahead=1, fragment_readahead=1
            )


def read_json(path: Path, files: list[Path]) -> Table:
    """JSON lines with one object for each row, or one JSON list of such objects."""
    check_fits(path, {"its text": 3 * sum(file.stat().st_size for file in files)})
    tables = []
    for file in files:
        with reading(file), file.open(encoding="utf-8-sig") as text:
            if text.read(100).lstrip().startswith("["):
                text.seek(0)
                tables.append(pa.Table.from_struct_array(pa.array(json.load(text))))
            else:
                tables.append(pa.json.read_json(file, pa.json.ReadOptions(block_size=1 << 24)))
    with reading(path):
        table = Table(pa.concat_tables(tables, promote_options="permissive"))
    table.file_rows = {str(file): len(part) for file, part in zip(files, tables, strict=True)}
    return table
