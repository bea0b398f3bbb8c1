"""IL-Q* on networks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dualrl_plugins.interfaces.solver import Losses
from dualrl_plugins.losses import Weighting
from dualrl_plugins.objectives.dual_v import DualVNetworks
from dualrl_plugins.solvers.batches import Batch
from dualrl_plugins.solvers.network_problem import MAX_WEIGHT

TEMPERATURE = 0.1
MAX_DECAY, DECAY_ROWS = 1.0, 1000  # past that many rows, weight decay falls as a prior's share does


class ILQNetworks(DualVNetworks):
    """IL-Q* with Q written as V(s) + λ·log π(a|s), which is what the maximum over π makes it.

    That leaves one minimisation and no adversary. It also defines Q at actions that the expert never
    took, where a free Q is untrained and diverges.
    """

    def _build(self) -> None:
        super()._build()
        objective = self.objective
        self._cloning = Weighting(objective.divergence, MAX_WEIGHT, signed=not objective.follows_flow)
        self._alpha, self._entropy = objective.alpha or 1.0, objective.entropy or TEMPERATURE
        self._decaying: list[Tensor] = list(self.actor.parameters())

    def _reward_sizes(self) -> tuple[float, float, float]:
        return 0.0, 1.0, 1.0

    @property
    def alpha(self) -> float:
        return self._alpha

    def apply(self, gradients: Sequence[Tensor]) -> None:
        """A few discrete choices can be fitted exactly, slips included, unless π's weights decay."""
        super().apply(gradients)
        if self.discrete:
            decay = MAX_DECAY * min(DECAY_ROWS / self._count_rows(), 1)
            with torch.no_grad():
                torch._foreach_mul_(self._decaying, math.exp(-decay * self.learning_rate))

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
