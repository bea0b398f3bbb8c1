"""The prior of the `dirichlet` model, fitted to the data so that no setting depends on the env."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dualrl_plugins.models.evidence import Evidence


class Prior(NamedTuple):
    """Outcomes are Dirichlet(concentration·base), and rewards Normal-Gamma(mean, weight, shape, rate)."""

    concentrations: np.ndarray  # (S·A,), at most 1
    base: np.ndarray  # (S + 1,) over the next states, then the end of the episode
    mean: float
    weight: float
    shape: float
    rate: float
    scale: float  # of the rewards
    unseen_state_weight: float  # from 1 down to 0: whether the states never seen may still be reachable


def fit_prior(
    counts: Evidence,
    *,
    strength: float,
    normal_gamma: Sequence[float],
    new_state_weight: float,
    new_state_patience: float,
) -> Prior:
    """Empirical Bayes: the pairs tried so far show what to expect of the others. See `Dirichlet`."""
    weight, shape, rate = normal_gamma
    n_states, n_pairs = len(counts.seen), len(counts.visits)
    n_actions, tried = n_pairs // n_states, counts.visits.nonzero()[0]
    if not len(tried):
        base = np.append(np.full(n_states, 1 / n_states), 0)
        return Prior(np.ones(n_pairs), base, 0.0, weight, shape, rate, scale=1.0, unseen_state_weight=1.0)
    sources, outcomes = counts.outcomes()

    # At concentration 1, n visits turn up about log n outcomes after the first.
    expected, found = np.log(counts.visits[tried]), np.bincount(sources)[tried] - 1
    evidence = strength + expected.sum()
    strength *= strength / (
        strength + expected @ (found == 0)
    )  # pairs that always do the same weaken it faster
    randomness = min((strength + found.sum()) / evidence, 1.0)
    actions = tried % n_actions
    by_action = (1 + np.bincount(actions, found, n_actions)) / (1 + np.bincount(actions, expected, n_actions))
    concentrations = np.tile(randomness * by_action / by_action.max(), n_states)

    base = np.bincount(outcomes, minlength=n_states + 1).astype(float)
    unseen = (~counts.seen).nonzero()[0]
    base[unseen] = new_state_weight / max(len(unseen), 1)
    unseen_state_weight = math.exp(-counts.quiet / (new_state_patience * randomness * len(tried)))

    # Exploring is for rewards above the usual, so a rare penalty does not set the scale.
    mean = float(np.median(counts.means[tried]))
    variance = expected @ (counts.squares[tried] / counts.visits[tried]) / evidence
    upside = counts.highest - mean
    if upside <= 1e-9 * abs(mean):  # the usual is the best; if all rewards are 0, any scale will do
        upside = abs(counts.highest) or -counts.lowest or 1.0
    scale = max(upside, 2 * math.sqrt(variance))
    noise = strength / evidence + variance / scale**2
    weight, rate = weight * noise, rate * noise * scale**2
    return Prior(concentrations, base / base.sum(), mean, weight, shape, rate, scale, unseen_state_weight)
