"""The settings of the dual agents."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dualrl_agents.options import Options
from dualrl_plugins.core.checks import check_number
from dualrl_plugins.divergences.base import Divergence
from dualrl_plugins.interfaces.solver import DualSolver


@dataclass(frozen=True, kw_only=True)
class DualOptions(Options):
    divergence: str | Divergence = "chi2"
    """A registered name or an instance."""
    alpha: float | str = "auto"
    """The weight of the divergence, in the env's reward units. "auto" sets it from the data."""
    solver: str | DualSolver = "auto"
    """A registered name or an instance. "auto" is `exact` for tables, else `semi_gradient`."""
    entropy: float | str = "auto"
    """λ, the weight of the policy's entropy in Dual-Q* and IL-Q*. Dual-V* has none."""
    telescope: bool | None = None
    """Whether E_data[V(s) - γV(s')] stands in for the start term. None leaves it to the solver."""
    extraction: str = "auto"
    """How Dual-V*'s networks get a policy: "cloning", "reverse_kl", or cloning with a climb up the backup."""
    budget: float | Sequence[float] | None = None
    """The most that the expected discounted total of each of the data's costs may be."""
    learning_starts: int = 200
    """Online, how many transitions networks wait for."""
    train_freq: int | None = None
    gradient_steps: int | None = None
    """Online, networks make `gradient_steps` updates for each `train_freq` env steps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alpha != "auto":
            check_number('alpha, unless it is "auto",', self.alpha)
        if self.entropy != "auto":
            check_number('entropy, unless it is "auto",', self.entropy)
        self.check_choice("telescope", None, True, False)
        self.check_choice("extraction", "auto", "cloning", "reverse_kl")
        self.check_counts("learning_starts", least=0)
        self.check_counts("train_freq", "gradient_steps")

    @property
    def budgets(self) -> tuple[float, ...]:
        given = () if self.budget is None else np.atleast_1d(self.budget).tolist()
        return tuple(check_number("budget", budget, -math.inf, open_low=True) for budget in given)
