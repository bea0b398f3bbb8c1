"""Finds the episodes in a log that the policy itself could have produced, as in a log of an A/B test."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dualrl_plugins.evaluation.settings import EstimatorSettings
from dualrl_plugins.evaluation.steps import Steps

DRAWS = 4
N_WAVES = 32


def find_own_episodes(
    steps: Steps, logged: Tensor, draws: Sequence[Tensor], settings: EstimatorSettings
) -> np.ndarray | None:
    """Flags those episodes, given `DRAWS` draws of the policy's action at each row. None if in any doubt."""
    same, shortest = settings.same_errors, settings.min_own_length
    if steps.starts.rows is None or len(steps) < shortest * len(steps.lengths):
        return None
    first, second, third, fourth = draws

    def distance(actions: Tensor) -> Tensor:
        return (actions - first).norm(dim=1) + (actions - second).norm(dim=1)

    def excess(actions: Tensor) -> np.ndarray:
        """From -1 to 1, with a mean of 0 for the policy's own actions."""
        theirs, ours = distance(actions), distance(third)
        return ((theirs - ours) / (theirs + ours + 1e-2)).double().numpy()

    found, chance = excess(logged), float(np.square(excess(fourth)).mean() + 1e-6)
    opening = steps.elapsed < settings.opening

    def errors(rows: np.ndarray) -> np.ndarray:
        """Each episode's excess over these rows, in standard errors."""
        counts = np.bincount(steps.episodes, rows).clip(min=1)
        return np.bincount(steps.episodes, found * rows) / np.sqrt(chance * counts)

    own = errors(opening) <= np.where(
        errors(~opening) > same, settings.suspect_errors, settings.foreign_errors
    )
    later = found[own[steps.episodes] & ~opening]
    if own.sum() < settings.min_own_episodes or len(later) < own.sum() * shortest:
        return None
    if abs(later.sum()) > same * np.sqrt(chance * len(later)):
        return None
    rows = torch.from_numpy(own[steps.episodes] & ~opening)
    if _tells_apart(steps.states[rows], logged[rows], third[rows], same + 1):
        return None
    # A log that used the policy only from certain starts says nothing of the others.
    starts = steps.start_states
    drift = (starts[torch.from_numpy(own)].mean(0) - starts.mean(0)).abs() * own.sum() ** 0.5
    return own if (drift <= same * (~own).mean() ** 0.5 * starts.std(0) + 1e-4).all() else None


def _tells_apart(states: Tensor, logged: Tensor, drawn: Tensor, errors: float) -> bool:
    """Whether the two kinds of action differ in mean or in spread, along some function of the state.

    Distance alone would take any log for the work of a policy that acts at random.
    """
    angles = states @ torch.randn(states.shape[1], N_WAVES) / states.shape[1] ** 0.5
    probes = torch.cat([states, (angles + torch.arange(N_WAVES)).cos()], 1)
    probes = torch.cat([torch.ones(len(states), 1), probes - probes.mean(0)], 1)
    gaps = torch.cat([logged - drawn, logged.square() - drawn.square()], 1)
    spreads = (probes.square().T @ gaps.square() + 1e-6 * len(states)).sqrt()
    return bool(((probes.T @ gaps).abs() > errors * spreads).any())
