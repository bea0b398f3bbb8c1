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

    def _reward_sizes(self) -> tuple[float, float, float]:
        return 0.0, 1.0, 1.0

    def _fitting_observations(self) -> Any:
        replay = (
            self.others.replay if len(self.others.replay) > len(self.batches.replay) else self.batches.replay
        )
        return replay.data.observations

    @property
    def alpha(self) -> float:
        return super().alpha if len(self.others.replay) else self._alpha

    def _action_values(self, features: Tensor, actions: Tensor, fast: bool = False) -> tuple[Tensor, Tensor]:
        values, log_policy = (
            self._values(features, fast),
            self.actor.forward(features, fast=fast).log_prob(actions),
        )
        return values, values + self._entropy / self.scalars.value_unit * log_policy

    @torch.no_grad()
    def action_values(self, observations: Any, actions: Tensor) -> Tensor:
        """Q(s, a), for raw observations and the env's actions."""
        taken = self._action_values(self.policy.features(observations), self.actor.from_env(actions))[1]
        return taken.double() * self.scalars.value_unit

    def _losses(self, batch: Batch, through_successors: bool) -> Losses:
        if len(self.others.replay):
            return super()._losses(self._mixed(batch), through_successors)
        features = self.policy.extract(batch.observations)
        successor = self._successor(batch, through_successors)
        values, taken = self._action_values(features, batch.actions, fast=True)
        backups, regression = successor.detach(), values.new_zeros(())
        if not self._cloning.is_linear:
            backups = self.backup(features, batch.actions, fast=True).squeeze(1)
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
