"""Dual-Q* on networks."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from dualrl_plugins.dual.batches import Batch
from dualrl_plugins.dual.equations import Weighting, soft_value
from dualrl_plugins.dual.networks import MOST_WEIGHT, ActionCritic, NetworkProblem, H
from dualrl_plugins.nn.actors import Gaussian
from dualrl_plugins.solvers.base import Losses

RATE = 0.01  # of α and λ
LEAST_ALPHA = 1e-4  # in value units
ALPHA_PER_GAIN = {"offline": 0.1, "online": 0.02}  # online, the env corrects what Q overrates
TARGET_RATE = 0.02
ENTROPY_RANGE = (1e-6, 1.0)


class DualQNetworks(NetworkProblem):
    """Q minimises the objective and π maximises it.

    For discrete actions the maximum is softmax(Q/λ), which the actor copies. For continuous ones the
    actor climbs the objective in the same backward pass in which Q descends it.
    """

    def _build(self) -> None:
        self.action_value = self._action_critic("action_value")
        self.weighting = Weighting(self.objective.divergence, MOST_WEIGHT, signed=True)
        unbiased = self.weighting.is_linear and not self.objective.follows_flow
        self.backup = None if unbiased else self._action_critic("backup")
        self.critics["target"] = target = copy.deepcopy(self.action_value.net).requires_grad_(False)
        self.target = replace(self.action_value, net=target)
        self._following = (list(target.parameters()), list(self.action_value.net.parameters()))

    def _softmax_values(self, every: Tensor, choosing: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """V and log π, from Q at every discrete action. A λ that was not asked for only smooths π."""
        log_policy = ((every if choosing is None else choosing).detach() / max(self.scalars.entropy, 1e-12)).log_softmax(1)
        bonus = 0.0 if self.objective.entropy is None else self.scalars.entropy
        return soft_value(every, log_policy, bonus), log_policy

    def _sampled_values(self, features: Tensor, critic: ActionCritic) -> tuple[Tensor, Gaussian]:
        """V and π, for continuous actions."""
        policy: Gaussian = self.actor.forward(features.detach(), fast=True)  # type: ignore[assignment]
        drawn = critic(features, _ascending(policy.sample(self.generator)), fast=True).view(-1)
        return drawn + self.scalars.entropy * _ascending(policy.entropy()), policy

    def _values(self, features: Tensor, fast: bool = False) -> Tensor:
        if self.discrete:
            return self._softmax_values(self.action_value.net.forward(features, fast=fast))[0]
        if fast:
            return self._sampled_values(features, self.action_value)[0]
        return self.action_value(features, self.actor.mode(features)).view(-1)  # a reading draws nothing

    def _target_values(self, features: Tensor) -> Tensor:
        """π picks from the latest Q and a slow copy scores the pick, so a chance overestimate is not kept."""
        if not self.discrete:
            return self._sampled_values(features, self.target)[0]
        scores = self.target.net.forward(features, fast=True)
        return self._softmax_values(scores, self.action_value.net.forward(features, fast=True) if H.get("dbl",1) else scores)[0]

    def apply(self, gradients: Sequence[Tensor]) -> None:
        super().apply(gradients)
        with torch.no_grad():
            torch._foreach_lerp_(*self._following, H.get("tau",TARGET_RATE))

    def _losses(self, batch: Batch, through_successors: bool) -> Losses:
        scalars, features = self.scalars, self.policy.extract(batch.observations)
        successor = self._successor(batch, through_successors)
        if self.discrete:
            every = self.action_value.net.forward(features, fast=True)
            values, log_policy = self._softmax_values(every)
            taken = every.gather(1, batch.actions[:, None]).view(-1)
            copied = self.actor.forward(features.detach(), fast=True)[0]
            auxiliary = (log_policy.exp() * copied).sum() / -len(taken)
        else:
            values, policy = self._sampled_values(features, self.action_value)
            taken = self.action_value(features, batch.actions, fast=True).view(-1)
            auxiliary = scalars.alpha * scalars.entropy * policy.saturation()
        targets = backups = batch.rewards + successor.detach()
        if self.backup is not None:
            backups = self.backup(features, batch.actions, fast=True).view(-1)
            auxiliary = auxiliary + functional.mse_loss(backups, targets)
        with torch.no_grad():
            errors = backups - taken
            weights = self.weighting(errors / scalars.alpha)
            self._latest = (values.detach(), errors, weights)
            losses_scale = scalars.alpha  # so that the Bellman error's gradient does not depend on α
            self._adapt(float((values - taken).mean()), None if self.discrete else policy)
        return Losses(*self._dual_losses(values, taken, successor, weights, losses_scale), auxiliary)

    def _adapt(self, gain: float, policy: Gaussian | None) -> None:
        """α follows the `gain` that Q credits π with over the data, so overrating π raises its own penalty."""
        scalars = self.scalars
        if self.objective.alpha is None:
            wanted = H.get("c",ALPHA_PER_GAIN["online" if self.online else "offline"]) * gain
            scalars.alpha += RATE * (max(wanted, LEAST_ALPHA) - scalars.alpha)
        if self.objective.entropy is None and policy is None:
            scalars.entropy = scalars.alpha
        elif self.objective.entropy is None and policy is not None:
            # An entropy of 0 (σ ≈ 0.24) explores, and pays nothing for staying alive or for ending.
            entropy = scalars.entropy * math.exp(-RATE * float(policy.entropy()[0]) / self.actor.size)
            scalars.entropy = min(max(entropy, ENTROPY_RANGE[0]), ENTROPY_RANGE[1])


def _ascending(x: Tensor) -> Tensor:
    """`x`, with its gradient reversed."""
    return 2 * x.detach() - x if x.requires_grad else x
