"""Where a policy acts otherwise than the log did, and how much of the log backs it there."""

from typing import Any, NamedTuple

import numpy as np
import torch

from dualrl_plugins.data.fields import take
from dualrl_plugins.evaluation.steps import Actions
from dualrl_plugins.evaluation.targets import Target, take_masks
from dualrl_plugins.fitting.names import Named, observation_columns
from dualrl_plugins.nn.embedding import Embedding

ROWS, REFERENCE_ROWS, NEIGHBOURS = 3000, 50_000, 200
FAR = 0.25  # standard deviations of the logged actions, beyond which a continuous action is another
BINS, MAX_CATEGORIES, MAX_COLUMNS, SHOWN_COLUMNS = 5, 8, 500, 4
MIN_EXPLAINED = 0.01


class Band(NamedTuple):
    """The rows in which a column has one value, or one range of values."""

    label: str
    rows: int
    departing: float
    backing: float | None
    """The median backing of those that depart."""


class Column(NamedTuple):
    name: str
    explained: float
    """The share of the variance of departing that its bands explain."""
    bands: list[Band]


class Departures(NamedTuple):
    """For some held-out rows. A row's backing counts the nearby training rows that act as the policy."""

    logged: np.ndarray
    chosen: np.ndarray
    departs: np.ndarray
    backing: np.ndarray
    neighbours: int
    columns: list[Column]


def find_departures(model: Any, training: Any, held_out: Any, deterministic: bool) -> Departures:
    rng = np.random.default_rng(0)
    rows = np.sort(rng.permutation(len(held_out))[:ROWS])
    reference = np.sort(rng.permutation(len(training))[:REFERENCE_ROWS])
    view, seen = model.stateless(held_out)
    target = Target(view, model.action_space, deterministic, rng)
    with target.seeded():
        chosen = target.act(take(seen.observations, rows), take_masks(seen, rows))
        states = Embedding(training.observation_space).fitted_to(training.observations).of_arrays
    observations, logged = take(held_out.observations, rows), held_out.actions[rows]
    encode = Actions(model.action_space, training.actions)

    def differs(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return (first - second).square().mean(-1).sqrt() > (1e-6 if encode.discrete else FAR)

    wanted, neighbours = encode.numbers(chosen), min(NEIGHBOURS, len(reference))
    known, done = states(take(training.observations, reference)), encode.numbers(training.actions[reference])
    counts = []
    for part, actions in zip(states(observations).split(256), wanted.split(256), strict=True):
        nearest = torch.cdist(part, known).topk(neighbours, largest=False, sorted=False).indices
        counts.append((~differs(done[nearest], actions[:, None])).sum(1))
    departs, backing = differs(encode.numbers(logged), wanted).numpy(), torch.cat(counts).numpy()

    named = observation_columns(held_out.schema, observations)[:MAX_COLUMNS]
    columns = [_column(column, departs, backing) for column in named]
    # Bands explain some variance by chance alone.
    telling = [one for one in columns if one.explained > MIN_EXPLAINED + 3 * len(one.bands) / len(rows)]
    telling.sort(key=lambda one: -one.explained)
    return Departures(logged, chosen, departs, backing, neighbours, telling[:SHOWN_COLUMNS])


def _column(column: Named, departs: np.ndarray, backing: np.ndarray) -> Column:
    values, present = column.numbers.astype(float), ~np.isnan(column.numbers)
    distinct, counts = np.unique(values[present], return_counts=True)
    if column.ordered and len(distinct) > MAX_CATEGORIES:
        edges = np.unique(np.quantile(values[present], np.arange(1, BINS + 1) / BINS, method="lower"))
        groups = [present & (np.searchsorted(edges, values) == place) for place in range(len(edges))]
        spans = [dict.fromkeys(map(column.say, (values[rows].min(), values[rows].max()))) for rows in groups]
        labels = [" to ".join(span) for span in spans]
    else:
        common = np.sort(distinct[np.argsort(-counts)[:MAX_CATEGORIES]])
        groups = [*(values == value for value in common), present & ~np.isin(values, common)]
        labels = [*map(column.say, common), "(others)"]
    bands = []
    for label, rows in zip([*labels, "(empty)"], [*groups, ~present], strict=True):
        if rows.any():
            backed = float(np.median(backing[rows & departs])) if departs[rows].any() else None
            bands.append(Band(label, int(rows.sum()), float(departs[rows].mean()), backed))
    between = sum(band.rows * (band.departing - departs.mean()) ** 2 for band in bands) / len(values)
    return Column(column.name, float(between / max(departs.var(), 1e-12)), bands)
