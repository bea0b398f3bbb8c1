"""Occupancy ratios that are linear in the critics' features: DualDICE (arXiv 1906.04733) in closed form.

Weights w on the rows obey the flow equation if Σ w·(φ(s, a) - γφ(s', a')) = φ₀, the features at the start.
Then Q(start) + Σ w·δ is the same for every Q that is linear in φ, and so repairs the critics' slow modes.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

CHUNK = 4096
WHITENING_RIDGE = 1e-4
MASS_WEIGHT = 1e5  # the constant feature's equation, which says how long episodes last, must hold
IMBALANCE_RIDGE = 1e-3


class Ratios(NamedTuple):
    weights: Tensor
    """Each row's discounted number of uses. Where they are negative, the estimate extrapolates."""
    imbalance: float
    """The flow that small weights cannot explain, in discounted steps times spreads of a feature."""


class Flows:
    """The flow equations of several policies, each given by its inputs at the next states."""

    def __init__(
        self,
        features: Callable[[Tensor], Tensor],
        logged: Tensor,
        followings: list[Tensor],
        discounts: Tensor,
        shares: Tensor,
    ) -> None:
        """The first feature is 1. `shares` sums to 1, and the weights are a multiple of it in each row."""
        self._features, self._logged, self._shares = features, logged, shares
        self._centre = torch.tensor(0.0)
        self._centre = self.total(logged, shares).float()  # float32 products lose less once centred
        self._centre[0] = 0
        moments: Tensor = torch.zeros(1 + len(followings), len(self._centre), len(self._centre)).double()
        for rows in torch.arange(len(logged)).split(CHUNK):
            here = self._centred(logged[rows])
            weighted = (here * shares[rows, None]).T
            moments[0] += weighted @ here
            for moment, following in zip(moments[1:], followings, strict=True):
                moment += weighted @ (here - discounts[rows, None] * self._centred(following[rows]))
        variances, axes = torch.linalg.eigh(moments[0, 1:, 1:])
        ridge = WHITENING_RIDGE * variances.mean() + 1e-8
        self._whitening = torch.block_diag(torch.ones(1, 1), axes / (variances.clamp(min=0) + ridge).sqrt())
        self._systems = self._whitening.T @ moments[1:] @ self._whitening

    def total(self, inputs: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of the features."""
        parts = zip(weights.float().split(CHUNK), inputs.split(CHUNK), strict=True)
        return torch.stack([(part @ self._centred(rows)).double() for part, rows in parts]).sum(0)

    def solve(self, policy: int, start: Tensor, ridge: float) -> Ratios:
        """The weights that carry the flow from `start`, a `total`, as far as small ones can."""
        system, source = self._systems[policy].clone(), start @ self._whitening
        system[:, 0] *= MASS_WEIGHT**0.5
        source[0] *= MASS_WEIGHT**0.5

        def coefficients(ridge: float) -> Tensor:
            return torch.linalg.solve(system @ system.T + ridge * torch.eye(len(source)), system @ source)

        direction = (self._whitening @ coefficients(ridge)).float()
        ratios = torch.cat([self._centred(rows) @ direction for rows in self._logged.split(CHUNK)])
        imbalance = (coefficients(IMBALANCE_RIDGE) @ system - source)[1:].norm()
        return Ratios((ratios * self._shares).double(), float(imbalance))

    def _centred(self, inputs: Tensor) -> Tensor:
        return self._features(inputs) - self._centre
