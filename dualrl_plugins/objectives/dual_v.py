"""Dual-V* on networks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dualrl_plugins.interfaces.objective import Batch, Networks, Statistics
from dualrl_plugins.interfaces.solver import Losses
from dualrl_plugins.losses import Estimates, dual_losses
from dualrl_plugins.objectives.settings import EvidenceSettings
from dualrl_plugins.objectives.tied import TiedToLog


class DualV(TiedToLog):
    """min_V (1 - γ)·E_d0[V] + α·E_dO[f*_p((B - V)/α)]. V never depends on an action that was not logged."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(EvidenceSettings):
        telescope: bool | None = None

    optional, needs_normaliser = frozenset({"start_features"}), True

    def setup(self, make: Networks) -> None:
        super().setup(make)
        self.value = make.value()
        if self.settings.telescope is False:
            self.needs |= {"start_features"}

    def losses(
        self, batch: Batch, *, through_successors: bool, train_policy: bool
    ) -> tuple[Losses, Statistics]:
        progress = self.progress
        with torch.set_grad_enabled(through_successors):
            following = self.value(batch.next_features)
            # Under the best possible return, errors cannot feed on themselves.
            successor = batch.discounts * (
                following if through_successors else following.minimum(progress.max_value)
            )
        values = self.value(batch.features)
        baseline = values.detach()
        reading, regression, statistics = self.fit(batch, successor, train_policy)

        size, alpha = self.evidence.advantage_size, statistics["alpha"]
        if reading.normaliser is None or progress.follows_flow:
            weights = self.extraction.weighting((statistics["backup"] - baseline) / alpha)
            scale = alpha  # so that V's gradient is of the size of its error
        else:  # the same fixed point, E_μ[w] = 1, without the noise of rare actions' large weights
            weights, scale = 1 + (reading.normaliser - baseline) / size, size
        start = None
        if self.settings.telescope is False and batch.start_features is not None:
            start = (1 - progress.gamma) * self.value(batch.start_features).mean(-1)
        estimates = Estimates(values, values, successor, start)
        current, through = dual_losses(
            estimates, weights, scale / values.shape[-1], follows_flow=progress.follows_flow
        )
        auxiliary = regression + reading.policy_loss if train_policy else regression
        return Losses(current, through, auxiliary), statistics | {"value": baseline}

    def values(self, features: Tensor, masks: Tensor | None) -> Tensor:
        return self.value(features)
