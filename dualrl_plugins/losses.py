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

BISECTIONS = 8


class Estimates(NamedTuple):
    """The dual variables on a batch of (s, a). All but `start` have the batch as their last axis."""

    value: Tensor  # V(s)
    anchor: Tensor  # X(s, a)
    successor: Tensor  # γ·V(s'), and 0 where the step terminated
    start: Tensor | None  # (1 - γ)·E_d0[V], or None to telescope it into E_dO[V(s) - γ·V(s')]


def dual_losses(
    estimates: Estimates, weights: Tensor, mass: Tensor | float, *, follows_flow: bool
) -> tuple[Tensor, Tensor]:
    """Two sums over the batch, whose gradients are those of L through (s, a) and through s'.

    `weights` is f*'((B - X)/α), and `mass` is d^O. L is linear in B given the weights, so a sampled s'
    is unbiased here as long as the weights come from its expectation. Unless the solver `follows_flow`,
    the telescoped term's V(s') is a constant.
    """
    value, anchor, successor, start = estimates
    weighted = weights * mass
    if start is not None:
        total = (torch.ones_like(weights) * mass).sum(-1)
        return total * start - (weighted * anchor).sum(-1), (weighted * successor).sum(-1)
    onward = weighted - mass if follows_flow else weighted
    return (mass * value - weighted * anchor).sum(-1), (onward * successor).sum(-1)


def dual_metrics(found: dict[str, Tensor], divergence: Divergence, unit: Tensor) -> dict[str, Tensor]:
    """A batch's figures, in units of reward. L is telescoped, with α·f*(y) = w·α·y - α·f(w)."""
    values, successor, errors, alpha = (found[name] for name in ("value", "successor", "errors", "alpha"))
    weights = found["weights"].clamp(min=0)
    penalty = divergence.penalty(weights)
    return {
        "objective": unit * (values - successor + weights * errors - alpha * penalty),
        "alpha": unit * alpha,
        "divergence": penalty,
        "effective_sample_size": weights.mean(-1) ** 2 / weights.square().mean(-1).clamp(min=1e-30),
        "bellman_error": (unit * errors).square().mean(-1).sqrt(),
    }


def regression_loss(predictions: Tensor, targets: Tensor) -> Tensor:
    return (predictions - targets).square().mean(-1)


def expectile_loss(errors: Tensor, expectile: Tensor) -> Tensor:
    """E[|τ - 1(u < 0)|·u²], which is least where what `errors` subtracts is the τ-expectile."""
    return (torch.where(errors < 0, 1 - expectile, expectile) * errors.square()).mean(-1)


def spread(members: Tensor) -> Tensor:
    """The standard deviation over the first axis, and 0 for a lone member."""
    return ((members - members.mean(0)).square().sum(0) / max(len(members) - 1, 1) + 1e-24).sqrt()


def beyond_spread(members: Tensor, standard_errors: Tensor) -> Tensor:
    """The members' mean, moved towards 0 by that many of their standard deviations, but not past it."""
    mean, margin = members.mean(0), standard_errors * spread(members)
    return mean - mean.clamp(-margin, margin)


def climb(slopes: Tensor, gain: Tensor, reach: Tensor, standard_errors: Tensor) -> Tensor:
    """`gain` times as much of the members' mean slope as lies beyond their spread, up to `reach`."""
    mean = slopes.mean(0)
    length = mean.norm(dim=-1).clamp(min=1e-20)
    proven = (length - standard_errors * spread(slopes).norm(dim=-1)).clamp(min=0)
    return mean * ((gain * proven).minimum(reach) / length)[..., None]


def policy_ratios(y: Tensor, behaviour: Tensor, weighting: Weighting) -> tuple[Tensor, Tensor]:
    """π/μ for the π that maximises E_π[y] - D_f(π ‖ μ) over the last axis, and the ν in π/μ = w(y - ν).

    The cap of `weighting` must let any action of `behaviour` take all of the mass.
    """
    least = y.amin(-1, keepdim=True)
    y = y.where(behaviour > 0, -torch.inf)
    top = y.amax(-1, keepdim=True)
    y, width = y - top, (top - least).clamp(max=weighting.highest)
    low = -width

    def mass(shift: Tensor) -> Tensor:
        return (behaviour * weighting(y - shift)).sum(-1, keepdim=True)

    for _ in range(BISECTIONS):
        width = width / 2
        middle = low + width
        low = middle.where(mass(middle) > 1, low)
    above, below = mass(low), mass(low + width)
    shift = low + width * ((above - 1) / (above - below).clamp(min=1e-12)).clamp(0, 1)
    return weighting(y - shift) / mass(shift), (top + shift).squeeze(-1)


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
        self.rise = (
            float(divergence.ratio(torch.tensor([-1e-6, 1e-6], dtype=torch.float64)).diff()) / 2e-6
        )  # w'(0)
        self.slope = _quadratic_curvature(divergence) if signed else None

    @property
    def is_linear(self) -> bool:
        """Whether E[w(y)] = w(E[y]), so that a sampled backup needs no regression."""
        return self.slope is not None

    def __call__(self, y: Tensor) -> Tensor:
        return self._ratio(y.clamp(max=self.highest)) if self.slope is None else 1 + self.slope * y


def log_weights(y: Tensor, weighting: Weighting) -> Tensor:
    """log w(y), continued by y itself below 0, where w may vanish and leave no gradient."""
    return torch.where(y > 0, weighting(y.clamp(min=0)).log(), y)


def _quadratic_curvature(divergence: Divergence) -> float | None:
    """c, if f*(y) = y + c·y²/2."""
    y = torch.tensor([-100.0, -3.0, 0.3, 100.0], dtype=torch.float64)
    curvatures = 2 * (divergence.conjugate(y) - y) / y**2
    return float(curvatures[0]) if torch.allclose(curvatures, curvatures[0]) else None
