from dataclasses import dataclass

import torch
from torch import Tensor

from dualrl_plugins import Batch, Losses, Networks, Objective


class Filtered(Objective):
    """Values the log's own policy, and clones only the actions that did about as well as its average."""

    @dataclass(frozen=True, kw_only=True)
    class Settings:
        tolerance: float = 0.01
        """How far below the average an action may be, in the env's reward units."""

    needs = frozenset({"rewards", "next_features"})
    tolerance: Tensor

    def setup(self, make: Networks) -> None:
        self.value, self.critic = make.value(), make.critic()

    def losses(self, batch: Batch, **_: bool) -> tuple[Losses, dict[str, Tensor]]:
        values, taken = self.value(batch.features), self.critic(batch.features, batch.actions)[0]
        with torch.no_grad():
            backups = batch.rewards + batch.discounts * self.value(batch.next_features)
            kept = taken > values - self.tolerance / self.progress.value_unit
        errors = (values - backups) ** 2 + (taken - backups) ** 2
        cloning = -kept.float() * self.actor(batch.features, batch.masks).log_prob(batch.actions)
        return Losses.of(errors.mean(-1), auxiliary=cloning.mean(-1)), {"value": values, "kept": kept}

    def values(self, features: Tensor, masks: Tensor | None) -> Tensor:
        return self.value(features)
