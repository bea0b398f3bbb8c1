"""IL-Q* on networks, alone or with supplementary data."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dualrl_plugins.dual.batches import Batch, Batches
from dualrl_plugins.dual.dual_v import DualVNetworks
from dualrl_plugins.dual.equations import Weighting
from dualrl_plugins.dual.networks import MOST_WEIGHT
from dualrl_plugins.dual.objective import Objective
from dualrl_plugins.policies import NeuralPolicy
from dualrl_plugins.replay import Replay, map_leaves
from dualrl_plugins.solvers.base import Losses

TEMPERATURE = 0.1
BLUR = 1.5  # in standard deviations of the observations


class ILQNetworks(DualVNetworks):
    """IL-Q* with Q written as V(s) + λ·log π(a|s), which is what the maximum over π makes it.

    That leaves one minimisation and no adversary. It also defines Q at actions that the expert never
    took, where a free Q is untrained and diverges.

    With `others`, each batch is half demonstrations. The reward is 1 on those and 0 on the rest, whose
    regression is the expert's share of the mixture, and Dual-V* maximises it (as ReCOIL does).
    """

    def __init__(
        self,
        objective: Objective,
        policy: NeuralPolicy,
        batches: Batches,
        generator: torch.Generator,
        others: Replay,
    ) -> None:
        super().__init__(objective, policy, batches, generator)
        self.others = Batches(others, policy, batches.size, objective.gamma)
        self._cloning = Weighting(objective.divergence, MOST_WEIGHT, signed=not objective.follows_flow)
        self._alpha, self._entropy = objective.alpha or 1.0, objective.entropy or TEMPERATURE

    def _build(self) -> None:
        super()._build()
        if self.trust < 1:
            self.expert_odds = self._action_critic("expert_odds", home=self.modules)
        self._likeness: Tensor | None = None  # of each row of the latest batch to the expert's

    def _reward_sizes(self) -> tuple[float, float, float]:
        return 0.0, 1.0, 1.0

    def _fitting_observations(self) -> Any:
        return max(self.batches.replay, self.others.replay, key=len).data.observations

    @property
    def alpha(self) -> float:
        return super().alpha if len(self.others.replay) else self._alpha

    def _action_values(self, features: Tensor, actions: Tensor, fast: bool = False) -> tuple[Tensor, Tensor]:
        values = self._values(features, fast)
        log_policy = self.actor.forward(features, fast=fast).log_prob(actions)
        return values, values + self._entropy / self.scalars.value_unit * log_policy

    @torch.no_grad()
    def action_values(self, observations: Any, actions: Tensor) -> Tensor:
        """Q(s, a), for raw observations and the env's actions."""
        taken = self._action_values(self.policy.features(observations), self.actor.from_env(actions))[1]
        return taken.double() * self.scalars.value_unit

    def _losses(self, batch: Batch, through_successors: bool) -> Losses:
        if len(self.others.replay):
            mixed, telling_apart = self._shared_reward(self._mixed(batch))
            current, following, auxiliary = super()._losses(mixed, through_successors)
            return Losses(current, following, auxiliary + telling_apart)
        features = self.policy.extract(batch.observations)
        successor = self._successor(batch, through_successors)
        values, taken = self._action_values(features, batch.actions, fast=True)
        backups, regression = successor.detach(), values.new_zeros(())
        if not self._cloning.is_linear:
            backups = self._backups(features, batch.actions)
            regression = functional.mse_loss(backups, successor.detach())
        with torch.no_grad():
            errors = backups - taken
            weights = self._cloning(errors * (self.scalars.value_unit / self._alpha))
            self._latest = (values.detach(), errors, weights)
        return Losses(*self._dual_losses(values, taken, successor, weights), regression)

    def _mixed(self, expert: Batch) -> Batch:
        scalars, gamma, half = self.scalars, self.objective.gamma, self.batches.size // 2
        others = self.others.get(scalars.seed + 1, scalars.updates, scalars.value_unit, growing=self.online)
        # An expert who ends the episode stays an expert afterwards. Without this, ending would never pay.
        pay = (1 + (gamma - expert.discounts) / (1 - gamma)) / scalars.value_unit
        parts = (expert._replace(rewards=pay, costs=None), others._replace(rewards=torch.zeros_like(pay)))
        return Batch(
            *(
                map_leaves(lambda a, b: torch.cat([a[:half], b[half:]]), *pair)
                for pair in zip(*parts, strict=True)
            )
        )

    def _shared_reward(self, batch: Batch) -> tuple[Batch, Tensor]:
        """`batch` with the expert's share in place of 1 and 0, and the loss that fits that share.

        In many dimensions B would learn the demonstrations by heart and pay for nothing else, so the
        share gets its own network, which sees them through noise.
        """
        if self.trust >= 1:
            return batch, batch.rewards.new_zeros(())
        features, is_expert = self.policy.extract(batch.observations).detach(), (batch.rewards > 0).float()
        noise = torch.randn(features.shape, generator=self.generator, device=features.device)
        odds = self.expert_odds(features + BLUR * (1 - self.trust) * noise, batch.actions, fast=True).view(-1)
        with torch.no_grad():
            share = self.expert_odds(features, batch.actions, fast=True).view(-1).sigmoid()
        self._likeness = torch.maximum(is_expert, share)
        rewards = batch.rewards + (share - is_expert) / self.scalars.value_unit
        return batch._replace(rewards=rewards), functional.binary_cross_entropy_with_logits(odds, is_expert)

    def _extraction_loss(self, features: Tensor, actions: Tensor, weights: Tensor, values: Tensor) -> Tensor:
        if self._likeness is not None:  # at low trust the weights are too even to keep poor data out
            weights = (1 + weights) * self._likeness
        return super()._extraction_loss(features, actions, weights, values)
