"""The terms of a dual objective in its network `value`, V(s)."""

from typing import Any

import torch
from torch import Tensor

from dualrl_plugins.interfaces.objective import Batch
from dualrl_plugins.losses import Estimates, dual_losses


def successor_values(owner: Any, batch: Batch, with_gradient: bool) -> Tensor:
    """γV(s'). Held under the best possible return, errors cannot feed on themselves."""
    with torch.set_grad_enabled(with_gradient):
        following = owner.value(batch.next_features)
        bounded = not (with_gradient or getattr(owner.settings, "entropy", None))  # which adds to returns
        return batch.discounts * (following.minimum(owner.progress.max_value) if bounded else following)


def value_losses(
    owner: Any, batch: Batch, values: Tensor, successor: Tensor, weights: Tensor, scale: Tensor | float
) -> tuple[Tensor, Tensor]:
    """`scale` times the objective's two parts, given the weights f*_p'((B - V)/α)."""
    progress, start = owner.progress, None
    if "start_features" in owner.needs and batch.start_features is not None:
        start = (1 - progress.gamma) * owner.value(batch.start_features).mean(-1)
    estimates = Estimates(values, values, successor, start)
    return dual_losses(estimates, weights, scale / values.shape[-1], follows_flow=progress.follows_flow)
