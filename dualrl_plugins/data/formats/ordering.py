"""Puts a table's rows in order, going by its episode labels and its clock."""

from dataclasses import dataclass

import numpy as np

MIN_REGULAR = 0.6  # a clock ticks regularly if this share of its strides are about its usual one
JITTER, GAP = 0.25, 1.5  # in usual strides


@dataclass
class Clock:
    name: str
    values: np.ndarray
    dated: bool  # it never starts again, and all episodes share it
    in_days: bool
    has_gaps: bool  # a long stride means that rows are missing


@dataclass
class Arrangement:
    """Each flag is for the rows once they are in `order`."""

    order: np.ndarray | None
    starts: np.ndarray
    gaps: np.ndarray  # rows after which some are missing
    unfinished: np.ndarray  # last rows at which the log, and not the episode, may have ended
    first_steps: np.ndarray  # rows that are start states


class DisorderError(ValueError):
    """The rows cannot be put into episodes."""


def grouped(labels: np.ndarray) -> np.ndarray:
    """The stable order by label. Sorting one key in place is several times as fast as a stable argsort."""
    keys = labels.astype(np.int64)
    keys *= len(labels)
    keys += np.arange(len(labels), dtype=np.uint32)
    keys.sort()
    keys %= len(labels)
    return keys


def arrange(
    labels: np.ndarray, clock: Clock | None, ended: np.ndarray, streams: bool, in_turn: bool
) -> Arrangement:
    """`ended` flags the rows known to end an episode.

    With `streams`, a label plays many episodes. With `in_turn`, labels are known to be interleaved.
    """
    order, repeat = grouped(labels) if in_turn and clock is None else None, None
    if clock is not None:
        order, repeat = _by_clock(labels, clock, streams)
    rows = slice(None) if order is None else order
    labels, steps = labels[rows], None if clock is None else clock.values[rows]
    ended = ended[rows]
    changes = np.append(True, labels[1:] != labels[:-1])
    starts = changes if steps is None else changes | np.append(True, steps[1:] <= steps[:-1])
    first_rows = np.flatnonzero(starts)
    # A label that comes back must begin a new episode, as when logs are pasted together.
    returns = np.delete(first_rows, np.unique(labels[first_rows], return_index=True)[1])
    fresh = ended[returns - 1]
    if steps is not None:
        fresh = (fresh & ~changes[returns]) | (
            (steps[returns] == steps.min()) & (changes[returns] | (steps[returns - 1] > steps[returns]))
        )
    if not fresh.all():
        raise DisorderError(
            repeat
            or f"episodes, row {returns[fresh.argmin()]}: this episode's label was used before, so episodes "
            "are interleaved or labels repeat. Sort the rows by episode, or name the column that gives their "
            "order under 'steps'."
        )
    last_rows = np.append(first_rows[1:], len(labels)) - 1
    if (
        steps is None
        and (long := last_rows > first_rows).any()
        and ended[first_rows[long]].all()
        and not ended[last_rows[long]].any()
        and not streams
    ):
        raise DisorderError(
            "Each episode's flag is on its first row, so the newest rows seem to come first. Sort the rows "
            "oldest first, or name the column that gives their order under 'steps'."
        )
    gaps, stride = np.empty(0, int), 0.0
    if clock is not None and steps is not None:
        gaps, stride = _find_gaps(clock, steps, starts, ended)
    if clock is not None and steps is not None and clock.dated:
        unfinished = steps[last_rows] + stride / 2 >= steps.max()
    else:
        unfinished = _last_in_file(order, first_rows, last_rows) | (
            streams & np.append(changes[1:], True)[last_rows]
        )
    at_zero = starts if steps is None or (clock and clock.dated) else steps == steps.min()
    return Arrangement(order, starts, gaps, last_rows[unfinished], at_zero if at_zero.sum() > 1 else starts)


def _by_clock(labels: np.ndarray, clock: Clock, streams: bool) -> tuple[np.ndarray | None, str | None]:
    """The order of the rows and, if a label has the same time twice, what to say should that matter."""

    def rising(rows: np.ndarray | slice) -> np.ndarray:
        keys, times = labels[rows], clock.values[rows]
        return (keys[1:] > keys[:-1]) | ((keys[1:] == keys[:-1]) & (times[1:] > times[:-1]))

    if rising(slice(None)).all():
        return None, None
    if rising(order := grouped(labels)).all():
        return order, None
    order = np.argsort(clock.values)
    order = order[grouped(labels[order])]
    if (distinct := rising(order)).all():
        return order, None
    first, second = sorted(order[distinct.argmin() :][:2])
    repeat = (
        f"steps (column {clock.name}), row {second}: it repeats the step of row {first}. Remove the repeated "
        "row or, if several envs or customers are interleaved, list the columns that tell them apart under "
        "'episodes' (--column episodes=NAMES)."
    )
    if clock.dated:
        raise DisorderError(repeat)
    order = grouped(labels) if streams else np.arange(len(labels))  # the counter starts again
    times, inside = clock.values[order], np.diff(labels[order]) == 0
    newest_first = np.sum((times[1:] < times[:-1]) & inside) > np.sum((times[1:] > times[:-1]) & inside)
    return order[::-1] if newest_first else order, repeat


def _find_gaps(
    clock: Clock, steps: np.ndarray, starts: np.ndarray, ended: np.ndarray
) -> tuple[np.ndarray, float]:
    """The rows after which a regular clock skips a beat, and its usual stride."""
    inside = ~starts[1:] & ~ended[:-1]
    if not inside.any():
        return np.empty(0, int), 0.0
    strides = np.diff(steps)

    def sample(values: np.ndarray) -> np.ndarray:
        chosen = (
            np.random.default_rng(0).integers(len(values), size=100_000)
            if len(values) > 100_000
            else slice(None)
        )
        return values[chosen][inside[chosen]] if inside[chosen].any() else values[inside]

    usual = float(np.quantile(sample(strides), 0.5, method="lower"))
    daily = clock.in_days and abs(usual - 1) < JITTER
    if daily and np.is_busday(np.unique(steps).astype(int).astype("datetime64[D]")).all():
        weeks = (np.floor(steps).astype(np.int32) + 3) // 7  # they begin on Monday, and day 0 was a Thursday
        strides -= 2 * np.diff(weeks)  # a weekend is no gap in a log of working days
    counter = not clock.dated and (sample(strides) == 1).any() and (sample(strides) % 1 == 0).all()
    regular = (abs(sample(strides) - usual) <= JITTER * usual).mean() >= MIN_REGULAR
    if not clock.has_gaps or not (counter or regular):
        return np.empty(0, int), usual
    return np.flatnonzero(inside & (strides > GAP * (1 if counter and not regular else usual))), usual


def _last_in_file(order: np.ndarray | None, first_rows: np.ndarray, last_rows: np.ndarray) -> np.ndarray:
    """Flags the episodes that were still running when the log stopped."""
    size = last_rows[-1] + 1
    firsts, lasts = (first_rows, last_rows) if order is None else (order[first_rows], order[last_rows])
    if np.sum(firsts > lasts) > np.sum(firsts < lasts):
        firsts, lasts = size - 1 - firsts, size - 1 - lasts
    running = lasts >= firsts.max()
    return running & (lasts >= size - running.sum())
