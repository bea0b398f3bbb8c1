"""The policies that `fit` tries, and the choice among them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import special

from dualrl_plugins.evaluation.interval import UPPER_LEVEL, Evidence, GainEstimate, ReturnEstimate

STANDARD_ERRORS, INTERVAL_SHARE = 2.0, 0.5  # a gain is discounted by the larger of these
REDRAWS = 4000


@dataclass
class Candidate:
    """One agent that was tried. Without `evidence`, `problem` says why there is none."""

    name: str
    settings: dict[str, Any] = field(default_factory=dict)
    model: Any = field(default=None, repr=False)
    evidence: Evidence | None = field(default=None, repr=False)
    costs: tuple[ReturnEstimate, ...] = ()
    seconds: float = 0.0
    problem: str | None = None

    @property
    def gain(self) -> GainEstimate | None:
        """Its gain on the held-out episodes, before any correction for the choice."""
        return None if self.evidence is None else self.evidence.gain

    @property
    def label(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in self.settings.items())
        return f"{self.name} ({settings})" if settings else self.name

    def keeps_to(self, budgets: Sequence[float]) -> bool:
        return all(cost.value <= budget for cost, budget in zip(self.costs, budgets, strict=True))


def choose(candidates: Sequence[Candidate], budgets: Sequence[float]) -> tuple[Candidate, GainEstimate]:
    """The winner and its gain, cleared of the luck that won. The first candidate is the clone.

    Another wins only if its cautious gain beats both 0 and the clone's, or if the clone overspends.
    """
    judged = [(one, one.evidence) for one in candidates if one.evidence is not None]
    values, lows, noises = np.array([(seen.gain.value, seen.gain.low, seen.noise) for _, seen in judged]).T
    caution = np.maximum(STANDARD_ERRORS * noises, INTERVAL_SHARE * (values - lows))
    allowed = np.array([one.keeps_to(budgets) for one, _ in judged])

    def winners(gains: np.ndarray) -> np.ndarray:
        scores = gains - caution
        scores[:, 0] = scores[:, 0].clip(min=0)
        return np.where(allowed, scores, -np.inf).argmax(1)

    winner, evidence = judged[winners(values[None])[0]]
    # Redraw the estimates, as if independent, to see how much of a winner's gain is luck.
    luck = noises * np.random.default_rng(0).standard_normal((REDRAWS // 2, len(judged)))
    luck = np.concatenate([luck, -luck])
    bias = max(float(luck[np.arange(REDRAWS), winners(values + luck)].mean()), 0.0)
    # Bonferroni: the intervals hold together, and so for whichever is chosen.
    extra = (
        float(special.ndtri(1 - (1 - UPPER_LEVEL) / len(judged)) - special.ndtri(UPPER_LEVEL))
        * evidence.noise
    )
    gain = evidence.gain
    value = gain.value - bias
    return winner, replace(gain, value=value, low=min(gain.low - extra, value), high=gain.high + extra)
