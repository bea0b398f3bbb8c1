"""Occupancy ratios that are linear in the critics' features: DualDICE (arXiv 1906.04733) in closed form.

Weights w on the rows obey the flow equation if Σ w·(φ(s, a) - γφ(s', a')) = φ₀, the features at the start.
Then Q(start) + Σ w·δ is the same for every Q that is linear in φ, and so repairs the critics' slow modes.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dualrl_plugins.evaluation.settings import EstimatorSettings

CHUNK = 4096
MASS_WEIGHT = 1e5  # the constant feature's equation, which says how long episodes last, must hold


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
        shares: list[Tensor],
        settings: EstimatorSettings,
    ) -> None:
        """The first feature is 1. A policy's `shares` sum to 1, and its weights are multiples of them."""
        self._features, self._shares, self._settings = features, shares, settings
        self._logged = [features(rows) for rows in logged.split(CHUNK)]
        parts = zip(shares[0].split(CHUNK), self._logged, strict=True)
        self._centre = torch.stack([part @ rows for part, rows in parts]).sum(0)
        self._centre[0] = 0
        moments: Tensor = torch.zeros(1 + len(followings), len(self._centre), len(self._centre)).double()
        for rows, here in zip(torch.arange(len(logged)).split(CHUNK), self._logged, strict=True):
            here -= self._centre  # float32 products lose less once centred
            moments[0] += (here * shares[0][rows, None]).T @ here
            for moment, following, share in zip(moments[1:], followings, shares, strict=True):
                flow = self._centred(following[rows]).mul_(-discounts[rows, None]).add_(here)
                moment += here.T @ flow.mul_(share[rows, None])
        variances, axes = torch.linalg.eigh(moments[0, 1:, 1:])
        ridge = settings.whitening_ridge * variances.mean() + 1e-8
        self._whitening = torch.block_diag(torch.ones(1, 1), axes / (variances.clamp(min=0) + ridge).sqrt())
        self._systems = self._whitening.T @ moments[1:] @ self._whitening

    def total(self, inputs: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of the features."""
        parts = zip(weights.float().split(CHUNK), inputs.split(CHUNK), strict=True)
        return torch.stack([(part @ self._centred(rows)).double() for part, rows in parts]).sum(0)

    def solve(self, policy: int, start: Tensor) -> Ratios:
        """The weights that carry the flow from `start`, a `total`, as far as small ones can."""
        system, source = self._systems[policy].clone(), start @ self._whitening
        system[:, 0] *= MASS_WEIGHT**0.5
        source[0] *= MASS_WEIGHT**0.5

        def coefficients(ridge: float) -> Tensor:
            return torch.linalg.solve(system @ system.T + ridge * torch.eye(len(source)), system @ source)

        direction = (self._whitening @ coefficients(self._settings.ratio_ridge)).float()
        ratios = torch.cat([rows @ direction for rows in self._logged])
        imbalance = (coefficients(self._settings.imbalance_ridge) @ system - source)[1:].norm()
        return Ratios((ratios * self._shares[policy]).double(), float(imbalance))

    def _centred(self, inputs: Tensor) -> Tensor:
        return self._features(inputs) - self._centre
