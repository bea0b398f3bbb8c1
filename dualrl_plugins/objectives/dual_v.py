"""Dual-V* on networks."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from dualrl_plugins.interfaces.solver import Losses
from dualrl_plugins.losses import Weighting, log_weights
from dualrl_plugins.nn.actors import Gaussian, make_actor
from dualrl_plugins.solvers.batches import Batch
from dualrl_plugins.solvers.network_problem import MAX_WEIGHT, NetworkProblem

ALPHA_INTERVAL, ALPHA_RATE = 4, 0.02
ALPHA_RANGE = (1e-5, 10.0)  # in value units
MAX_CHOICES = 4  # continuous actions count as this many
BUDGET_SHARE = 0.6  # of the divergence of a greedy policy from a uniform choice of action
BINARY_BUDGET_SHARE = 0.25  # two actions tie so often that a larger share could only be spent on noise


class DualVNetworks(NetworkProblem):
    """V minimises the objective, with B regressed on r + γV(s'). π is extracted from the weights."""

    policy_interval = 2  # V does not depend on π, so π can learn at a slower pace

    def _build(self) -> None:
        self.critics["value"] = self.value = self._network()
        self.backup = self._action_critic("backup")
        self.weighting = Weighting(self.objective.divergence, MAX_WEIGHT)
        if self.objective.extraction == "reverse_kl":
            sizes = [self.policy.n_features, *self.policy.net_arch]
            self.modules["behaviour"] = make_actor(self.policy.action_space, sizes, self.policy.activation)
        choices = min(max(self.actor.size, 2), MAX_CHOICES) if self.discrete else MAX_CHOICES
        greedy = torch.tensor([choices] + [0.0] * (choices - 1))
        share = min(BUDGET_SHARE * self.trust, BINARY_BUDGET_SHARE if choices == 2 else math.inf)
        self.divergence_budget = share * float(self.objective.divergence.penalty(greedy).mean())

    def _values(self, features: Tensor, fast: bool = False) -> Tensor:
        return self.value.forward(features, fast=fast).view(-1)

    def _backups(self, features: Tensor, actions: Tensor, frozen: bool = False) -> Tensor:
        """B(s, a)."""
        return self.backup(features, actions, fast=True, frozen=frozen).view(-1)

    def _regress(self, batch: Batch, features: Tensor, successor: Tensor) -> tuple[Tensor, Tensor]:
        """B on the batch, and the loss that fits it."""
        backups = self._backups(features, batch.actions)
        return backups.detach(), functional.mse_loss(backups, batch.rewards + successor)

    def _losses(self, batch: Batch, through_successors: bool) -> Losses:
        features = self.policy.extract(batch.observations)
        successor = self._successor(batch, through_successors)
        values = self._values(features, fast=True)
        backups, auxiliary = self._regress(batch, features, successor.detach())
        baseline = values.detach()
        errors = backups - baseline
        weights = self.weighting(errors / self.scalars.alpha)
        self._latest = (baseline, errors, weights)
        if self.objective.alpha is None and self.scalars.updates % ALPHA_INTERVAL == 0:
            self._adapt_alpha(weights)
        if self.scalars.updates % self.policy_interval == 0:
            auxiliary = auxiliary + self._extraction_loss(features, batch.actions, weights, baseline)
        return Losses(*self._dual_losses(values, values, successor, weights), auxiliary)

    def _adapt_alpha(self, weights: Tensor) -> None:
        """α is the multiplier of the constraint E[f(w)] ≤ budget, which is free of the reward's scale."""
        reached = float(self.objective.divergence.penalty(weights).mean())
        alpha = self.scalars.alpha * math.exp(ALPHA_RATE * min(reached / self.divergence_budget - 1, 1))
        self.scalars.alpha = min(max(alpha, ALPHA_RANGE[0]), ALPHA_RANGE[1])

    def _extraction_loss(self, features: Tensor, actions: Tensor, weights: Tensor, values: Tensor) -> Tensor:
        if self.objective.extraction == "reverse_kl":
            return self._reverse_kl(features, actions, values)
        policy = self.actor.forward(features, fast=True)
        loss = policy.log_prob(actions) @ (weights * -self._mass)
        if self.objective.extraction == "cloning":
            return loss
        # Cloning averages the good actions that it has seen. B's slope says where better ones lie.
        if isinstance(policy, Gaussian):
            choice, loss = policy.raw_mean.tanh(), loss + policy.saturation()
            # The climb moves the mean by σ²·slope, which is held to one standard deviation or less.
            spread = policy.log_std.detach().exp() * (self.batches.size / min(self.trust, 1))
            choice.register_hook(
                lambda slope: slope / (slope * spread).norm(dim=1, keepdim=True).clamp(min=1)
            )
        else:
            choice = policy.log_probabilities.exp()
        return loss - self._backups(features.detach(), choice, frozen=True).mean() / self.scalars.alpha

    def _reverse_kl(self, features: Tensor, actions: Tensor, values: Tensor) -> Tensor:
        """KL(π ‖ μ·w), and the loss that clones the behaviour policy μ."""
        behaviour = self.modules["behaviour"](features, fast=True)
        policy, fixed = (
            self.actor.forward(features, fast=True),
            type(behaviour)(*(x.detach() for x in behaviour)),
        )
        if isinstance(policy, Gaussian):
            drawn = policy.sample(self.generator)
            y = (self._backups(features.detach(), drawn, frozen=True) - values) / self.scalars.alpha
            score = fixed.log_prob(drawn) + log_weights(y, self.weighting) - policy.saturation()
        else:
            with torch.no_grad():
                every = [self._backups(features, torch.full_like(actions, a)) for a in range(self.actor.size)]
                y = (torch.stack(every, 1) - values[:, None]) / self.scalars.alpha
            score = (
                policy.log_probabilities.exp() * (fixed.log_probabilities + log_weights(y, self.weighting))
            ).sum(1)
        return -(score + policy.entropy() + behaviour.log_prob(actions)).mean()


class PlainDualV(DualVNetworks):
    """Dual-V* on rewards alone. Budgets and imitation are less steady with these settings."""

    momentum = 0.5  # V chases B and B chases V: with more, they overshoot each other and swing
    whitens = True
    policy_interval = 4
