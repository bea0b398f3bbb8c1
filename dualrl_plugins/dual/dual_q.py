"""Dual-Q* on networks."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from dualrl_plugins.dual.batches import Batch
from dualrl_plugins.dual.dual_v import MOST_WEIGHT
from dualrl_plugins.dual.equations import Estimates, Weighting, dual_losses, soft_value
from dualrl_plugins.dual.networks import NetworkProblem, H
from dualrl_plugins.nn.actors import Gaussian
from dualrl_plugins.solvers.base import Losses


class DualQNetworks(NetworkProblem):
    """Q minimises the objective and π maximises it."""

    def _build(self) -> None:
        self.action_value = self._action_critic("action_value")
        quadratic = not self.objective.follows_flow
        self.weighting = Weighting(self.objective.divergence, MOST_WEIGHT, signed=quadratic)
        self.backup = None if self.weighting.is_linear else self._action_critic("backup")
        self.scalars.alpha = self.scalars.entropy = 0.01

    def _soft_values(self, features: Tensor, fast: bool) -> tuple[Tensor, Tensor]:
        entropy = self.scalars.entropy
        if self.discrete:
            every = self.action_value.net.forward(features, fast=fast)
            log_policy = (every.detach() / max(entropy, 1e-12)).log_softmax(1)
            return soft_value(every, log_policy, self.objective.entropy and entropy or 0), every, log_policy
        policy = self.actor.forward(features, fast=fast)
        actions = _ascending(policy.sample(self.generator))
        return self.action_value(features, actions, fast=fast).squeeze(1) + entropy * _ascending(policy.entropy()), policy

    def _values(self, features: Tensor, fast: bool = False) -> Tensor:
        return self._soft_values(features, fast)[0]

    def _losses(self, batch: Batch, through_successors: bool) -> Losses:
        scalars, extract = self.scalars, self.policy.extract
        features = extract(batch.observations)
        successor = self._successor(batch, through_successors)
        if self.discrete:
            values, every, log_policy = self._soft_values(features, True)
            taken = every.gather(1, batch.actions[:, None]).squeeze(1)
            auxiliary = -(log_policy.exp() * self.actor.forward(features, fast=True).log_probabilities).sum(1).mean()
        else:
            values, policy = self._soft_values(features, True)
            taken = self.action_value(features, batch.actions, fast=True).squeeze(1)
            auxiliary = scalars.entropy * H.get("sat",0.01)*policy.raw_mean.square().mean()
        targets = backups = (batch.rewards + successor).detach()
        if self.backup is not None:
            backups = self.backup(features, batch.actions, fast=True).squeeze(1)
            auxiliary = auxiliary + functional.mse_loss(backups, targets)
        with torch.no_grad():
            weights = self.weighting((backups - taken) / scalars.alpha)
            self._latest = (values.detach(), targets - taken, weights)
            gap = float((values - taken).mean())
            if self.objective.alpha is None:
                scalars.alpha += 0.01*(max(H.get("c",0.1)*gap, H.get("amin",1e-4)) - scalars.alpha)
            if self.objective.entropy is None:
                if self.discrete: scalars.entropy = H.get("l",1)*scalars.alpha
                else: scalars.entropy = min(max(scalars.entropy*math.exp(-0.01*(float(policy.log_std.mean())-H.get("ls",-1.42))),1e-6),1)
        estimates = Estimates(values, taken, successor, self._start_term())
        return Losses(*dual_losses(estimates, weights, self._mass * scalars.alpha, follows_flow=self.objective.follows_flow), auxiliary)


def _ascending(x: Tensor) -> Tensor:
    """`x`, with its gradient reversed: π climbs the objective in the same pass in which Q descends it."""
    return 2 * x.detach() - x if x.requires_grad else x
