"""Dates and times as days since 1970."""

import re
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = re.compile(
    rf"\d{{4}}-\d\d$|\d{{4}}[-/.]\d\d?[-/.]\d\d?\b|\d{{4}}-\d\d-\d\dT"
    r"|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4})( |,|$)"
    rf"|(\w+, )?(\d\d?[-. ]+{MONTH}|{MONTH}\.? \d\d?,?|{MONTH})[-, ]+\d{{2,4}}\b|\d\d?:\d\d(:\d\d|$| [ap]m)",
    re.IGNORECASE,
)
SHORT_YEARS = [
    "%d-%b-%y",
    *(mark.join((*start, "%y")) for mark in "/.-" for start in (("%d", "%m"), ("%m", "%d"))),
]
TICKS_PER_DAY = {"s": 86_400, "ms": 86_400e3, "us": 86_400e6, "ns": 86_400e9}


def from_arrow(column: Any) -> np.ndarray:
    """NaN where a cell is empty."""
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    ticks = column.view(pa.int64() if column.type.bit_width == 64 else pa.int32())
    return ticks.to_numpy(zero_copy_only=False) / TICKS_PER_DAY[column.type.unit]


def from_text(name: str, texts: list[str]) -> np.ndarray:
    """One format must read them all. Where two do, and disagree, the table is refused."""
    for kind in (pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        with suppress(pa.ArrowInvalid):
            return from_arrow(pc.cast(pa.array(texts, pa.string()), kind))
    import pandas as pd
    from pandas.tseries.api import guess_datetime_format

    first = texts[0]
    with warnings.catch_warnings(action="ignore"):
        guesses = {guess_datetime_format(first, dayfirst=day) for day in (False, not first[:4].isdigit())}
    clocks = ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p"]
    others = [
        "%b %Y",
        "%B %Y",
        "%b-%y",
        *SHORT_YEARS,
        *clocks,
        *(f"{day} {clock}" for day in SHORT_YEARS for clock in clocks),
    ]
    layouts = ["ISO8601"] if re.match(r"\d{4}-\d\d-", first) else [*filter(None, guesses)] or others
    if "%B" in layouts[0]:
        layouts.append(layouts[0].replace("%B", "%b"))  # "May" is spelled alike in both
    readings = [pd.to_datetime(texts, format=layout, utc=True, errors="coerce") for layout in layouts]
    complete = [from_arrow(pa.array(reading)) for reading in readings if not reading.hasnans]
    if not complete:
        best = min(readings, key=lambda reading: reading.isna().sum())
        raise ValueError(f"{name}: {texts[best.isna().argmax()]!r} is no date in the form of {first!r}.")
    if (differs := complete[0] != complete[-1]).any():
        raise ValueError(
            f"{name}: in {texts[differs.argmax()]!r}, the day or the month may come first. Write dates as "
            "2024-01-31."
        )
    return complete[0]
