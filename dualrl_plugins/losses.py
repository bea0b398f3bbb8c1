"""The objective that Dual-V*, Dual-Q* and IL-Q* share, for tables and networks alike.

    L = (1 - γ)·E_d0[V(s)] + α·E_dO[f*((B(s, a) - X(s, a)) / α)],    B = r + γ·E[V(s')]

Dual-V* has X = V(s) and f* = f*_p. Dual-Q* has X = Q(s, a) and V = E_π[Q - λ log π], which π maximises.
IL-Q* is Dual-Q* on demonstrations, with r = 0 and α = 1.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dualrl_plugins.divergences.base import Divergence


class Estimates(NamedTuple):
    """The dual variables on a batch of (s, a). All but `start` have shape (batch,)."""

    value: Tensor  # V(s)
    anchor: Tensor  # X(s, a)
    successor: Tensor  # γ·V(s'), and 0 where the step terminated
    start: Tensor | None  # (1 - γ)·E_d0[V], or None to telescope it into E_dO[V(s) - γ·V(s')]


def dual_losses(
    estimates: Estimates, weights: Tensor, mass: Tensor, *, follows_flow: bool
) -> tuple[Tensor, Tensor]:
    """Two scalars, whose gradients are those of L through (s, a) and through s'.

    `weights` is f*'((B - X)/α), and `mass` is d^O. L is linear in B given the weights, so a sampled s'
    is unbiased here as long as the weights come from its expectation. Unless the solver `follows_flow`,
    the telescoped term's V(s') is a constant.
    """
    value, anchor, successor, start = estimates
    weighted = weights * mass
    if start is not None:
        return start - weighted @ anchor, weighted @ successor
    return mass @ value - weighted @ anchor, (weighted - mass if follows_flow else weighted) @ successor


def soft_value(action_values: Tensor, log_policy: Tensor, entropy: float) -> Tensor:
    """V(s) = E_π[Q(s, a) - λ·log π(a|s)], over the last axis."""
    return (log_policy.exp() * (action_values - entropy * log_policy)).sum(-1)


def weights_spread(weights: Tensor, mass: Tensor, divergence: Divergence) -> dict[str, float]:
    """The divergence E[f(w)], and the effective sample size E[w]²/E[w²] as a fraction of the data."""
    weights = weights.clamp(min=0)
    return {
        "train/divergence": float(mass @ divergence.penalty(weights)),
        "train/effective_sample_size": float((mass @ weights) ** 2 / (mass @ weights**2).clamp(min=1e-30)),
    }


def budget_metrics(costs: Sequence[float], prices: Sequence[float]) -> dict[str, float]:
    named = {"cost": costs, "shadow_price": prices}
    return {f"train/{name}_{index}": float(x) for name, row in named.items() for index, x in enumerate(row)}


class Weighting:
    """w = f*'(y), held at `most` from `highest`, the y where it gets there.

    The cap keeps every divergence finite, including those whose conjugate ends at `upper_bound`.
    """

    def __init__(self, divergence: Divergence, most: float, *, signed: bool = False) -> None:
        """`signed` uses the unconstrained f* where that is quadratic, and f*_p otherwise."""
        self._ratio: Callable[[Tensor], Tensor] = divergence.ratio
        self.highest = float(divergence.derivatives(torch.tensor([most], dtype=torch.float64))[0])
        self.slope = _quadratic_curvature(divergence) if signed else None

    @property
    def is_linear(self) -> bool:
        """Whether E[w(y)] = w(E[y]), so that a sampled backup needs no regression."""
        return self.slope is not None

    def __call__(self, y: Tensor) -> Tensor:
        return self._ratio(y.clamp(max=self.highest)) if self.slope is None else 1 + self.slope * y


def log_weights(y: Tensor, weighting: Weighting) -> Tensor:
    """log w(y), continued by y itself below 0, where w may vanish and leave no gradient."""
    return weighting(y.clamp(min=0)).log() + y.clamp(max=0)


def _quadratic_curvature(divergence: Divergence) -> float | None:
    """c, if f*(y) = y + c·y²/2."""
    y = torch.tensor([-100.0, -3.0, 0.3, 100.0], dtype=torch.float64)
    curvatures = 2 * (divergence.conjugate(y) - y) / y**2
    return float(curvatures[0]) if torch.allclose(curvatures, curvatures[0]) else None
