"""Roles that no conventional name settles, but the cells do: ids, clocks and the observation."""

import re
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa

from dualrl_plugins.data.fields import DataWarning
from dualrl_plugins.data.formats import cells, dates
from dualrl_plugins.data.formats.columns import HOW_TO_MAP, is_bookkeeping, words
from dualrl_plugins.data.formats.layout import MARKS
from dualrl_plugins.data.formats.ordering import Clock, grouped
from dualrl_plugins.data.formats.source import Source
from dualrl_plugins.data.formats.tables import natural_order
from dualrl_plugins.data.schema.encoding import MAX_CATEGORIES
from dualrl_plugins.data.schema.values import Days

ID = "(id|uuid|index|idx|number|no)"
STREAM = re.compile(rf"(env|environment|worker|actor|agent) {ID}|env")  # plays one episode after another
WHO = "(customer|client|user|patient|subject)"
ENTITY = re.compile(rf"({WHO}|account|member|session|visitor|student|player|stay|case|run) {ID}|{WHO}|id")
ANY_ID = re.compile(r".+ (id|uuid)")
TIMESTAMP = re.compile(r"t|timestamp|time stamp|date|datetime|date time")
PERIOD = re.compile(r"time|day|week|month|period|round|tick")  # may as well be a duration or a weekday
DATED = re.compile(r".+ (date|time|timestamp|at|on)|date .+|ts")
NO_FEATURE = re.compile(r"(next .+|.+ next)|probability|unfamiliar|logged action")
MIN_FREE_TEXTS = 50  # different ones, before text that seldom repeats counts as names or notes


def named(source: Source, pattern: re.Pattern[str], places: list[int] | None = None) -> list[int]:
    places = source.unused() if places is None else places
    return [place for place in places if pattern.fullmatch(" ".join(words(source.header[place])))]


def id_columns(source: Source) -> list[int]:
    return [place for pattern in (STREAM, ENTITY, ANY_ID) for place in named(source, pattern)]


def clock_columns(source: Source) -> list[int]:
    """Best first. One that is also part of the observation may still give the order."""
    shown = [place for place in source.places("observations") if source.header[place].lower() != "t"]
    places = [*source.unused(), *shown]
    return [place for pattern in (TIMESTAMP, PERIOD, DATED) for place in named(source, pattern, places)]


def _repeats(source: Source, place: int) -> bool:
    """Whether a column groups rows: it is neither one value throughout, nor a different one in each row."""
    return (
        not cells.blank(source.column(place)).all()
        and 0 < source.codes(place).max() < len(source.closing) - 1
    )


def find_labels(source: Source, chosen: bool) -> np.ndarray | None:
    """A code for each row's episode, or for whoever went through it. Sets the role that this takes."""
    roles = source.roles
    if not chosen:
        found = [place for place in named(source, STREAM) if _repeats(source, place)]
        if "episodes" not in roles and not found:
            found = _entity(source)
        if found:
            roles["episodes"] = [*source.places("episodes"), *found]
    if "episodes" not in roles:
        return _file_labels(source)
    first, *others = (source.codes(place) for place in source.places("episodes"))
    for codes in others:
        first = cells.label_codes("", pa.array(first * (np.int64(codes.max()) + 1) + codes))
    return first


def _entity(source: Source) -> list[int]:
    if "next_observations" in source.roles:  # each row is complete, so a wrong guess could only do harm
        return []
    timed = bool(source.roles.keys() & {"steps", "order"} or clock_columns(source))
    flagged = bool(source.roles.keys() & set(MARKS))
    known = [place for place in named(source, ENTITY) if _repeats(source, place)]
    found = known or [place for place in named(source, ANY_ID) if _repeats(source, place)]
    if not found or not (timed or flagged):
        return []
    if len(found) == 1 and (known or not flagged):
        return found
    if flagged:  # an id that changes only where a flag ends the episode adds nothing
        flags = [source.flags(role) for role in MARKS[:3] if role in source.roles]
        going_on = ~np.logical_or.reduce([source.closing, *flags])[:-1]
        found = [place for place in found if np.diff(source.codes(place))[going_on].any()]
        if not found:
            return []
    names = [source.header[place] for place in found]
    raise ValueError(
        f"It is unclear whether {' or '.join(names)} tells episodes apart. Pass columns={{'episodes': "
        f"{names[0]!r}}} (--column episodes={names[0]}), or list the column under 'ignore'."
    )


