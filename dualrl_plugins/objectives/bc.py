"""Behavioural cloning."""

from dualrl_plugins.interfaces.objective import Batch, Objective, Statistics
from dualrl_plugins.interfaces.solver import Losses


class BC(Objective):
    """Behavioural cloning: max_π E[log π(a|s)]. It reads no rewards."""

    def losses(
        self, batch: Batch, *, through_successors: bool, train_policy: bool
    ) -> tuple[Losses, Statistics]:
        policy = self.actor.forward(batch.features, batch.masks, allow_bfloat16=True)
        loss = -policy.log_prob(batch.actions).mean(-1)
        return Losses.of(auxiliary=loss), {"policy_loss": loss}
