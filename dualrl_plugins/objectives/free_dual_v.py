"""Dual-V* with one critic that it trusts."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dualrl_plugins.core.checks import check_count, check_number
from dualrl_plugins.interfaces.objective import Batch, Networks, Objective, Statistics
from dualrl_plugins.interfaces.solver import Losses
from dualrl_plugins.losses import Weighting, climb, dual_metrics, regression_loss
from dualrl_plugins.nn.actors import ContinuousActor
from dualrl_plugins.nn.multiplier import Multiplier
from dualrl_plugins.objectives.settings import MAX_WEIGHT, DivergenceSettings
from dualrl_plugins.objectives.values import successor_values, value_losses

ALPHA_RANGE = (1e-5, 10.0)
GREEDY = (4.0, 0.0, 0.0, 0.0)  # the ratios of a greedy choice among four equally logged actions


class FreeDualV(Objective):
    """α is the multiplier of a bound on E[f(w)], so the policy leaves the data's by a set amount."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(DivergenceSettings):
        telescope: bool | None = None
        extraction: str = "auto"
        divergence_share: float = 0.75
        alpha_rate: float = 0.005
        reach: float = 1.0
        policy_interval: int = 2

        def __post_init__(self) -> None:
            check_number("divergence_share", self.divergence_share, open_low=True)
            check_number("alpha_rate", self.alpha_rate, 0, 1, open_low=True)
            check_number("reach", self.reach, open_low=True)
            check_count("policy_interval", self.policy_interval)
            if self.extraction == "reverse_kl":
                raise ValueError(
                    'extraction="reverse_kl" needs a clone of the log, which only a tied agent has.'
                )

    needs, optional = frozenset({"rewards", "next_features"}), frozenset({"start_features"})
    alpha: Tensor
    divergence_share: Tensor
    alpha_rate: Tensor
    reach: Tensor

    def idle_settings(self) -> set[str]:
        idle = set() if self.settings.alpha is None else {"divergence_share", "alpha_rate"}
        return idle if self._climbs else idle | {"reach"}

    @property
    def _climbs(self) -> bool:
        return isinstance(self.actor, ContinuousActor) and self.settings.extraction == "auto"

    def setup(self, make: Networks) -> None:
        divergence = self.settings.divergence
        self.value, self.critics = make.value(), make.critic()
        self.weighting, self.multiplier = Weighting(divergence, MAX_WEIGHT), Multiplier(0.01, ALPHA_RANGE)
        self._greedy_divergence = float(divergence.penalty(torch.tensor(GREEDY)).mean())
        if self.settings.telescope is False:
            self.needs |= {"start_features"}

    def current_alpha(self) -> Tensor:
        return self.multiplier.value if self.settings.alpha is None else self.alpha / self.progress.value_unit

    def losses(
        self, batch: Batch, *, through_successors: bool, train_policy: bool
    ) -> tuple[Losses, Statistics]:
        successor, values = successor_values(self, batch, through_successors), self.value(batch.features)
        backups, alpha = self.critics(batch.features, batch.actions)[0], self.current_alpha()
        errors = (backups - values).detach()
        weights = self.weighting(errors / alpha)
        auxiliary = regression_loss(backups, batch.rewards + successor.detach())
        if train_policy:
            policy = self.actor.forward(batch.features, batch.masks, allow_bfloat16=True)
            fit = weights * policy.log_prob(batch.actions)
            if self._climbs:
                fit = fit + self._climb(batch.features.detach(), policy, alpha)
            auxiliary = auxiliary - fit.mean(-1)
        found = {
            "value": values,
            "successor": successor,
            "errors": errors,
            "weights": weights,
            "alpha": alpha,
        }
        return Losses(*value_losses(self, batch, values, successor, weights, 1.0), auxiliary), found

    def _climb(self, features: Tensor, policy: Any, alpha: Tensor) -> Tensor:
        """Moves the mean by σ²·slope/α, held to `reach` standard deviations."""
        width = policy.log_std.detach().exp()
        step = climb(self.critics.slopes(features, policy.mean()) * width, 1 / alpha, self.reach, 0 * alpha)
        return (step / width * policy.mean()).sum(-1) - policy.saturation()

    def after_step(self, statistics: Statistics) -> None:
        reached = self.settings.divergence.penalty(statistics["weights"]).mean(-1, keepdim=True)
        self.multiplier.ascend(
            reached / (self.divergence_share * self._greedy_divergence) - 1, self.alpha_rate
        )

    def metrics(self, statistics: Statistics) -> dict[str, Tensor]:
        return dual_metrics(statistics, self.settings.divergence, self.progress.value_unit)

    def values(self, features: Tensor, masks: Tensor | None) -> Tensor:
        return self.value(features)

    def action_values(self, features: Tensor, actions: Tensor) -> Tensor:
        return self.critics(features, actions)[0]
