"""A dual objective on tables, with its settings resolved."""

from dataclasses import dataclass

from dualrl_plugins.divergences.base import Divergence


@dataclass(frozen=True, kw_only=True)
class DualSettings:
    """None stands for a value that the problem chooses from the data."""

    divergence: Divergence
    gamma: float
    alpha: float | None
    entropy: float | None
    telescope: bool | None
    follows_flow: bool
    budgets: tuple[float, ...] = ()
