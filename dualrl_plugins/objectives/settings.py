"""The settings of the dual objectives on networks."""

from dataclasses import dataclass

from dualrl_plugins.core.checks import check_count, check_number
from dualrl_plugins.divergences.base import Divergence

MAX_WEIGHT = 100.0


@dataclass(frozen=True, kw_only=True)
class DivergenceSettings:
    divergence: Divergence
    alpha: float | None = None
    """In the env's reward units. None leaves it to the data."""


@dataclass(frozen=True, kw_only=True)
class EvidenceSettings(DivergenceSettings):
    """How the policy leaves the log's, as far as held-out episodes bear its critics out."""

    extraction: str = "auto"
    n_critics: int = 4
    n_steps: int = 1
    policy_interval: int = 2
    memory: int = 100
    reference_share: float = 0.4
    standard_errors: float = 1.0
    significance: float = 3.0
    alpha_share: float = 0.5
    lift: float = 25.0
    stray_weight: float = 0.25
    stray_reach: float = 2.0
    reach: float = 1.0
    climb: float = 2.0
    frontier: float = 0.75
    usual_doubt: float = 0.65
    end_credit: float = 1.0
    tether: float = 3.0
    final_share: float = 0.25
    min_support: float = 0.002
    prior_rows: float = 120_000.0
    max_decay: float = 4.0
    faint_reliability: float = 0.01
    faint_share: float = 0.06
    clone_decay: float = 0.03
    evenness: float = 200.0
    value_pace: float = 0.3
    momentum: float = 0.5

    def __post_init__(self) -> None:
        for name in ("n_critics", "n_steps", "policy_interval", "memory"):
            object.__setattr__(self, name, check_count(name, getattr(self, name)))
        for name in ("standard_errors", "significance", "reach", "climb", "tether"):
            check_number(name, getattr(self, name))
        for name in ("stray_weight", "stray_reach", "prior_rows", "max_decay", "clone_decay", "evenness"):
            check_number(name, getattr(self, name))
        check_number("faint_reliability", self.faint_reliability, 0, 1, open_low=True)
        check_number("faint_share", self.faint_share, open_low=True)
        check_number("value_pace", self.value_pace, open_low=True)
        check_number("lift", self.lift, 1, open_low=True)
        check_number("alpha_share", self.alpha_share, open_low=True)
        check_number("min_support", self.min_support, 0, 1, open_low=True)
        check_number("frontier", self.frontier, open_low=True)
        check_number("usual_doubt", self.usual_doubt, 0.01, 0.99)
        if self.end_credit != 1:
            check_number("end_credit, unless it is 1,", self.end_credit, 0, 1)
        check_number("final_share", self.final_share, 0, 0.9)
        check_number("momentum", self.momentum, 0, 1)
        if self.reference_share != 1:
            check_number("reference_share, unless it is 1,", self.reference_share, 0, 1, open_low=True)
