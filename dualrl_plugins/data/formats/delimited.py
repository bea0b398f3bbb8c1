"""CSV files, as spreadsheets and people save them."""

import csv
import itertools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv

from dualrl_plugins.data.formats.cells import find_decimal_mark, looks_numeric, tidy
from dualrl_plugins.data.formats.columns import MissingColumnError
from dualrl_plugins.data.formats.guards import RefusedError, check_fits, reading
from dualrl_plugins.data.formats.tables import Table, plain_name

DELIMITERS = ",;\t|"
USUAL_MARKS = {";": ","}  # for decimals, by delimiter
MAX_TITLE_LINES = 50
LONGEST_LINE = 1 << 22


class CsvTable(Table):
    def __init__(self, path: Path) -> None:
        self._path, self.file_rows = path, {}
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            self._lines = list(
                itertools.islice(iter(lambda: file.readline(LONGEST_LINE), ""), MAX_TITLE_LINES)
            )
        if any("\0" in line for line in self._lines):
            raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.")

    def _splits(self) -> Iterator[tuple[int, str, list[str]]]:
        for (number, line), delimiter in itertools.product(enumerate(self._lines), DELIMITERS):
            with suppress(csv.Error):  # one huge cell: this is not the delimiter
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                yield number, delimiter, [plain_name(cell) for cell in cells]

    def find_header[T](self, match: Callable[[list[str]], T], by_position: bool = False) -> T:
        splits = [split for split in self._splits() if any(split[2])]
        if not splits:
            raise ValueError(f"The dataset is empty: {self._path} has no header.")
        most = max(len(cells) for _, _, cells in splits)
        number, self.delimiter, widest = next(split for split in splits if len(split[2]) == most)
        numbered = [str(place) for place in range(most)]
        is_data = widest != numbered and any(map(looks_numeric, widest))
        if by_position:
            self.usual_mark = USUAL_MARKS.get(self.delimiter, ".")
            self._skipped, self.header = number + (not is_data), numbered if is_data else widest
            return match(self.header)
        failures = []
        for number, self.delimiter, self.header in splits:
            self._skipped, self.usual_mark = number + 1, USUAL_MARKS.get(self.delimiter, ".")
            try:
                if len(self.header) > 1 or most == 1:
                    return match(self.header)
            except MissingColumnError as error:
                failures.append((sum(map(bool, self.header)) + (self.header == widest) * most, error))
        if is_data:
            raise ValueError(
                f"{self._path} has no header: it begins with {', '.join(widest[:6])}. Choose columns by "
                "position, from 0: columns={'observations': [0, 1], 'actions': 2}, or --column actions=2."
            )
        raise max(failures, key=lambda failure: failure[0])[1]

    def prepare(self, places: Collection[int], as_text: Collection[int]) -> None:
        check_fits(self._path, {"its text": 3 * self._path.stat().st_size})
        with self._explaining():
            table = self._with_plain_numbers(places, as_text) if self.usual_mark == "." else None
            table = self._open(places, places).read_all() if table is None else table
        self._columns = {place: table[str(place)] for place in places}
        del table  # so that each column is freed once it is in one piece
        for place in places:
            self._columns[place] = tidy(self._columns[place])
        numeric = {self.header[place]: self._columns[place] for place in places if place not in as_text}
        self.mark = find_decimal_mark(numeric, self.usual_mark)

    def column(self, place: int) -> Any:
        return self._columns[place]

    def batches(self) -> Iterator[Any]:
        """All as text, so that it can be written out again as it came."""
        places = range(len(self.header))
        with self._explaining(), self._open(places, places) as batches:
            yield from batches

    def _with_plain_numbers(self, places: Collection[int], as_text: Collection[int]) -> Any:
        """The table, if the columns that begin with plain numbers go on so. Their text is never held."""
        with suppress(pa.ArrowInvalid):
            with self._open(places, as_text) as start:
                texts = [
                    int(field.name) for field in start.schema if field.type not in (pa.int64(), pa.float64())
                ]
            return self._open(places, texts).read_all()
        return None

    def _open(self, places: Collection[int], as_text: Collection[int]) -> Any:
        rows = pa.csv.ReadOptions(
            use_threads=False,  # threads lose the line numbers
            block_size=LONGEST_LINE,
            skip_rows=self._skipped,
            column_names=[str(place) for place in range(len(self.header))],
        )
        layout = pa.csv.ParseOptions(
            delimiter=self.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=self._on_odd_row,
        )
        cells = pa.csv.ConvertOptions(
            check_utf8=False,
            include_columns=[str(place) for place in places],
            column_types={str(place): pa.large_string() for place in as_text},
            null_values=[],
        )
        return pa.csv.open_csv(self._path, rows, layout, cells)

    def _on_odd_row(self, row: Any) -> str:
        if not row.text.strip(f"{self.delimiter} \t"):
            return "skip"
        self._fault = (
            f"Line {row.number} of {self._path}, {row.text[:60]!r}, has {row.actual_columns} cells, but the "
            f"header has {row.expected_columns}. Is the file cut short?"
        )
        return "error"

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        self._fault = ""
        with reading(self._path):
            try:
                yield
            except pa.ArrowInvalid as error:
                raise RefusedError(self._fault or f"{self._path} cannot be read: {error}") from None