def _file_labels(source: Source) -> np.ndarray | None:
    """In a folder with nothing else to go by, no step leads from one file into the next."""
    rows = source.table.file_rows
    if len(rows) < 2 or "next_observations" in source.roles or sum(rows.values()) != len(source.closing):
        return None
    by_name = all(re.search(r"(ep|episode|traj|trajectory|demo)[-_]?\d", Path(name).stem) for name in rows)
    by_flags = source.roles.keys() & set(MARKS) and not source.roles.keys() & {"steps", "order"}
    return np.repeat(np.arange(len(rows)), list(rows.values())) if by_name or by_flags else None


def read_clock(source: Source, role: str, place: int) -> Clock:
    title, name = source.title(role, place), source.header[place]
    values = source.parsed(role, place, "date" if cells.kind_of(source.column(place)) == "date" else "number")
    numbers = values.days if isinstance(values, Days) else values
    if (empty := np.isnan(numbers)).any():
        raise ValueError(f"{title}, row {empty.argmax()}: the cell is empty.")
    if not isinstance(values, Days) and "date" in words(name) and 1900_00_00 < numbers.min() < 2200_00_00:
        distinct, codes = np.unique(numbers.astype(int), return_inverse=True)  # such as 20240131
        values = Days(numbers := dates.from_text(title, list(map(str, distinct)))[codes])
    since_1970 = isinstance(values, Days) or numbers.min() > 1e9
    return Clock(
        name, numbers, dated=bool(since_1970), in_days=isinstance(values, Days), has_gaps=role == "steps"
    )


def find_clock(source: Source, labels: np.ndarray | None) -> Clock | None:
    for role in ("steps", "order"):
        if role in source.roles:
            if len(source.places(role)) > 1:
                raise ValueError(f"{role} must be one column, not {', '.join(source.names(role))}.")
            return read_clock(source, role, source.places(role)[0])
    if labels is None and not source.roles.keys() & set(MARKS):
        return None  # rows with nothing but a time may as well be independent decisions
    for place in clock_columns(source):
        column = source.column(place)
        kind, sure = cells.kind_of(column), bool(named(source, TIMESTAMP, [place]))
        if kind == "category" or (not sure and cells.blank(column).any()):
            continue
        if kind != "date" and named(source, DATED, [place]):
            continue
        clock = read_clock(source, "steps", place)
        if source.header[place] == "T" and (
            clock.values.dtype.kind == "f" or clock.values.min() not in (0, 1)
        ):
            continue  # more likely a temperature
        if (sure and source.header[place] != "T") or _runs_one_way(source, place, clock, labels):
            source.roles["steps"] = place
            return clock
    return None


def _runs_one_way(source: Source, place: int, clock: Clock, labels: np.ndarray | None) -> bool:
    """Whether a column that need not be a clock acts like one. Refuses a table that leaves it open."""
    labels = np.zeros(len(clock.values), np.int8) if labels is None else labels
    order = grouped(labels)
    inside = np.diff(labels[order]) == 0
    strides = np.diff(clock.values[order].astype(float))[inside]
    if (strides > 0).all() or (strides < 0).all():
        return len(strides) > 0
    in_time = np.lexsort((clock.values, labels))
    repeats = (np.diff(clock.values[in_time]) == 0) & inside
    if repeats.any() or place in source.places("observations") or source.header[place] == "T":
        return False
    if clock.dated:
        return True
    name = source.header[place]
    raise ValueError(
        f"The rows are not in the order of the column {name}. If it gives their order, pass "
        f"columns={{'steps': {name!r}}} (--column steps={name}). If not, list it under 'ignore'."
    )


def find_observations(source: Source) -> None:
    """With no column named as the observation, it is every column that has no other role."""
    roles, found = source.roles, []
    others = [*named(source, NO_FEATURE), *named(source, ENTITY), *named(source, STREAM)]
    for place in source.unused():
        if place in others or is_bookkeeping(source.header[place]):
            source.notes[place] = "bookkeeping"
        elif reason := _unfit(source, place):
            source.notes[place] = reason
        else:
            found.append(place)
    if not found:
        raise ValueError(f"No column holds the observations. Name them obs_0, obs_1, or pass {HOW_TO_MAP}.")
    roles["observations"] = sorted(found, key=lambda place: natural_order(words(source.header[place])))
    warnings.warn(
        f"The observation is every column with no other role: {', '.join(source.names('observations'))}. "
        "List any that is not known before the decision under 'ignore' (--column ignore=NAME).",
        DataWarning,
        stacklevel=6,
    )


def _unfit(source: Source, place: int) -> str | None:
    column = source.column(place)
    if place in source.places("categories"):
        return None
    if cells.blank(column).all():
        return "empty"
    kind = cells.kind_of(column)
    if kind == "category":
        count = len(column.dictionary_encode().dictionary)
        if count > MAX_CATEGORIES or count > max(MIN_FREE_TEXTS, len(column) / 2):
            return f"{count:,} different texts"
    return "a date" if kind == "date" else None
