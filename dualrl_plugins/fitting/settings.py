"""The constants of `fit`."""

from dataclasses import dataclass, field, replace

from dualrl_plugins.evaluation.settings import EstimatorSettings, TrainsByRows, check_fields


@dataclass(frozen=True, kw_only=True)
class FitSettings(TrainsByRows):
    estimator: EstimatorSettings = field(default_factory=EstimatorSettings)
    rows_per_update: int = 4
    """Of the training rows, for a candidate's number of updates, within the next two."""
    min_updates: int = 500
    max_updates: int = 15_000
    max_refit_updates: int = 30_000
    """In place of `max_updates`, when the winner learns from the whole log."""
    min_reliability: float = 0.1
    """From which a tied candidate's own test of its critics counts as evidence."""
    standard_errors: float = 2.0
    """By which a candidate must lead the clone."""
    interval_share: float = 0.5
    """A cautious gain lies this share of the way to its interval's low end, or `standard_errors` below."""
    budget_slack: float = 0.05
    """Candidates aim this share under a budget, or half of them would be judged over it."""

    def refit_updates(self, rows: int) -> int:
        return replace(self, max_updates=self.max_refit_updates).updates(rows)

    def __post_init__(self) -> None:
        check_fields(self)
