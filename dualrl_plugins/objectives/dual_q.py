"""Dual-Q* on networks."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from dualrl_plugins.interfaces.solver import Losses
from dualrl_plugins.losses import Weighting, soft_value
from dualrl_plugins.nn.actors import ContinuousActor, Gaussian
from dualrl_plugins.solvers.batches import Batch
from dualrl_plugins.solvers.network_problem import MAX_WEIGHT, TRUST_RANGE, ActionCritic, NetworkProblem

ALPHA_RATE = 0.01
MIN_ALPHA = 1e-4  # in value units
# Online, the env corrects what Q overrates. A discrete π jumps with Q, and only α holds it near the data.
ALPHA_PER_GAIN = {
    "continuous": {"online": 0.02, "dense": 0.1, "sparse": 0.1},
    "discrete": {"online": 1.0, "dense": 0.1, "sparse": 8.0},
}
TARGET_RATE = 0.1
WIDE_UPDATES = 2000  # online, π starts wide, or Q never sees the actions that it has ruled out
LOG_STD = -1.4
SATURATION_WEIGHT = 0.01
ANCHOR = 4.0


class DualQNetworks(NetworkProblem):
    """Q minimises the objective and π maximises it.

    For discrete actions the maximum is softmax(Q/λ), which the actor copies. For continuous ones the
    actor climbs the objective in the same backward pass in which Q descends it.
    """

    def _build(self) -> None:
        self.action_value = self._action_critic("action_value")
        self.weighting = Weighting(self.objective.divergence, MAX_WEIGHT, signed=True)
        unbiased = self.weighting.is_linear and not self.objective.follows_flow
        self.backup = None if unbiased else self._action_critic("backup")
        self.critics["target"] = target = copy.deepcopy(self.action_value.net).requires_grad_(False)
        self.target = replace(self.action_value, net=target)
        self._following = (tuple(target.parameters()), tuple(self.action_value.net.parameters()))

    @property
    def peak_learning_rate(self) -> float:
        """Offline, a discrete Q takes the maximum of its own noise, which a lower rate keeps small."""
        return super().peak_learning_rate * (0.4 if self.discrete and not self.online else 1)

    def _softmax_values(self, every: Tensor, choosing: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """V and log π, from Q at every discrete action. A λ that was not asked for only smooths π."""
        log_policy = (
            (every if choosing is None else choosing).detach() / max(self.scalars.entropy, 1e-12)
        ).log_softmax(1)
        bonus = 0.0 if self.objective.entropy is None else self.scalars.entropy
        return soft_value(every, log_policy, bonus), log_policy

    def _sampled_values(self, features: Tensor, critic: ActionCritic) -> tuple[Tensor, Gaussian]:
        """V and π, for continuous actions."""
        policy: Gaussian = self.actor.forward(features.detach(), fast=True)  # type: ignore[assignment]
        if self.objective.entropy is None:  # σ then follows a schedule, which is steadier than adapting λ
            policy = policy._replace(log_std=policy.log_std.detach())
        actions = _ascending(policy.sample(self.generator))
        if self._anchor and actions.requires_grad:  # only the slope's direction counts against the anchor
            actions.register_hook(lambda slope: functional.normalize(slope, eps=1e-20) / len(slope))
        values = critic(features, actions, fast=True).view(-1)
        if self.scalars.entropy:
            values = values + self.scalars.entropy * _ascending(policy.entropy())
        return values, policy

    @property
    def _anchor(self) -> float:
        """The pull of π's mean towards the data's actions. It can stray by at most the inverse of this."""
        return 0.0 if self.online else ANCHOR * max(1 / self.trust - 1, 0)

    def _restraint(self, policy: Gaussian, actions: Tensor) -> Tensor:
        if self._anchor:
            straying = (policy.raw_mean.tanh() - actions).square().sum(1).mean()
            return self._anchor / 2 * straying + policy.saturation()
        return SATURATION_WEIGHT * self.scalars.alpha * policy.saturation()

    def _values(self, features: Tensor, fast: bool = False) -> Tensor:
        if self.discrete:
            return self._softmax_values(self.action_value.net.forward(features, fast=fast))[0]
        if fast:
            return self._sampled_values(features, self.action_value)[0]
        return self.action_value(features, self.actor.mode(features)).view(-1)  # a reading draws nothing

    def _target_values(self, features: Tensor) -> Tensor:
        """Online, a slow copy of Q scores π's picks. Otherwise early values swamp the actions' effects."""
        if not self.online:
            return super()._target_values(features)
        if not self.discrete:
            return self._sampled_values(features, self.target)[0]
        scores = self.target.net.forward(features, fast=True)
        return self._softmax_values(scores, self.action_value.net.forward(features, fast=True))[0]

    def apply(self, gradients: Sequence[Tensor]) -> None:
        super().apply(gradients)
        with torch.no_grad():
            torch._foreach_lerp_(*self._following, TARGET_RATE if self.online else 1.0)
            if self.objective.entropy is None and isinstance(self.actor, ContinuousActor):
                self.actor.log_std.fill_(
                    LOG_STD + self.online * math.exp(-self.scalars.updates / WIDE_UPDATES)
                )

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
            auxiliary = self._restraint(policy, batch.actions)
        targets = backups = batch.rewards + successor.detach()
        if self.backup is not None:
            backups = self.backup(features, batch.actions, fast=True).view(-1)
            auxiliary = auxiliary + functional.mse_loss(backups, targets)
        with torch.no_grad():
            errors = backups - taken
            weights = self.weighting(errors / scalars.alpha)
            self._latest = (values.detach(), errors, weights)
            losses_scale = scalars.alpha  # so that the Bellman error's gradient does not depend on α
            self._adapt(float((values - taken).mean()))
        return Losses(*self._dual_losses(values, taken, successor, weights, losses_scale), auxiliary)

    def _adapt(self, gain: float) -> None:
        """α follows the `gain` that Q credits π with over the data, so overrating π raises the penalty."""
        scalars = self.scalars
        if self.objective.alpha is None:
            data = "online" if self.online else "sparse" if self.trust < TRUST_RANGE[1] else "dense"
            wanted = ALPHA_PER_GAIN["discrete" if self.discrete else "continuous"][data] * gain
            scalars.alpha += ALPHA_RATE * (max(wanted, MIN_ALPHA) - scalars.alpha)
        if self.objective.entropy is None and self.discrete:
            scalars.entropy = scalars.alpha


def _ascending(x: Tensor) -> Tensor:
    """`x`, with its gradient reversed."""
    return 2 * x.detach() - x if x.requires_grad else x
