"""Dual-V* on networks."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dualrl_plugins.interfaces.objective import Batch, Networks, Statistics
from dualrl_plugins.interfaces.solver import Losses
from dualrl_plugins.losses import Estimates, dual_losses
from dualrl_plugins.objectives.settings import EvidenceSettings
from dualrl_plugins.objectives.tied import TiedToLog


def successor_values(owner: Any, batch: Batch, with_gradient: bool) -> Tensor:
    """γV(s'). Held under the best possible return, errors cannot feed on themselves."""
    with torch.set_grad_enabled(with_gradient):
        following = owner.value(batch.next_features)
        return batch.discounts * (following if with_gradient else following.minimum(owner.progress.max_value))


def value_losses(
    owner: Any, batch: Batch, values: Tensor, successor: Tensor, weights: Tensor, scale: Tensor | float
) -> tuple[Tensor, Tensor]:
    """`scale` times the objective's two parts, given the weights f*_p'((B - V)/α)."""
    progress, start = owner.progress, None
    if owner.settings.telescope is False and batch.start_features is not None:
        start = (1 - progress.gamma) * owner.value(batch.start_features).mean(-1)
    estimates = Estimates(values, values, successor, start)
    return dual_losses(estimates, weights, scale / values.shape[-1], follows_flow=progress.follows_flow)


class DualV(TiedToLog):
    """min_V (1 - γ)·E_d0[V] + α·E_dO[f*_p((B - V)/α)]. V never depends on an action that was not logged."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(EvidenceSettings):
        telescope: bool | None = None

    optional = frozenset({"start_features"})

    def setup(self, make: Networks) -> None:
        super().setup(make)
        self.value = make.value()
        if self.settings.telescope is False:
            self.needs |= {"start_features"}

    def losses(
        self, batch: Batch, *, through_successors: bool, train_policy: bool
    ) -> tuple[Losses, Statistics]:
        successor, values = successor_values(self, batch, through_successors), self.value(batch.features)
        baseline = values.detach()
        reading, regression, statistics = self.fit(batch, successor, baseline, train_policy)

        size, alpha = self.evidence.advantage_size, statistics["alpha"]
        if reading.normaliser is None or self.progress.follows_flow:
            weights = self.extraction.weighting((statistics["backup"] - baseline) / alpha)
            scale = alpha  # so that V's gradient is of the size of its error
        else:  # the same fixed point, E_μ[w] = 1, without the noise of rare actions' large weights
            weights, scale = 1 + (reading.normaliser - baseline) / size, size
        current, through = value_losses(self, batch, values, successor, weights, scale)
        auxiliary = regression + reading.policy_loss if train_policy else regression
        return Losses(current, through, auxiliary), statistics | {"value": baseline}

    def values(self, features: Tensor, masks: Tensor | None) -> Tensor:
        return self.value(features)
