"""The penalty α·D_f(d ‖ d^O) on NumPy arrays."""

import numpy as np
import torch

from dualrl_plugins.divergences.base import Divergence

MIN_REFERENCE = 1e-100  # keeps the square of a ratio finite
STEEPEST = 50  # an f that grows faster than this power of the ratio is about to overflow


class Regulariser:
    """α Σ d^O f(d/d^O), as a function of the occupancy of `pairs`. All other pairs have none."""

    def __init__(
        self, divergence: Divergence, alpha: float, reference: np.ndarray, pairs: np.ndarray
    ) -> None:
        self._divergence, self._alpha = divergence, alpha
        self._reference = reference[pairs].clip(min=MIN_REFERENCE)
        at_zero = float(divergence.penalty(torch.zeros(1, dtype=torch.float64)))
        self._constant = at_zero * np.delete(reference, pairs).sum()
        ratios = torch.logspace(1, 20, 77, base=2, dtype=torch.float64)
        slopes, curvatures = divergence.derivatives(ratios)
        self._most_ratio = float(
            torch.where(ratios * curvatures > STEEPEST * slopes, ratios, torch.inf).min()
        )

    def penalty(self, occupancy: np.ndarray) -> float:
        terms = self._divergence.penalty(torch.from_numpy(occupancy / self._reference)).detach().numpy()
        return self._alpha * float(self._reference @ terms + self._constant)

    def derivatives(self, occupancy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient, and the Hessian's diagonal.

        Early steps try ratios far above the optimum's. Where an exponential f would overflow, a
        parabola continues it.
        """
        ratios = occupancy / self._reference
        capped = ratios.clip(max=self._most_ratio)
        slope, curvature = (part.numpy() for part in self._divergence.derivatives(torch.from_numpy(capped)))
        slope = slope + curvature * (ratios - capped)
        return self._alpha * slope, self._alpha * curvature.clip(min=0) / self._reference

    def conjugate(self, advantages: np.ndarray) -> float:
        """The largest d·advantages - penalty(d).

        No occupancy exceeds 1. Saying so keeps the bound finite when rounding puts an advantage on
        the divergence's `upper_bound`.
        """
        y = advantages / self._alpha
        ratios = self._divergence.ratio(torch.from_numpy(y)).detach().numpy()
        best = np.where(y < self._divergence.upper_bound, np.minimum(ratios * self._reference, 1), 1)
        return float(best @ advantages) - self.penalty(best)
