"""Robust summaries over seeds (Agarwal et al., 2021, arXiv 2108.13264)."""

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 2000


def interquartile_mean(scores: ArrayLike) -> np.ndarray:
    """The mean along the last axis, without the lowest and the highest quarter (rounded down)."""
    ordered = np.sort(np.asarray(scores, float))
    cut = ordered.shape[-1] // 4
    return ordered[..., cut : ordered.shape[-1] - cut].mean(axis=-1)


def estimate(scores: ArrayLike) -> tuple[float, float, float]:
    """The interquartile mean of one score a seed, and the ends of its 95% percentile bootstrap interval."""
    scores = np.asarray(scores, float)
    if np.isnan(scores).any():  # sorting would hide a diverged run among the best
        return np.nan, np.nan, np.nan
    resampled = np.random.default_rng(0).choice(scores, (RESAMPLES, len(scores)))
    low, high = np.quantile(interquartile_mean(resampled), [0.025, 0.975])
    return float(interquartile_mean(scores)), float(low), float(high)
