"""The built-in divergences."""

import math

import torch
from torch import Tensor

from dualrl_plugins.divergences.base import Divergence


class Chi2(Divergence):
    """Pearson's χ². Its ratio reaches 0, so bad actions are dropped outright."""

    def f(self, x: Tensor) -> Tensor:
        return (x - 1) ** 2

    def ratio(self, y: Tensor) -> Tensor:
        return (1 + y / 2).clamp(min=0)

    def conjugate(self, y: Tensor) -> Tensor:
        return y + y**2 / 4


class KL(Divergence):
    """Kullback-Leibler, shifted so that it stays a divergence between measures of unequal mass."""

    def f(self, x: Tensor) -> Tensor:
        return torch.xlogy(x, x) - x + 1

    def ratio(self, y: Tensor) -> Tensor:
        return y.exp()


class SoftChi2(Divergence):
    """KL below 1 and half of χ² above (OptiDICE): its ratio neither vanishes nor explodes."""

    def f(self, x: Tensor) -> Tensor:
        return torch.where(x < 1, torch.xlogy(x, x) - x + 1, (x - 1) ** 2 / 2)

    def ratio(self, y: Tensor) -> Tensor:
        return torch.where(y < 0, y.clamp(max=0).exp(), 1 + y)


class Hellinger(Divergence):
    """Squared Hellinger distance."""

    upper_bound = 1.0

    def f(self, x: Tensor) -> Tensor:
        return (x.sqrt() - 1) ** 2

    def ratio(self, y: Tensor) -> Tensor:
        return (1 - y).clamp(min=0) ** -2


class JensenShannon(Divergence):
    """Twice the Jensen-Shannon divergence."""

    upper_bound = math.log(2)

    def f(self, x: Tensor) -> Tensor:
        return torch.xlogy(x, x) - (x + 1) * ((x + 1) / 2).log()

    def ratio(self, y: Tensor) -> Tensor:
        return 1 / (2 * (-y).exp() - 1).clamp(min=0)
