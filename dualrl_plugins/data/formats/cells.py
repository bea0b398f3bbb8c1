"""Turns a table's columns into numbers, categories and dates, text cells included."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dualrl_plugins.data.fields import Field, as_field, refuse_rows
from dualrl_plugins.data.formats import dates
from dualrl_plugins.data.schema.values import Categories, Days, Values, as_categories, ordered, spelling

TRUE, FALSE = ("true", "yes", "t", "y"), ("false", "no", "f", "n")
# Among numbers and dates these mean an empty cell. Among categories, "none" or "NA" is a label like any.
NO_VALUE = ("", "-", "--", "?", "na", "n/a", "#n/a", "nan", "nat", "none", "null", "\\n", "<na>")
OTHER_MARK = {".": ",", ",": "."}
GROUPING_SPACE = "(\\d)[ \u00a0\u202f'’](\\d{3})"
CURRENCY = "[ \u00a0]?[$€£¥₹][ \u00a0]?"
NUMERIC = re.compile(rf"[-+−(]?({CURRENCY})?[-−]?[.,]?\d[\d.,'’\s]*(e[-+]?\d+)?({CURRENCY}|\s?%)?[-)]?", re.I)
SAMPLE = 200  # cells, to tell a column's kind


@contextmanager
def counting_from(first_row: int) -> Iterator[None]:
    """Makes an error about a batch name the row of the whole table."""
    try:
        yield
    except ValueError as error:
        message = re.sub(r"(?<=, row )\d+", lambda row: str(int(row[0]) + first_row), str(error), count=1)
        raise type(error)(message) from None


def is_text(column: Any) -> bool:
    return isinstance(column, pa.Array) and column.type in (pa.string(), pa.large_string())


def looks_numeric(cell: str) -> bool:
    return bool(NUMERIC.fullmatch(cell)) and not dates.DATE.match(cell)


def tidy(column: Any) -> Any:
    """In one piece and in a plain type, with text trimmed. Text that came as codes stays so."""
    if not isinstance(column, pa.ChunkedArray | pa.Array):
        return column
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if isinstance(column, pa.DictionaryArray):
        if is_text(column.dictionary):
            return pa.DictionaryArray.from_arrays(column.indices, tidy(column.dictionary), safe=False)
        column = column.dictionary_decode()
    if pa.types.is_decimal(column.type) or pa.types.is_null(column.type):
        return column.cast(pa.float64())
    if pa.types.is_string_view(column.type):
        column = column.cast(pa.large_string())
    return pc.ascii_trim_whitespace(column.fill_null("")) if is_text(column) else column


def blank(column: Any) -> np.ndarray:
    if not isinstance(column, pa.Array):
        return np.array([cell is None for cell in column], bool)
    if isinstance(column, pa.DictionaryArray):
        return np.append(blank(column.dictionary), True)[_indices(column)]
    empty = pc.equal(pc.binary_length(column), 0) if is_text(column) else column.is_null(nan_is_null=True)
    return empty.to_numpy(zero_copy_only=False)


def _indices(column: Any) -> np.ndarray:
    return column.indices.fill_null(-1).to_numpy()


def kind_of(column: Any) -> str:
    """Whether a column holds numbers (flags and vectors among them), dates or categories."""
    if not isinstance(column, pa.Array):
        return "number"
    if pa.types.is_temporal(column.type):
        return "date"
    text = column.dictionary if isinstance(column, pa.DictionaryArray) else column
    if not is_text(text) or _holds_vectors(text):
        return "number"
    text = text.filter(pc.invert(pc.is_in(pc.ascii_lower(text), pa.array(NO_VALUE, text.type))))
    sample = text.take(np.linspace(0, len(text) - 1, min(SAMPLE, len(text))).astype(int))
    cells = [cell.decode(errors="replace") for cell in sample.cast(pa.large_binary()).to_pylist()]
    if 2 * sum(bool(dates.DATE.match(cell)) for cell in cells) > len(cells):
        return "date"
    if 2 * sum(map(looks_numeric, cells)) >= len(cells):
        return "number"
    words = pc.unique(pc.ascii_lower(text))
    return (
        "category"
        if pc.is_in(words, pa.array((*TRUE, *FALSE, "0", "1"), text.type)).false_count
        else "number"
    )


def is_worded(column: Any) -> bool:
    """Whether a column of actions holds labels that could pass for numbers: yes and no, or 5% and none."""
    text = column.dictionary if isinstance(column, pa.DictionaryArray) else column
    if not is_text(text):
        return False
    digits, offers = (
        pc.match_substring_regex(text, pattern).true_count for pattern in (r"\d", r"(?i)%$|^none$")
    )
    return not digits or bool(offers)


def parse(name: str, column: Any, mark: str | None, kind: str | None = None) -> Values:
    """A column that may have empty cells, as its `kind` or as the kind that its cells show."""
    kind = kind or kind_of(column)
    if kind == "category":
        return _categories(name, column)
    if isinstance(column, pa.Array) and pa.types.is_temporal(column.type):
        return Days(dates.from_arrow(column))
    if kind == "date" and (is_text(column) or isinstance(column, pa.DictionaryArray)):
        coded = _categories(name, column)
        known = [place for place, label in enumerate(coded.labels) if label.lower() not in NO_VALUE]
        days = np.full(len(coded.labels) + 1, np.nan)
        days[known] = dates.from_text(name, [coded.labels[place] for place in known])
        return Days(days[coded.codes])
    if isinstance(column, pa.DictionaryArray):
        column = column.dictionary_decode().fill_null("")
    if not isinstance(column, pa.Array) or pa.types.is_nested(column.type):
        return to_field(name, column)
    if is_text(column):
        if _holds_vectors(column):
            return to_field(name, column)
        numbers = _cast(column) if mark != "," else None
        numbers = _parse_with_gaps(name, column, mark) if numbers is None else numbers
    elif column.null_count:
        numbers = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    else:
        numbers = column.to_numpy(zero_copy_only=False)
    if numbers.dtype.kind not in "biuf":
        raise ValueError(f"{name} holds {column.type}, which is neither a number, a date nor text.")
    if numbers.dtype.kind == "f":
        refuse_rows(name, numbers, np.isinf, "is not finite")
    return numbers


def _parse_with_gaps(name: str, text: Any, mark: str | None) -> np.ndarray:
    mark = mark or find_decimal_mark({name: text}, ".")
    absent = pc.is_in(pc.ascii_lower(text), pa.array(NO_VALUE, text.type))
    percent = pc.ends_with(text, "%")
    numbers = _parse(
        name,
        pc.if_else(absent, "0", pc.utf8_rtrim(text, "% \u00a0") if percent.true_count else text),
        mark,
        1,
    )
    if percent.true_count:
        numbers = np.where(percent.to_numpy(zero_copy_only=False), numbers / 100, numbers)
    if not absent.true_count:
        return numbers
    return np.where(absent.to_numpy(zero_copy_only=False), np.nan, numbers)


def _categories(name: str, column: Any) -> Categories:
    if isinstance(column, pa.Array) and pa.types.is_temporal(column.type):
        column = column.cast(pa.string())
    if not (is_text(column) or isinstance(column, pa.DictionaryArray)):
        return as_categories(parse(name, column, None, "number"))
    coded = column.dictionary_encode()
    try:
        texts = [unicodedata.normalize("NFC", text).strip() for text in coded.dictionary.to_pylist()]
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{name}: {error.object[:40]!r} is not UTF-8. Save the file as 'CSV UTF-8'."
        ) from None
    found = Categories(texts, _indices(coded))
    counts = np.bincount(found.codes + 1, minlength=len(texts) + 1)[1:].tolist()
    # A data frame's categories may list more than its rows hold. Of a word's spellings, the commonest stays.
    used = sorted((count, text) for count, text in zip(counts, texts, strict=True) if count and text)
    labels = ordered(list({spelling(text): text for _, text in used}.values()))
    return Categories(labels, found.among(labels).clip(min=-1))


def label_codes(name: str, labels: Any) -> np.ndarray:
    """Episode labels of any type as 0, 1, 2, ... in order of appearance."""
    if (empty := blank(labels)).any():
        raise ValueError(f"{name}, row {empty.argmax()}: the cell is empty.")
    if isinstance(labels, pa.DictionaryArray):
        labels = labels.dictionary.dictionary_encode().indices.take(labels.indices)
    labels = labels if isinstance(labels, pa.Array) else pa.array(map(str, labels))
    return labels.dictionary_encode().indices.to_numpy()


def to_field(name: str, column: Any, decimal_mark: str | None = None) -> Field:
    """An Arrow array or a Python list as finite numbers. Errors name the column and the row."""
    if not isinstance(column, pa.Array):
        return as_field(name, column)
    if isinstance(column, pa.DictionaryArray):
        column = column.dictionary_decode()
    if column.null_count:
        raise ValueError(f"{name}, row {pc.index(column.is_null(), True).as_py()}: the cell is empty or NaN.")
    if pa.types.is_struct(column.type):
        parts = zip(column.type, column.flatten(), strict=True)
        return {key.name: to_field(f"{name}/{key.name}", part) for key, part in parts}
    return as_field(name, _to_array(name, column, decimal_mark or find_decimal_mark({name: column}, "."), 1))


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
    return bool(
        pc.match_substring_regex(text[:1], r"(?i)^\[[-+.\d\s]*(\d|true|false)|^\([-+.\de]*, ").true_count
    )


def _parse(name: str, text: Any, decimal_mark: str, per_row: int) -> np.ndarray:
    plain = text
    if decimal_mark == ",":
        plain = pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
    if (numbers := _cast(plain)) is not None:
        return numbers
    plain = pc.replace_substring_regex(pc.replace_substring(plain, ",", ""), GROUPING_SPACE, r"\1\2")
    plain = pc.replace_substring_regex(plain, CURRENCY, "")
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
    texts = {name: text for name, text in columns.items() if is_text(text) and not _holds_vectors(text)}
    scalars = {name: text for name, text in texts.items() if kind_of(text) == "number"}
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
    text = pc.replace_substring_regex(text, f"{CURRENCY}|%", "")
    grouped = rf"^[+−-]?[1-9]\d{{0,2}}([{separator}]\d{{3}})+([{OTHER_MARK[separator]}]\d*)?$"
    holding = text.filter(pc.match_substring(text, separator))
    return not pc.match_substring_regex(holding, grouped).false_count
