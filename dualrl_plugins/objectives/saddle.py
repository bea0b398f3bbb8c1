"""Dual-Q* as a saddle point, for an agent that an env can correct."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dualrl_plugins.core.checks import check_number
from dualrl_plugins.interfaces.objective import Batch, Networks, Objective, Statistics
from dualrl_plugins.interfaces.solver import Losses
from dualrl_plugins.losses import Estimates, Weighting, dual_losses, dual_metrics, regression_loss
from dualrl_plugins.nn.critics import Critic
from dualrl_plugins.nn.distributions import Categorical
from dualrl_plugins.objectives.settings import MAX_WEIGHT, DivergenceSettings

MIN_ALPHA, SATURATION_WEIGHT = 1e-4, 0.01


@dataclass(frozen=True, kw_only=True)
class SaddleSettings(DivergenceSettings):
    entropy: float | None = None
    telescope: bool | None = None
    alpha_share: float = 0.02
    alpha_rate: float = 0.01
    target_rate: float = 0.1

    def __post_init__(self) -> None:
        check_number("alpha_share", self.alpha_share, open_low=True)
        check_number("alpha_rate", self.alpha_rate, 0, 1, open_low=True)
        check_number("target_rate", self.target_rate, 0, 1, open_low=True)


class Saddle(Objective):
    """max_π min_Q (1 - γ)·E_d0[V] + α·E_dO[f*((B - Q)/α)], with V = E_π[Q - λ log π]."""

    needs = frozenset({"rewards", "next_features", "noise", "next_noise"})
    optional = frozenset({"start_features"})
    alpha: Tensor
    entropy: Tensor
    alpha_share: Tensor
    alpha_rate: Tensor
    target_rate: Tensor
    adapted_alpha: Tensor

    def idle_settings(self) -> set[str]:
        return set() if self.settings.alpha is None else {"alpha_share", "alpha_rate"}

    def setup(self, make: Networks) -> None:
        self.critics = make.critic()
        self.weighting = Weighting(self.settings.divergence, MAX_WEIGHT, signed=True)
        unbiased = self.weighting.is_linear and not self.progress.follows_flow
        self.backup, self.targets = None if unbiased else make.critic(), make.target(self.critics)
        self.register_buffer("adapted_alpha", torch.full((1, 1), 0.01))
        if self.settings.telescope is False:
            self.needs |= {"start_features"}

    def current_alpha(self) -> Tensor:
        return (
            self.adapted_alpha.clone()
            if self.settings.alpha is None
            else self.alpha / self.progress.value_unit
        )

    def _temperature(self) -> Tensor | float:
        return self.entropy / self.progress.value_unit if self.settings.entropy else 0.0

    def _soft_values(self, critic: Critic, features: Tensor, masks: Tensor | None, noise: Tensor) -> Tensor:
        """V, with π's actions valued by `critic`."""
        raise NotImplementedError

    def _current(self, batch: Batch, alpha: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """V(s), Q(s, a), and what the actor minimises beside the objective."""
        raise NotImplementedError

    def losses(
        self, batch: Batch, *, through_successors: bool, train_policy: bool
    ) -> tuple[Losses, Statistics]:
        progress, alpha = self.progress, self.current_alpha()
        with torch.set_grad_enabled(through_successors):
            # A slow copy of Q scores π's picks. Otherwise early values swamp the actions' effects.
            critic = self.critics if through_successors else self.targets
            following = self._soft_values(critic, batch.next_features, batch.next_masks, batch.next_noise)
            if not (through_successors or self.settings.entropy):
                following = following.minimum(progress.max_value)
            successor = batch.discounts * following
        values, taken, auxiliary = self._current(batch, alpha)
        targets = backups = batch.rewards + successor.detach()
        if self.backup is not None:
            backups = self.backup(batch.features, batch.actions)[0]
            auxiliary = auxiliary + regression_loss(backups, targets)
        errors, start = (backups - taken).detach(), None
        weights = self.weighting(errors / alpha)
        if self.settings.telescope is False and batch.start_features is not None:
            start = (1 - progress.gamma) * self._soft_values(
                self.critics, batch.start_features, None, batch.noise
            ).mean(-1)
        # Scaled by α, so that the Bellman error's gradient does not depend on it.
        estimates, mass = Estimates(values, taken, successor, start), alpha / values.shape[-1]
        losses = Losses(*dual_losses(estimates, weights, mass, follows_flow=progress.follows_flow), auxiliary)
        found = {
            "value": values,
            "taken": taken,
            "successor": successor,
            "errors": errors,
            "weights": weights,
        }
        return losses, found | {"alpha": alpha}

    def after_step(self, statistics: Statistics) -> None:
        """α follows the gain that Q credits π with over the data, so overrating π raises the penalty."""
        self.follow(self.targets, self.critics, self.target_rate)
        gain = (statistics["value"] - statistics["taken"]).mean(-1, keepdim=True)
        self.adapted_alpha.lerp_((self.alpha_share * gain).clamp(min=MIN_ALPHA), self.alpha_rate)

    def metrics(self, statistics: Statistics) -> dict[str, Tensor]:
        return dual_metrics(statistics, self.settings.divergence, self.progress.value_unit)

    def action_values(self, features: Tensor, actions: Tensor) -> Tensor:
        return self.critics(features, actions)[0]


class DiscreteSaddle(Saddle):
    """The maximum over π is softmax(Q/λ), which the actor copies. An automatic λ only smooths π."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(SaddleSettings):
        alpha_share: float = 1.0  # π jumps with Q, and only α holds it near the data

    critics: Any

    def _best(self, every: Tensor, masks: Tensor | None) -> Categorical:
        temperature = (
            self.current_alpha() if self.settings.entropy is None else self.entropy / self.progress.value_unit
        )
        every = every.detach()
        logits = (every - every.amax(-1, keepdim=True)) / temperature[..., None].clamp(min=1e-6)
        return Categorical.of(logits, self.critics.sizes, masks)

    def _worth(self, every: Tensor, best: Categorical) -> Tensor:
        worth = (every * best.mean()).sum(-1)
        return worth + self._temperature() * best.entropy() if self.settings.entropy else worth

    def _soft_values(
        self, critic: Any, features: Tensor, masks: Tensor | None, noise: Tensor | None
    ) -> Tensor:
        every = self.critics.every(features)[0]
        return self._worth(
            every if critic is self.critics else critic.every(features)[0], self._best(every, masks)
        )

    def _current(self, batch: Batch, alpha: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        every = self.critics.every(batch.features)[0]
        best = self._best(every, batch.masks)
        copied: Any = self.actor.forward(batch.features.detach(), batch.masks, allow_bfloat16=True)
        return self._worth(every, best), self.critics.choose(every, batch.actions), best.kl(copied).mean(-1)

    def values(self, features: Tensor, masks: Tensor | None) -> Tensor:
        return self._soft_values(self.critics, features, masks, None)


class ContinuousSaddle(Saddle):
    """The actor climbs the objective in the same backward pass in which Q descends it."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(SaddleSettings):
        noise: float = 0.25
        wide_updates: float = 2000.0

        def __post_init__(self) -> None:
            super().__post_init__()
            check_number("wide_updates", self.wide_updates, open_low=True)
            check_number("noise", self.noise, 0, 1, open_low=True)

    actor: Any
    noise: Tensor
    wide_updates: Tensor

    def idle_settings(self) -> set[str]:
        return super().idle_settings() | (
            set() if self.settings.entropy is None else {"noise", "wide_updates"}
        )

    def _climbed(self, critic: Critic, features: Tensor, noise: Tensor) -> tuple[Tensor, Any]:
        policy = self.actor.forward(features.detach(), allow_bfloat16=True)
        if self.settings.entropy is None:  # σ then follows a schedule, which is steadier than adapting λ
            policy.log_std = policy.log_std.detach()
        values = critic(features, reverse_gradient(policy.choice(noise)))[0]
        if self.settings.entropy:
            values = values + self._temperature() * reverse_gradient(policy.entropy())
        return values, policy

    def _soft_values(self, critic: Critic, features: Tensor, masks: Tensor | None, noise: Tensor) -> Tensor:
        return self._climbed(critic, features, noise)[0]

    def _current(self, batch: Batch, alpha: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        values, policy = self._climbed(self.critics, batch.features, batch.noise)
        restraint = SATURATION_WEIGHT * (alpha * policy.saturation()).mean(-1)
        return values, self.critics(batch.features, batch.actions)[0], restraint

    def after_step(self, statistics: Statistics) -> None:
        super().after_step(statistics)
        if self.settings.entropy is None:  # π starts wide, or Q never sees the actions that it has ruled out
            widening = self.progress.online * (self.progress.updates / -self.wide_updates).exp()
            self.actor.log_std.copy_(self.noise.log() + widening)

    def values(self, features: Tensor, masks: Tensor | None) -> Tensor:
        return self.action_values(features, self.actor.mode(features))


def reverse_gradient(x: Tensor) -> Tensor:
    return 2 * x.detach() - x if x.requires_grad else x
