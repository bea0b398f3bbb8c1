"""The prior of the `dirichlet` model, fitted to the data so that no setting depends on the env."""

import math
from typing import NamedTuple

import numpy as np

from dualrl_plugins.models.evidence import Evidence

WEIGHT, SHAPE, RATE = 4.0, 3.0, 3.0  # the Normal-Gamma's λ, α and β for noisy rewards of scale 1
UNSEEN_WEIGHT = 50  # of all the states never seen, where each distinct transition so far weighs 1
PATIENCE = 20  # visits to each pair, in a random env, over which the hope of a new state falls by e


class Prior(NamedTuple):
    """Outcomes are Dirichlet(concentration·base), and rewards Normal-Gamma(mean, weight, shape, rate)."""

    concentrations: np.ndarray  # (S·A,), at most 1
    base: np.ndarray  # (S + 1,) over the next states, then the end of the episode
    mean: float
    weight: float
    shape: float
    rate: float
    scale: float  # of the rewards
    hope: float  # from 1 down to 0: whether the states never seen may still be reachable


def fit_prior(counts: Evidence, doubt: float) -> Prior:
    """Empirical Bayes: the pairs tried so far show what to expect of the others."""
    n_states, n_pairs = len(counts.seen), len(counts.visits)
    n_actions, tried = n_pairs // n_states, counts.visits.nonzero()[0]
    if not len(tried):
        base = np.append(np.full(n_states, 1 / n_states), 0)
        return Prior(np.ones(n_pairs), base, 0.0, WEIGHT, SHAPE, RATE, scale=1.0, hope=1.0)
    sources, outcomes = counts.outcomes()

    # At concentration 1, n visits turn up about log n outcomes after the first.
    expected, found = np.log(counts.visits[tried]), np.bincount(sources)[tried] - 1
    evidence = doubt + expected.sum()
    doubt *= doubt / (doubt + expected @ (found == 0))  # pairs that always do the same dispel it faster
    randomness = min((doubt + found.sum()) / evidence, 1.0)
    actions = tried % n_actions
    by_action = (1 + np.bincount(actions, found, n_actions)) / (1 + np.bincount(actions, expected, n_actions))
    concentrations = np.tile(randomness * by_action / by_action.max(), n_states)

    base = np.bincount(outcomes, minlength=n_states + 1).astype(float)
    unseen = (~counts.seen).nonzero()[0]
    base[unseen] = UNSEEN_WEIGHT / max(len(unseen), 1)
    hope = math.exp(-counts.quiet / (PATIENCE * randomness * len(tried)))

    # Exploring is for rewards above the usual, so a rare penalty does not set the scale.
    mean = float(np.median(counts.means[tried]))
    variance = expected @ (counts.squares[tried] / counts.visits[tried]) / evidence
    upside = counts.highest - mean
    if upside <= 1e-9 * abs(mean):  # the usual is the best; if all rewards are 0, any scale will do
        upside = abs(counts.highest) or -counts.lowest or 1.0
    scale = max(upside, 2 * math.sqrt(variance))
    noise = doubt / evidence + variance / scale**2
    weight, rate = WEIGHT * noise, RATE * noise * scale**2
    return Prior(concentrations, base / base.sum(), mean, weight, SHAPE, rate, scale, hope)
