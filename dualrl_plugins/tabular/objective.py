"""The objective that the interior-point method maximises."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

if TYPE_CHECKING:
    from dualrl_plugins.tabular.regulariser import Regulariser

MAX_SLACK = 3  # no variable after the occupancy can exceed this


@dataclass(frozen=True)
class ProgramObjective:
    """gains·x - α·D_f(d ‖ d^O) - λ Σ d log π, where x is the occupancy d followed by slack variables."""

    gains: np.ndarray
    states: np.ndarray  # the state of each entry of d, numbered from 0
    regulariser: Regulariser | None = None
    entropy: float = 0.0

    def value(self, x: np.ndarray) -> float:
        penalty = self.regulariser.penalty(x[: len(self.states)]) if self.regulariser else 0.0
        return float(self._gains_at(x) @ x) - penalty

    def bound(self, x: np.ndarray, charges: np.ndarray) -> float:
        """An upper bound on value(u) - charges·u over all u. It is tight where x is the maximiser."""
        advantages, slack = np.split(self._gains_at(x) - charges, [len(self.states)])
        most = self.regulariser.conjugate(advantages) if self.regulariser else max(advantages.max(), 0)
        return most + MAX_SLACK * slack.clip(min=0).sum()

    def derivatives(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient, and the divergence's Hessian, which is diagonal."""
        gradient, curvature, size = self._gains_at(x), np.zeros(len(x)), len(self.states)
        if self.regulariser:
            slope, curvature[:size] = self.regulariser.derivatives(x[:size])
            gradient[:size] -= slope
        return gradient, curvature

    def invert(self, x: np.ndarray, diagonal: np.ndarray) -> tuple[np.ndarray, sparse.csr_array | None]:
        """Weights w and a basis B for which B·diag(w)·Bᵀ inverts `diagonal` plus the entropy's Hessian.

        Without entropy B is the identity, given as None. The entropy adds λ·(diag(1/d) - 1·1ᵀ/Σd) in
        each state, and so (Sherman-Morrison) one column to B.
        """
        weights, size = 1 / diagonal, len(self.states)
        if not self.entropy:
            return weights, None
        rest, own = diagonal[:size], self.entropy / x[:size]
        weights[:size] = 1 / (rest + own)
        totals = np.bincount(self.states, weights[:size])
        margins = np.bincount(self.states, rest * weights[:size] / own)
        entries = weights[:size] / totals[self.states], (np.arange(size), self.states)
        columns = sparse.csr_array(entries, shape=(len(x), len(totals)))
        basis = sparse.hstack([sparse.eye_array(len(x)), columns], format="csr")
        return np.append(weights, totals / margins * totals), basis

    def _gains_at(self, x: np.ndarray) -> np.ndarray:
        """The gains plus -λ log π for x's policy: exact at x, and an upper bound elsewhere (Gibbs)."""
        gains, occupancy = self.gains.copy(), x[: len(self.states)]
        if self.entropy:
            policy = occupancy / np.bincount(self.states, occupancy)[self.states]
            gains[: len(policy)] -= self.entropy * np.log(policy)
        return gains
