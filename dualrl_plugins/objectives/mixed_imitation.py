"""Imitation on networks from demonstrations and data of any quality (after ReCOIL, arXiv 2302.08560)."""

import torch
from torch import Tensor

from dualrl_plugins.interfaces.objective import Batch, Networks, Objective, Statistics, Wrapper
from dualrl_plugins.interfaces.solver import Losses
from dualrl_plugins.objectives.free_dual_v import FreeDualV
from dualrl_plugins.objectives.ilq import ILQ


class MixedImitation(Wrapper):
    """Dual-V* on batches whose first half is demonstrations, which pay 1, and whose second pays 0.

    The regressed reward is then the expert's share of the mixture. Until `mixes` is set, batches are
    demonstrations alone, and the objective is IL-Q*'s. The two share V and π.
    """

    inner: ILQ
    ending_pays: Tensor

    def __init__(self, cloning: ILQ, mixture: FreeDualV) -> None:
        super().__init__(cloning)
        self.mixture, self.mixes = mixture, False
        self.register_buffer("ending_pays", torch.zeros(1, 1), persistent=False)

    def setup(self, make: Networks) -> None:
        super().setup(make)
        self.mixture.setup(make)
        self.mixture.value, self.policy_interval = self.inner.value, self.mixture.policy_interval
        self.needs |= self.mixture.needs - {"rewards"}

    @property
    def _active(self) -> Objective:
        return self.mixture if self.mixes else self.inner

    def losses(
        self, batch: Batch, *, through_successors: bool, train_policy: bool
    ) -> tuple[Losses, Statistics]:
        if self.mixes:
            gamma, size = self.progress.gamma, batch.discounts.shape[-1]
            demonstrated = torch.arange(size, device=batch.discounts.device) < size // 2
            # An expert who succeeds stays an expert afterwards. Without this, ending would never pay.
            pay = 1 + self.ending_pays * (gamma - batch.discounts) / (1 - gamma)
            batch = batch._replace(rewards=demonstrated * pay / self.progress.value_unit)
        return self._active.losses(batch, through_successors=through_successors, train_policy=train_policy)

    def after_step(self, statistics: Statistics) -> None:
        if self.mixes:
            self.mixture.after_step(statistics)
        self.inner.after_step(statistics)

    def metrics(self, statistics: Statistics) -> dict[str, Tensor]:
        return self.inner.metrics(statistics)

    def current_alpha(self) -> Tensor:
        return (self.mixture if self.mixes else self.inner).current_alpha()
