"""Implicit Q-learning (Kostrikov, Nair and Levine, arXiv 2110.06169)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dualrl_plugins.core.checks import check_number
from dualrl_plugins.interfaces.objective import Batch, Networks, Objective, Rewards, Statistics
from dualrl_plugins.interfaces.solver import Losses
from dualrl_plugins.losses import expectile_loss, regression_loss


class IQL(Objective):
    """Implicit Q-learning: V is an upper expectile of Q over the data's actions, and π clones the best.

    The defaults are the paper's for locomotion.
    """

    @dataclass(frozen=True, kw_only=True)
    class Settings:
        expectile: float = 0.7
        """τ. At 0.5, V is the logging policy's value; near 1, that of the best logged actions."""
        inverse_temperature: float = 3.0
        """β: an action is cloned with the weight exp(β·advantage)."""
        max_weight: float = 100.0
        """The cap on that weight."""
        target_rate: float = 0.005
        """The share of the way that the critics' slow copies move in each update."""
        return_range: float = 1000.0
        """Rewards are scaled so that the episodes' returns span this."""

        def __post_init__(self) -> None:
            check_number("expectile", self.expectile, 0, 1, open_low=True)
            check_number("inverse_temperature", self.inverse_temperature)
            check_number("return_range", self.return_range, open_low=True)
            check_number("max_weight", self.max_weight, 1)
            check_number("target_rate", self.target_rate, 0, 1, open_low=True)

    needs = frozenset({"rewards", "next_features"})
    expectile: Tensor
    inverse_temperature: Tensor
    max_weight: Tensor
    target_rate: Tensor

    def setup(self, make: Networks) -> None:
        self.value, self.critics = make.value(normalise=False), make.critic(2, normalise=False)
        self.targets = make.target(self.critics)

    def units(self, rewards: Rewards) -> tuple[float, float]:
        return rewards.return_range / self.settings.return_range or rewards.size, 0.0

    def losses(
        self, batch: Batch, *, through_successors: bool, train_policy: bool
    ) -> tuple[Losses, Statistics]:
        with torch.no_grad():
            backups = batch.rewards + batch.discounts * self.value(batch.next_features)
            taken = self.targets(batch.features, batch.actions).amin(0)
        values = self.value(batch.features)
        value_loss = expectile_loss(taken - values, self.expectile)
        action_value_loss = regression_loss(self.critics(batch.features, batch.actions), backups).sum(0)

        weights = (self.inverse_temperature * (taken - values.detach())).exp().minimum(self.max_weight)
        policy = self.actor.forward(batch.features, batch.masks, allow_bfloat16=True)
        policy_loss = -(weights * policy.log_prob(batch.actions)).mean(-1)

        statistics = {"value": values, "value_loss": value_loss, "policy_loss": policy_loss}
        return Losses.of(value_loss + action_value_loss, auxiliary=policy_loss), statistics

    def after_step(self, statistics: Statistics) -> None:
        self.follow(self.targets, self.critics, self.target_rate)

    def values(self, features: Tensor, masks: Tensor | None) -> Tensor:
        return self.value(features)

    def action_values(self, features: Tensor, actions: Tensor) -> Tensor:
        return self.critics(features, actions).amin(0)
