"""IL-Q* on networks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dualrl_plugins.core.checks import check_number
from dualrl_plugins.interfaces.objective import Batch, Networks, Objective, Statistics
from dualrl_plugins.interfaces.solver import Losses
from dualrl_plugins.losses import Estimates, Weighting, dual_losses, dual_metrics, regression_loss
from dualrl_plugins.objectives.settings import MAX_WEIGHT, DivergenceSettings


class ILQ(Objective):
    """IL-Q* with Q written as V(s) + λ·log π(a|s), which is what the maximum over π makes it.

    That leaves one minimisation and no adversary. It also defines Q at actions that the expert never
    took, where a free Q is untrained and diverges.
    """

    @dataclass(frozen=True, kw_only=True)
    class Settings(DivergenceSettings):
        alpha: float = 1.0
        entropy: float = 0.1
        prior_rows: float = 0.0

        def __post_init__(self) -> None:
            check_number("prior_rows", self.prior_rows)

    needs = optional = frozenset({"next_features"})
    alpha: Tensor
    entropy: Tensor
    prior_rows: Tensor

    def setup(self, make: Networks) -> None:
        self.value = make.value()
        self.weighting = Weighting(
            self.settings.divergence, MAX_WEIGHT, signed=not self.progress.follows_flow
        )
        self.backup = None if self.weighting.is_linear else make.critic()

    def current_alpha(self) -> Tensor:
        return self.alpha / self.progress.value_unit

    def losses(
        self, batch: Batch, *, through_successors: bool, train_policy: bool
    ) -> tuple[Losses, Statistics]:
        with torch.set_grad_enabled(through_successors):
            successor = batch.discounts * self.value(batch.next_features)
        values = self.value(batch.features)
        policy = self.actor.forward(batch.features, batch.masks, allow_bfloat16=True)
        taken = values + self.entropy / self.progress.value_unit * policy.log_prob(batch.actions)
        backups, regression, alpha = successor, None, self.current_alpha()
        if self.backup is not None:
            backups = self.backup(batch.features, batch.actions)[0]
            regression = regression_loss(backups, successor.detach())
        errors = (backups - taken).detach()
        weights, estimates = self.weighting(errors / alpha), Estimates(values, taken, successor, None)
        parts = dual_losses(estimates, weights, 1 / values.shape[-1], follows_flow=self.progress.follows_flow)
        found = {
            "value": values,
            "successor": successor,
            "errors": errors,
            "weights": weights,
            "alpha": alpha,
        }
        return Losses.of(*parts, regression), found

    def after_step(self, statistics: Statistics) -> None:
        """π's weights decay as a prior worth `prior_rows` would, or it learns a few slips by heart."""
        if self.settings.prior_rows:
            self.decay(self.actor.net.layers, (self.prior_rows / self.progress.rows).clamp(max=1))

    def metrics(self, statistics: Statistics) -> dict[str, Tensor]:
        return dual_metrics(statistics, self.settings.divergence, self.progress.value_unit)

    def values(self, features: Tensor, masks: Tensor | None) -> Tensor:
        return self.value(features)

    def action_values(self, features: Tensor, actions: Tensor) -> Tensor:
        log_policy = self.actor(features).log_prob(actions)
        return self.value(features) + self.entropy / self.progress.value_unit * log_policy
