"""Dual-Q* on a log."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dualrl_plugins.core.checks import check_number
from dualrl_plugins.interfaces.objective import Batch, Networks, Statistics
from dualrl_plugins.interfaces.solver import Losses
from dualrl_plugins.nn.distributions import Distribution
from dualrl_plugins.objectives.settings import EvidenceSettings
from dualrl_plugins.objectives.tied import TiedToLog

SMOOTHING = 0.5  # of π's spread: enough to blur a critic's narrow peaks


class DualQ(TiedToLog):
    """Dual-Q* with the minimum over Q taken in closed form, Q = B - α·f'(π/μ).

    What is left for π is to maximise E_π[B] - α·D_f(π ‖ μ). B backs up π's own value, so that each of its
    improvements builds on the last.
    """

    @dataclass(frozen=True, kw_only=True)
    class Settings(EvidenceSettings):
        entropy: float = 0.0
        target_rate: float = 0.05

        def __post_init__(self) -> None:
            super().__post_init__()
            check_number("target_rate", self.target_rate, 0, 1, open_low=True)

    needs = TiedToLog.needs | {"next_noise"}
    entropy: Tensor
    target_rate: Tensor

    def setup(self, make: Networks) -> None:
        super().setup(make)
        self.targets = make.target(self.critics)

    def losses(
        self, batch: Batch, *, through_successors: bool, train_policy: bool
    ) -> tuple[Losses, Statistics]:
        with torch.no_grad():
            policy = self.actor.forward(batch.next_features, batch.next_masks, allow_bfloat16=True)
        with torch.set_grad_enabled(through_successors):
            critics = self.critics if through_successors else self.targets
            following = critics(batch.next_features, policy.choice(SMOOTHING * batch.next_noise)).mean(0)
            if self.settings.entropy:
                following = following + self.entropy / self.progress.value_unit * policy.entropy()
            else:  # under the best possible return, errors cannot feed on themselves
                following = following.minimum(self.progress.max_value)
            successor = batch.discounts * following
        reading, regression, statistics = self.fit(batch, successor, None, train_policy)
        errors = (batch.rewards + successor - statistics["backup"]).detach()
        losses = Losses.of(
            regression, 2 * len(reading.taken) * (errors * successor).mean(-1), reading.policy_loss
        )
        return losses, statistics | {"value": following.detach()}

    def entropy_bonus(self, policy: Distribution, alpha: Tensor) -> Tensor | float:
        return (
            self.entropy / self.progress.value_unit / alpha * policy.entropy()
            if self.settings.entropy
            else 0.0
        )

    def after_step(self, statistics: Statistics) -> None:
        super().after_step(statistics)
        self.follow(self.targets, self.critics, self.target_rate)

    def values(self, features: Tensor, masks: Tensor | None) -> Tensor:
        return self.action_values(features, self.actor(features, masks).mean())
