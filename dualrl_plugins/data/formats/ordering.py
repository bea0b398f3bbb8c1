"""Puts a table's rows in order, going by its episode and step columns."""

import numpy as np

from dualrl_plugins.data.fields import Fields, as_flags, take
from dualrl_plugins.data.formats.layout import mark_episodes


def order_episodes(fields: Fields, labels: np.ndarray, steps: np.ndarray | None) -> Fields:
    """Group the rows into episodes, and mark where those end. `labels` holds an integer per row."""
    if steps is not None and (order := _order_by_step(labels, steps)) is not None:
        fields, labels, steps = take(fields, order), labels[order], steps[order]
    starts = np.append(True, labels[1:] != labels[:-1])
    if steps is not None:
        starts[1:] |= steps[1:] < steps[:-1]  # a label that is used again
    _, first_runs = np.unique(labels[starts], return_index=True)
    returns = np.delete(np.flatnonzero(starts), first_runs)
    if len(returns) and not _all_finished(fields, labels, steps, returns):
        if "next_observations" in fields and fields.keys() & {"terminations", "dones"}:
            return mark_episodes(fields)  # shuffled transitions, each complete in itself
        raise ValueError(
            f"episodes, row {returns[0]}: this episode's label was used before, so episodes are interleaved "
            "or labels repeat. Sort the rows by episode, or add a 'step' column."
        )
    fields = mark_episodes(fields | {"episode_starts": starts})
    if steps is not None:
        _cut_at_gaps(fields, starts, steps)
    return fields


def _order_by_step(labels: np.ndarray, steps: np.ndarray) -> np.ndarray | None:
    """The order by episode and step. None if the rows are in it, or if pairs repeat and so give none."""
    label_change, step_change = np.diff(labels), np.diff(steps.astype(float))
    if ((label_change > 0) | ((label_change == 0) & (step_change > 0))).all():
        return None
    order = np.lexsort((steps, labels))
    repeats = (np.diff(labels[order]) == 0) & (np.diff(steps[order]) == 0)
    return None if repeats.any() else order


def _all_finished(fields: Fields, labels: np.ndarray, steps: np.ndarray | None, returns: np.ndarray) -> bool:
    """Whether each label that comes back starts a new episode, as when logs are pasted together."""
    if steps is not None:
        return bool((steps[returns] == steps.min()).all())
    flags = [
        as_flags(name, fields[name]) for name in ("terminations", "truncations", "dones") if name in fields
    ]
    return bool(flags) and bool(np.logical_or.reduce(flags)[returns - 1].all())


def _cut_at_gaps(fields: Fields, starts: np.ndarray, steps: np.ndarray) -> None:
    """Where steps are missing, the following row is not the next observation."""
    inside, strides = ~starts[1:], np.diff(steps.astype(float))
    if (repeated := inside & (strides == 0)).any():
        row = repeated.argmax() + 1
        raise ValueError(f"steps, row {row}: step {steps[row]} comes twice in one episode.")
    if not (strides[inside] == 1).any() or (steps != steps.round()).any():
        return  # a clock, not a counter
    gaps = np.flatnonzero(inside & (strides > 1))
    if len(gaps) and fields["ambiguity"]:
        raise ValueError(
            f"steps, row {gaps[0] + 1}: step {steps[gaps[0] + 1]} follows step {steps[gaps[0]]}. With steps "
            "missing, a time limit cannot tell time-outs from terminations: add a 'terminated' column."
        )
    fields["truncations"][gaps] = True
    if len(gaps):  # the row after a gap begins a piece of an episode, but is no start state
        at_first_step = steps == steps.min()
        fields["initial_observations"] = take(
            fields["observations"], at_first_step if at_first_step.sum() > 1 else starts
        )
