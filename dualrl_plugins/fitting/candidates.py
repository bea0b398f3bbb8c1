"""The policies that `fit` tries, and the choice among them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import special

from dualrl_plugins.evaluation.interval import UPPER_LEVEL, Evidence, GainEstimate, ReturnEstimate
from dualrl_plugins.fitting.settings import FitSettings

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


def choose(
    candidates: Sequence[Candidate], budgets: Sequence[float], settings: FitSettings
) -> tuple[Candidate, GainEstimate]:
    """The winner and its gain, cleared of the luck that won. The first candidate is the clone.

    The best cautious gain wins, among the clone and those that lead it by more than chance. If the clone
    overspends, no lead is needed.
    """
    judged = [(one, one.evidence) for one in candidates if one.evidence is not None]
    values, lows, noises = np.array([(seen.gain.value, seen.gain.low, seen.noise) for _, seen in judged]).T
    chance = settings.standard_errors * noises
    caution = np.maximum(chance, settings.interval_share * (values - lows))
    allowed = np.array([one.keeps_to(budgets) for one, _ in judged])

    def winners(gains: np.ndarray) -> np.ndarray:
        leads = (gains - gains[:, :1] > chance.clip(min=chance[0])) | ~allowed[0]
        leads[:, 0] = True
        return np.where(allowed & leads, gains - caution, -np.inf).argmax(1)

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
    low = min(gain.low - extra, value)
    if winner is candidates[0]:  # a clone that averages several policies can fail in ways that no row shows
        low = min(low, 0.0)
    return winner, replace(gain, value=value, low=low, high=gain.high + extra)
