"""Dual-V* on networks."""

import torch
from torch import Tensor
from torch.nn import functional

from dualrl_plugins.dual.batches import Batch
from dualrl_plugins.dual.equations import Estimates, Weighting, dual_losses
from dualrl_plugins.dual.networks import NetworkProblem, H
from dualrl_plugins.nn.actors import make_actor
from dualrl_plugins.solvers.base import Losses

MOST_WEIGHT = 100.0
ALPHA_INTERVAL, ALPHA_RATE = 4, 0.02


class DualVNetworks(NetworkProblem):
    """V minimises the objective, with B regressed on r + γV(s'). π is extracted from the weights."""

    def _build(self) -> None:
        self.value, self.backup = self._critic("value"), self._action_critic("backup")
        self.weighting = Weighting(self.objective.divergence, MOST_WEIGHT)
        if self.objective.extraction == "reverse_kl":
            sizes = [self.policy.n_features, *self.policy.net_arch]
            self.modules["behaviour"] = make_actor(self.policy.action_space, sizes, self.policy.activation)
        # The divergence of a policy that keeps one of `choices` equally likely actions, times a margin.
        choices = min(self.actor.size, 4) if self.discrete else H.get("ch",4)
        greedy = torch.zeros(choices).index_fill(0, torch.tensor(0), choices)
        self.divergence_budget = H.get("frac",0.6) * float(self.objective.divergence.penalty(greedy).mean())

    def _values(self, features: Tensor, fast: bool = False) -> Tensor:
        return self.value.forward(features, fast=fast).squeeze(1)

    def _losses(self, batch: Batch, through_successors: bool) -> Losses:
        features = self.policy.extract(batch.observations)
        successor = self._successor(batch, through_successors)
        values = self._values(features, fast=True)
        backups = self.backup(features, batch.actions, fast=True).squeeze(1)
        if H.get("duel"): backups = values.detach() + H["duel"]*backups
        with torch.no_grad():
            targets = batch.rewards + successor
            weights = self.weighting((backups - values) / self.scalars.alpha)
            self._latest = (values.detach(), targets - backups, weights)
            self._adapt_alpha(weights)
        estimates = Estimates(values, values, successor, self._start_term())
        regression = functional.mse_loss(backups, targets)
        if H.get("sharp"): weights_ = weights**H["sharp"]
        else: weights_ = weights
        extraction = self._extraction_loss(features, batch.actions, weights_, values.detach())
        return Losses(*dual_losses(estimates, weights, self._mass, follows_flow=self.objective.follows_flow), regression + extraction)

    def _adapt_alpha(self, weights: Tensor) -> None:
        """α is the multiplier of the constraint E[f(w)] ≤ budget, which is free of the reward's scale."""
        if self.objective.alpha is None and self.scalars.updates % ALPHA_INTERVAL == 0:
            reached = float(self.objective.divergence.penalty(weights).mean())
            self._nudge_alpha(ALPHA_RATE * min(reached / self.divergence_budget - 1, 1))

    def _extraction_loss(self, features: Tensor, actions: Tensor, weights: Tensor, values: Tensor) -> Tensor:
        policy = self.actor.forward(features, fast=True)
        if H.get("dpg") and not self.discrete:
            q = self.backup(features, policy.raw_mean.tanh(), fast=True, frozen=True).mean()*H.get("duel",1)
            return policy.log_prob(actions) @ (weights / -len(weights)) - H["dpg"]*q/self.scalars.alpha
        return policy.log_prob(actions) @ (weights / -len(weights))
