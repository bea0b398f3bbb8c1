"""Empirical Bayes for many noisy estimates, most of which may be of nothing."""

from typing import NamedTuple

import numpy as np
from scipy import special

SIZES = 2.0 ** np.arange(-5, 5)  # a grid wide enough for the data to choose from
CENTRES = np.concatenate([[0], SIZES, -SIZES])[:, None]
FITTED_ESTIMATES = 20_000
CHUNK = 50_000
EM_STEPS = 40


class Posterior(NamedTuple):
    means: np.ndarray
    variances: np.ndarray
    support: np.ndarray  # the log of how much likelier each estimate is under the mixture than as pure noise
    log_odds: float  # by which the data prefers some effects to pure noise


def shrink(estimates: np.ndarray, variances: np.ndarray, units: np.ndarray) -> Posterior:
    """What to believe of the effects, given unbiased `estimates` with `variances` above 0.

    An effect's prior is a mixture of normals, centred on `units` times a grid and half as wide. The mixture
    is fitted to all the estimates, so it learns how rare gains and losses are.
    """

    def components(rows: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Under each, the log likelihood and the posterior's mean and variance."""
        centres = CENTRES * units[rows]
        totals, surprises = centres**2 / 4 + variances[rows], estimates[rows] - centres
        kept = centres**2 / 4 / totals
        return (
            -(np.log(totals) + surprises**2 / totals) / 2,
            centres + kept * surprises,
            kept * variances[rows],
        )

    sample = components(slice(None, None, len(estimates) // FITTED_ESTIMATES + 1))[0]
    log_mixture = np.log(_fit_mixture(np.exp(sample - sample.max(axis=0))))[:, None]
    means, spreads, support = np.empty((3, len(estimates)))
    one_effect = -np.inf  # a lone effect among many estimates is lost on the mixture
    for start in range(0, len(estimates), CHUNK):
        rows = slice(start, start + CHUNK)
        logs, centres, widths = components(rows)
        peaks = (logs + log_mixture).max(axis=0)
        weights = np.exp(logs + log_mixture - peaks)
        totals = weights.sum(axis=0)
        means[rows] = (weights * centres).sum(axis=0) / totals
        spreads[rows] = (weights * (widths + (centres - means[rows]) ** 2)).sum(axis=0) / totals
        support[rows] = np.log(totals) + peaks - logs[0]
        one_effect = np.logaddexp(one_effect, special.logsumexp(logs[1:] - logs[0]))
    return Posterior(
        means, spreads, support, max(support.sum(), one_effect - np.log(2 * len(SIZES) * len(estimates)))
    )


def _fit_mixture(likelihoods: np.ndarray) -> np.ndarray:
    """Expectation maximisation, with a trace of made-up estimates so that no component dies out."""
    mixture = np.full(len(likelihoods), 1 / len(likelihoods))
    for _ in range(EM_STEPS):
        members = mixture * (likelihoods @ (1 / (mixture @ likelihoods))) + 0.01
        mixture = members / members.sum()
    return mixture
