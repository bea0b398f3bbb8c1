"""What a dataset holds, and what looks wrong with it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from dualrl_plugins.core.spaces import SPACES, Indexer, is_finite
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.data.episodes import ONE_STEP
from dualrl_plugins.data.fields import leaves
from dualrl_plugins.data.inference import own_space
from dualrl_plugins.data.oddities import odd_values
from dualrl_plugins.data.settling import describe_ambiguity

LARGEST_TABLE = 2**62


@dataclass(frozen=True)
class Summary:
    facts: dict[str, str]
    warnings: list[str]
    columns: dict[str, str] = field(default_factory=dict)  # how each of a table's was read

    def __str__(self) -> str:
        lines = _aligned(self.facts)
        if self.columns:
            lines += ["Columns", *(f"  {line}" for line in _aligned(self.columns))]
        return "\n".join(lines + [f"Warning: {warning}" for warning in self.warnings])


def _aligned(entries: dict[str, str]) -> list[str]:
    names = [re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", name) for name in entries]  # no file steers the terminal
    width = max(map(len, names))
    return [f"{name:<{width}}  {text}" for name, text in zip(names, entries.values(), strict=True)]


def summarize(dataset: Dataset) -> Summary:
    """Size, spaces, episodes, returns, coverage and suspicious signs. Ambiguous data is accepted."""
    observed = [rows for rows in (dataset.observations, dataset.next_observations) if rows is not None]
    acts = dataset.actions is not None
    observation_space = own_space(dataset._fields, "observation_space")
    action_space = own_space(dataset._fields, "action_space") if acts else None
    fields = (*observed, dataset.actions, dataset.rewards, dataset.costs)
    size = sum(array.nbytes for rows in fields if rows is not None for _, array in leaves(rows))
    notes = [" (inferred)" * (name in dataset.inferred_spaces) for name in SPACES]
    facts = {
        "Steps": f"{len(dataset):,} ({size / 2**20:,.1f} MiB)",
        "Observations": f"{observation_space}{notes[0]}",
        "Actions": f"{action_space}{notes[1]}" if acts else "none",
        "Rewards": "none" if dataset.rewards is None else _spread(dataset.rewards),
    }
    if dataset.costs is not None:
        facts["Costs"] = _spread(dataset.costs)
    if dataset.action_masks is not None:
        facts["Masks"] = f"allowed actions: {_spread(dataset.action_masks.sum(axis=1))}"
    if dataset.propensities is not None:
        facts["Propensities"] = _spread(dataset.propensities)
    facts |= _episode_facts(dataset)
    coverage, gaps = _coverage(dataset, observation_space, action_space) if acts else ({}, [])
    signs = [*_odd_episodes(dataset), *odd_values(dataset), *gaps]
    return Summary(facts | coverage, signs, dataset.schema.readings if dataset.schema else {})


def _spread(values: np.ndarray) -> str:
    return f"mean {values.mean(dtype=float):.5g}, from {values.min():.5g} to {values.max():.5g}"


def _episode_facts(dataset: Dataset) -> dict[str, str]:
    facts = {"Episodes": f"{dataset.n_episodes:,}" if dataset.n_episodes else "none: independent rows"}
    finished: Any = slice(None)
    if not dataset.ambiguous:
        facts["Endings"] = (
            f"{dataset.terminations.sum():,} terminations, {dataset.truncations.sum():,} truncations"
        )
        if dataset.n_episodes > 1 and not (dataset.terminations[-1] or dataset.truncations[-1]):
            finished = slice(-1)
            facts["Episodes"] += " (the last is unfinished, and left out of lengths and returns)"
    if dataset.n_episodes:
        facts["Lengths"] = _spread(dataset.episode_lengths()[finished])
        if dataset.rewards is not None:
            facts["Returns"] = _spread(dataset.episode_returns()[finished])
    return facts


def _coverage(
    dataset: Dataset, observation_space: Any, action_space: Any
) -> tuple[dict[str, str], list[str]]:
    if not is_finite(action_space):
        return {
            "Coverage": "; ".join(
                f"{name} {_spread(array)}" for name, array in leaves(dataset.actions, "actions")
            )
        }, []
    actions = _table_rows(dataset.actions, action_space)
    n_actions, taken = Indexer(action_space).size, len(np.unique(actions))
    coverage = f"{taken:,} of {n_actions:,} actions"
    gaps = [f"{n_actions - taken:,} of the actions are never taken."] if taken < n_actions else []
    if (
        is_finite(observation_space)
        and (n_states := Indexer(observation_space).size) * n_actions < LARGEST_TABLE
    ):
        pairs = np.unique(_table_rows(dataset.observations, observation_space) * n_actions + actions)
        states = np.unique(pairs // n_actions)
        coverage += (
            f", {len(states):,} of {n_states:,} states, {len(pairs):,} of {n_states * n_actions:,} pairs"
        )
        if dataset.next_observations is not None and not dataset.ambiguous:
            reached = _table_rows(dataset.next_observations, observation_space)[~dataset.terminations]
            if dead_ends := len(np.setdiff1d(reached, states)):
                gaps.append(f"{dead_ends:,} states are dead ends: reached, but never acted in.")
    return {"Coverage": coverage}, gaps


def _table_rows(rows: np.ndarray, space: spaces.Space) -> np.ndarray:
    return Indexer(space)(rows.ravel() if isinstance(space, spaces.Discrete) else rows)


def _odd_episodes(dataset: Dataset) -> Iterator[str]:
    if dataset.dropped_rows:
        yield f"{dataset.dropped_rows:,} rows were left out, since what followed them is unknown."
    if dataset.ambiguous:
        yield describe_ambiguity(dataset._fields)
    elif dataset.next_observations is None:
        yield "There are no next observations, and no episode marks to imply them. " + ONE_STEP
    elif dataset.start_observations() is None:
        yield "There are no start states, so estimating a return needs an env."
    if dataset.ambiguous or not dataset.n_episodes:
        return
    ends, lengths = dataset.episode_ends, dataset.episode_lengths()
    if breaks := np.count_nonzero(~(dataset.terminations | dataset.truncations)[ends[:-1]]):
        yield f"At {breaks:,} rows with no flag, the following row does not start from the next observation."
    at_longest = np.count_nonzero(dataset.terminations[ends] & (lengths == lengths.max()))
    marks_time_outs = dataset.truncations[ends[:-1]].any()
    if lengths.max() > 1 and at_longest >= max(3, 0.05 * len(ends)) and not marks_time_outs:
        yield f"{at_longest:,} episodes terminate at exactly step {lengths.max():,}. Are those time-outs?"
