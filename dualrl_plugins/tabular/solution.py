"""What `solve` returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class Solution:
    """An optimum of the program that `solve` describes.

    Attributes:
        values: (S,) the dual variable, which is V* in the plain program. Under budgets it values the
            rewards less the costs at their shadow prices.
        policy: (S, A) action probabilities.
        objective: E_d[R] - α·D_f(d ‖ d^O), plus any entropy bonus. E_d[R] is (1 - γ) times the return.
        gap: a bound on the distance from `objective` to the optimum.
        costs: (K,) the expected discounted total of each cost.
        shadow_prices: (K,) the return gained per unit of each budget.
    """

    values: np.ndarray
    policy: np.ndarray
    objective: float
    gap: float
    _occupancy: np.ndarray | Callable[[], np.ndarray] = field(repr=False)
    costs: np.ndarray = field(default_factory=lambda: np.zeros(0))
    shadow_prices: np.ndarray = field(default_factory=lambda: np.zeros(0))

    @cached_property
    def occupancy(self) -> np.ndarray:
        """(S, A) the primal variable d. The plain program does not need it, and finds it on first use."""
        return self._occupancy() if callable(self._occupancy) else self._occupancy
