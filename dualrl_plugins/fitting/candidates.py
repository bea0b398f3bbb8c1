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

    @property
    def reliability(self) -> float | None:
        """The share of its claims that came true on its own held-out episodes, if it is tied to the log."""
        return getattr(self.model, "reliability", None)

    def keeps_to(self, budgets: Sequence[float]) -> bool:
        return all(cost.value <= budget for cost, budget in zip(self.costs, budgets, strict=True))


def choose(
    candidates: Sequence[Candidate], budgets: Sequence[float], settings: FitSettings
) -> tuple[Candidate, GainEstimate]:
    """The winner and its gain, cleared of the luck that won. The first candidate is the clone.

    The best cautious gain wins, among those that lead the clone by more than chance. One that is tied to the
    log has already tested its departures, more finely than an estimate can: with any evidence of a gain, its
    cautious gain may trail the clone's by as much as the clone's own is in doubt. If the clone
    overspends, no lead is needed.
    """
    judged = [(one, one.evidence) for one in candidates if one.evidence is not None]
    values, lows, noises = np.array([(seen.gain.value, seen.gain.low, seen.noise) for _, seen in judged]).T
    chance = settings.standard_errors * noises
    caution = _caution(values, lows, noises, settings)
    tied = np.array([one.reliability is not None for one, _ in judged])
    reliable = np.array([(one.reliability or 0) > settings.min_reliability for one, _ in judged])
    allowed = np.array([one.keeps_to(budgets) for one, _ in judged])

    def winners(gains: np.ndarray) -> np.ndarray:
        leads = (gains - gains[:, :1] > chance.clip(min=chance[0])) | ~allowed[0]
        keeps_up = gains - caution > gains[:, :1] - 2 * caution[0]
        vouched = allowed & tied & (reliable | (gains > chance)) & keeps_up
        leads[:, 0] = ~vouched.any(1)
        return np.where(allowed & leads | vouched, gains - caution, -np.inf).argmax(1)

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


def carried_over(
    gain: GainEstimate, winner: Candidate, again: Candidate, budgets: Sequence[float], settings: FitSettings
) -> Candidate | None:
    """The `winner`, with its `gain`, having learned `again` from all rows. None if it has lost by that.

    Rows that it has learned from flatter it, so each of its figures is the worse of the two.
    """
    if winner.evidence is None or again.evidence is None:
        return None
    first, second, noise = winner.evidence.gain, again.evidence.gain, winner.evidence.noise
    loss, caution = max(first.value - second.value, 0), _caution(first.value, first.low, noise, settings)
    carried = replace(
        gain,
        value=gain.value - loss,
        low=gain.low - max(loss, first.low - second.low),
        high=max(gain.high, second.high),
        coverage=min(gain.coverage, second.coverage),
    )
    caveats = again.evidence.caveats or winner.evidence.caveats
    refitted = replace(
        again,
        evidence=again.evidence._replace(gain=carried, caveats=caveats),
        costs=tuple(
            max(pair, key=lambda cost: cost.value) for pair in zip(winner.costs, again.costs, strict=True)
        ),
    )
    keeps_up = second.value - _caution(second.value, second.low, noise, settings) >= first.value - 2 * caution
    keeps_verdict = carried.verdict == "better" or gain.verdict != "better"
    return refitted if keeps_up and keeps_verdict and refitted.keeps_to(budgets) else None


def _caution(value: Any, low: Any, noise: Any, settings: FitSettings) -> Any:
    return np.maximum(settings.standard_errors * noise, settings.interval_share * (value - low))
