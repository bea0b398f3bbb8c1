"""The conservative update's bound on KL(π, q), for networks."""

import math
from collections.abc import Callable

from torch import Tensor

from dualrl_plugins.nn.actors import Categorical, Gaussian

Distribution = Categorical | Gaussian
MULTIPLIER_RANGE = (1e-4, 1e4)
MULTIPLIER_RATE = 0.05
AIM = 0.5  # KL climbs from 0 in each update, so its mean over the steps should be this share of the bound


def kl_bound(eta: float) -> float:
    """By Pinsker's inequality, a mean KL below this keeps the mean total variation below `eta`."""
    return 2 * eta**2


def kl(policy: Distribution, anchor: Distribution) -> Tensor:
    """KL(π, q) for each row. Gaussians have the same spread."""
    if isinstance(policy, Gaussian) and isinstance(anchor, Gaussian):
        shifts = (policy.raw_mean.tanh() - anchor.raw_mean.tanh()) / anchor.log_std.detach().exp()
        return shifts.square().sum(1) / 2
    return (policy[0].exp() * (policy[0] - anchor[0])).sum(1)


def retreat(move: Callable[[float], float], bound: float) -> float:
    """Call `move` with ever smaller shares of the way from q to π until the KL it returns is in bounds."""
    share = 1.0
    while not (divergence := move(share)) <= bound and share:
        # KL is about quadratic in the share. Rounding can keep it above a tiny bound, so end at q itself.
        share = share * 0.95 * math.sqrt(bound / divergence) if share > 1e-3 else 0.0
    return divergence


class Multiplier:
    """The Lagrange multiplier of the bound, raised by dual ascent on its logarithm."""

    def __init__(self) -> None:
        self.value = 0.1

    def penalty(self, divergence: Tensor, bound: float) -> Tensor:
        """The term to add to the loss. The multiplier then moves by how far `divergence` is off its aim."""
        penalty = self.value * divergence
        excess = min(1.0, float(divergence.detach()) / (AIM * bound) - 1)
        low, high = MULTIPLIER_RANGE
        self.value = min(max(self.value * math.exp(MULTIPLIER_RATE * excess), low), high)
        return penalty
