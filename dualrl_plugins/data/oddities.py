"""Columns that would mislead a learner: sentinels, clocks, constants and copies."""

from collections.abc import Iterator

import numpy as np

from dualrl_plugins.core.strays import SENTINELS, reward_range, usual_range
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.data.fields import column_range, leaves, rows_where
from dualrl_plugins.data.schema.encoding import Encoding

MAX_COLUMNS = 512  # of one array; beyond, it is an image or an embedding
SAMPLE = 20_000
MIN_ROWS = 20  # before a pattern is unlikely to be chance
COPY = 0.9999  # correlation
MAX_STREAMS = 64

type Columns = dict[str, np.ndarray]


def odd_values(dataset: Dataset) -> Iterator[str]:
    if len(dataset) < 2:
        return
    if dataset.rewards is not None and not dataset.rewards.any():
        yield "Every reward is 0."
    observed = _observed(dataset)
    for name, array in (*leaves(dataset.observations, "observations"), *leaves(dataset.actions, "actions")):
        if array is not None and np.array_equal(*column_range(array)):
            yield f"{name} never change."
    acted = _columns(dataset.actions, "actions") if isinstance(dataset.actions, np.ndarray) else {}
    if constant := [name for name, column in (observed | acted).items() if column.min() == column.max()]:
        yield f"These never change: {', '.join(constant[:20])}."
    if dataset.next_observations is not None and not (dataset.ambiguous or dataset.terminations.all()):
        arrays = zip(leaves(dataset.observations), leaves(dataset.next_observations), strict=True)
        if not any(rows_where(np.not_equal, now, then).any() for (_, now), (_, then) in arrays):
            yield "Every next observation equals its observation. Was one array logged twice?"
    if len(dataset) >= MIN_ROWS:
        observed = {name: column for name, column in observed.items() if name not in constant}
        yield from _strays(observed, dataset.rewards)
        yield from _clocks(observed, dataset)
        yield from _copies(
            observed, acted | ({} if dataset.rewards is None else {"rewards": dataset.rewards})
        )
        yield from _interleaving(observed)


def _columns(array: np.ndarray, name: str) -> Columns:
    if array.ndim == 1:
        return {name: array}
    if array.ndim > 2 or array.shape[1] > MAX_COLUMNS:
        return {}
    return {f"{name}[{index}]": column for index, column in enumerate(array.T)}


def _observed(dataset: Dataset) -> Columns:
    """The numbers in the observation, by the table's names where there is one."""
    encoding = dataset.schema and dataset.schema.observations
    if not isinstance(encoding, Encoding) or (encoding.bare and encoding.columns[0].kind == "array"):
        arrays = leaves(dataset.observations, "observations")
        return {key: column for name, array in arrays for key, column in _columns(array, name).items()}
    rows = dataset.observations.reshape(len(dataset), -1)
    found: Columns = {}
    blocks = np.split(rows, np.cumsum(encoding.widths)[:-1], axis=1)
    for column, block in zip(encoding.columns, blocks, strict=True):
        if column.kind == "array":
            found |= _columns(block, column.name)
        elif column.kind != "category" or column.width == 1:
            found[column.name] = block[:, 0]
    return found


def _sample(column: np.ndarray) -> np.ndarray:
    return column[:: len(column) // SAMPLE + 1].astype(float)


def _strays(observed: Columns, rewards: np.ndarray | None) -> Iterator[str]:
    for name, column in (observed | ({} if rewards is None else {"rewards": rewards})).items():
        column = column.astype(float)
        coded = np.isin(np.abs(column), SENTINELS)
        if coded.all():
            continue
        # However common it is, 999… is a stray if it lies far from all the other values.
        rest = column[~coded]
        low, high = reward_range(rest) if name == "rewards" else usual_range(rest)
        reach = coded * (high - low)
        if (far := (column < low - reach) | (column > high + reach)).any():
            row = far.argmax()
            yield (
                f"{name} is {column[row]:.10g} in row {row:,}, far from its usual {low:.5g} to {high:.5g}. "
                f"Rows like it: {far.sum():,}. If that stands for no reading, leave the cell empty."
            )


def _clocks(observed: Columns, dataset: Dataset) -> Iterator[str]:
    """A column that goes on rising from one episode into the next, or that looks like a Unix time."""
    for name, column in observed.items():
        rising = (column[1:] >= column[:-1]).all() and len(np.unique(_sample(column))) > MIN_ROWS / 2
        low, high = float(column.min()), float(column.max())
        unix = any(1e9 * unit < low and high < 2.5e9 * unit for unit in (1, 1e3, 1e6, 1e9))
        if unix or (rising and dataset.n_episodes != 1):
            yield f"{name} looks like a clock or a row number, whose values never return. Leave it out."


def _copies(observed: Columns, outcomes: Columns) -> Iterator[str]:
    columns = {name: _sample(column) for name, column in (outcomes | observed).items()}
    names = [name for name, column in columns.items() if np.ptp(column) > 0]
    if len(names) < 2:
        return
    alike = np.tril(abs(np.corrcoef([columns[name] for name in names])) > COPY, -1)
    for index in np.flatnonzero(alike.any(axis=1)):
        name, original = names[index], names[alike[index].argmax()]
        if name in observed:
            doubt = " Was it known before the decision?" * (original in outcomes)
            yield f"{name} is a copy of {original}, up to scale.{doubt}"


def _interleaving(observed: Columns) -> Iterator[str]:
    """In rows from k envs in turn, a row is much more like the k-th after it than like the next."""
    moving = [
        column[:2000] for column in observed.values() if column.dtype.kind == "f" and np.ptp(column[:2000])
    ]
    if not moving:
        return
    rows = np.column_stack([column / column.std() for column in moving])
    lags = range(1, min(MAX_STREAMS, len(rows) // 5) + 1)
    steps = np.array([np.median(abs(rows[lag:] - rows[:-lag]).sum(axis=1)) for lag in lags])
    if steps.min() < 0.3 * steps[0]:
        yield (
            f"Rows {steps.argmin() + 1} apart are far more alike than neighbours. If that many envs took "
            "turns, name the column that tells them apart under 'episodes'."
        )
