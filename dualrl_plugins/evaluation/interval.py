"""Estimates, and the arithmetic of their intervals."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy import special

UPPER_LEVEL = 0.975  # each end of a 95% interval
ROUNDING = 1e-6  # of a return. A smaller gain is none
WELL_COVERED = 0.9
LEAVES_DATA = (
    "The log backs only {:.0%} of the policy's time. For the rest, it takes actions or reaches states "
    "that the log hardly shows, and the interval is wider to match."
)


@dataclass(frozen=True)
class ReturnEstimate:
    """A discounted return `value`, in the 95% interval from `low` to `high`.

    `coverage` is the discounted share of the policy's time that comes before it first leaves the data.
    """

    value: float
    low: float
    high: float
    coverage: float

    def facts(self) -> dict[str, str]:
        return {
            "Estimated return": f"{self.value:.6g}",
            "95% interval": f"{self.low:.6g} to {self.high:.6g}",
            "Coverage": f"{self.coverage:.1%}",
        }


@dataclass(frozen=True)
class GainEstimate:
    """A policy's return less `baseline`, which is the logging policy's, with a paired 95% interval."""

    value: float
    low: float
    high: float
    baseline: float
    coverage: float

    @property
    def verdict(self) -> Literal["better", "worse", "unclear"]:
        least = ROUNDING * abs(self.baseline)
        return "better" if self.low > least else "worse" if self.high < -least else "unclear"

    def facts(self) -> dict[str, str]:
        return {
            "Logging policy's return": f"{self.baseline:.6g}",
            "Gain": f"{self.value:+.6g}",
            "Gain's 95% interval": f"{self.low:+.6g} to {self.high:+.6g}",
            "Verdict": self.verdict,
        }


class Evidence(NamedTuple):
    """All that a log says of a policy."""

    worth: ReturnEstimate
    gain: GainEstimate
    noise: float
    """The gain's standard error from sampling alone."""
    caveats: tuple[str, ...] = ()
    """What the checks found, as sentences."""


class Bounds(NamedTuple):
    """The worst and the best return that the rewards allow."""

    floor: float
    ceiling: float

    @classmethod
    def of(cls, going_on: np.ndarray, ending: np.ndarray, horizon: float) -> Bounds:
        """Any return is a weighted mean of `going_on` rewards earned for ever and one `ending` reward."""
        returns = np.concatenate([going_on * horizon, ending, [0.0]])
        return cls(float(returns.min()), float(returns.max()))

    def estimate(self, value: float, low: float, high: float, coverage: float) -> ReturnEstimate:
        value, low, high = np.clip([value, min(low, value), max(high, value)], *self).tolist()
        return ReturnEstimate(value, low, high, float(np.clip(coverage, 0, 1)))


def gain_over(baseline: float, worth: ReturnEstimate, low: float, high: float) -> GainEstimate:
    value = worth.value - float(baseline)
    return GainEstimate(
        value, min(float(low), value), max(float(high), value), float(baseline), worth.coverage
    )


def margin(variance: float, surprise: float) -> float:
    """How far the truth may lie to one side of a weighted sum of samples.

    `surprise` is how far one more sample could move the sum that way. The error is taken as a count of
    such events, whose Poisson limit is 3.7 surprises with no variance and tends to 1.96 deviations.
    So an outcome too rare to have been logged still gets room.
    """
    if surprise <= 1e-6 * math.sqrt(variance):
        return float(special.ndtri(UPPER_LEVEL)) * math.sqrt(variance)
    events = variance / surprise**2
    return surprise * float(special.gammaincinv(events + 1, UPPER_LEVEL) - events)


def variance_of_mean(samples: np.ndarray) -> float:
    return float(samples.var()) / max(len(samples) - 1, 1)


def variance_of_sum(terms: np.ndarray) -> float:
    """For independent terms of one mean."""
    return variance_of_mean(terms) * len(terms) ** 2
