"""ReBRAC (Tarasov, Kurenkov, Nikulin and Kolesnikov, arXiv 2305.09836)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dualrl_plugins.core.checks import check_count, check_number
from dualrl_plugins.interfaces.objective import Batch, Networks, Objective, Statistics
from dualrl_plugins.interfaces.solver import Losses
from dualrl_plugins.losses import regression_loss


class ReBRAC(Objective):
    """TD3 with layer norm in its critics, and a penalty on leaving the data in both the actor and the target.

    The paper tunes both penalties for each dataset, from 0.001 to 0.1 or so. With discrete actions, which it
    does not cover, the penalty is the cross-entropy.
    """

    @dataclass(frozen=True, kw_only=True)
    class Settings:
        actor_penalty: float = 0.02
        """β₁, the weight of the distance from the data's action, against Q over its mean size."""
        critic_penalty: float = 0.01
        """β₂, what the target pays for each unit of distance from the next action, in reward units."""
        target_noise: float = 0.2
        """The standard deviation of the noise on the target's actions, cut off at `noise_limit`."""
        noise_limit: float = 0.5
        target_rate: float = 0.005
        """The share of the way that the slow copies move in each of the policy's updates."""
        policy_interval: int = 2
        """The critics' updates for each of the policy's."""

        def __post_init__(self) -> None:
            for name in ("actor_penalty", "critic_penalty", "target_noise", "noise_limit"):
                check_number(name, getattr(self, name))
            check_number("target_rate", self.target_rate, 0, 1, open_low=True)
            check_count("policy_interval", self.policy_interval)

    needs = frozenset({"rewards", "next_features", "next_actions", "next_noise"})
    actor_penalty: Tensor
    critic_penalty: Tensor
    target_noise: Tensor
    noise_limit: Tensor
    target_rate: Tensor

    def setup(self, make: Networks) -> None:
        self.critics = make.critic(2)
        self.targets, self.target_policy = make.target(self.critics), make.target(self.actor)

    def losses(
        self, batch: Batch, *, through_successors: bool, train_policy: bool
    ) -> tuple[Losses, Statistics]:
        with torch.no_grad():
            limit = self.noise_limit[..., None]
            noise = (self.target_noise[..., None] * batch.next_noise).clamp(-limit, limit)
            following = self.target_policy.forward(batch.next_features, batch.next_masks, allow_bfloat16=True)
            following = following.shifted(noise)
            penalty = self.critic_penalty / self.progress.value_unit * batch.continues
            later = self.targets(batch.next_features, following.mean()).amin(0)
            backups = batch.rewards + batch.discounts * (
                later - penalty * following.distance(batch.next_actions)
            )
        taken = self.critics(batch.features, batch.actions)
        critic_loss = regression_loss(taken, backups).sum(0)
        if not train_policy:
            return Losses.of(critic_loss), {"value": taken[0]}

        policy = self.actor.forward(batch.features, batch.masks, allow_bfloat16=True)
        chosen = self.critics(batch.features.detach(), policy.mean(), frozen=True).amin(0)
        size = chosen.detach().abs().mean(-1, keepdim=True).clamp(min=1e-6)
        policy_loss = (self.actor_penalty * policy.distance(batch.actions) - chosen / size).mean(-1)
        return Losses.of(critic_loss, auxiliary=policy_loss), {"value": taken[0], "policy_loss": policy_loss}

    def after_step(self, statistics: Statistics) -> None:
        if "policy_loss" in statistics:
            self.follow(self.targets, self.critics, self.target_rate)
            self.follow(self.target_policy, self.actor, self.target_rate)

    def values(self, features: Tensor, masks: Tensor | None) -> Tensor:
        return self.action_values(features, self.actor(features, masks).mean())

    def action_values(self, features: Tensor, actions: Tensor) -> Tensor:
        return self.critics(features, actions).amin(0)
