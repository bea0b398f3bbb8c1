"""Imitation on networks from demonstrations and data of any quality (after ReCOIL, arXiv 2302.08560)."""

import warnings
from typing import Any

import torch

from dualrl_plugins.data.replay import Replay, Transitions, map_leaves
from dualrl_plugins.interfaces.dual_settings import DualSettings
from dualrl_plugins.interfaces.solver import Losses
from dualrl_plugins.nn.policies import NeuralPolicy
from dualrl_plugins.objectives.dual_v import DualVNetworks
from dualrl_plugins.objectives.imitation import ILQNetworks
from dualrl_plugins.objectives.lookalikes import lookalikes
from dualrl_plugins.solvers.batches import Batch, Batches


def ending_is_success(expert: Transitions, others: Transitions) -> bool:
    """Without rewards, the only sign is that the expert's episodes end sooner than the others'."""
    return bool(expert.terminations.float().mean() > others.terminations.float().mean())


class MixedImitation(ILQNetworks):
    """Dual-V* on batches that are half demonstrations, which pay 1, and half `others`, which pay 0.

    The regressed reward is then the expert's share of the mixture. In many dimensions B would learn the
    demonstrations by heart and pay for nothing else, so offline there the `lookalikes` among the others
    join the demonstrations, and the objective is IL-Q*'s. So it is while there are no others.
    """

    def __init__(
        self,
        objective: DualSettings,
        policy: NeuralPolicy,
        batches: Batches,
        generator: torch.Generator,
        others: Replay,
    ) -> None:
        super().__init__(objective, policy, batches, generator)
        self.others = Batches(others, policy, batches.size, objective.gamma)
        self._judged_rows, self._ending_pays = 0, False
        if len(others) and self.trust < 1:
            alike = others.take(lookalikes(batches.replay.data, others.data, policy))
            if len(alike.actions):
                batches.replay.add(map_leaves(lambda leaf: leaf.cpu().numpy(), alike))
            else:
                warnings.warn(
                    "No stretch of the supplementary data goes on as the demonstrations do, so offline ILQ "
                    "learns from them alone. Are its rows in the order in which they happened?",
                    stacklevel=2,
                )

    @property
    def _mixes(self) -> bool:
        return len(self.others.replay) > 0 and (self.online or self.trust >= 1)

    def _count_rows(self) -> int:
        return super()._count_rows() + self.others.replay.n_added

    def _fitting_observations(self) -> Any:
        replays = [self.batches.replay] + [self.others.replay] * self._mixes
        return max(replays, key=len).data.observations

    @property
    def alpha(self) -> float:
        return super(ILQNetworks, self).alpha if self._mixes else super().alpha

    def _losses(self, batch: Batch, through_successors: bool) -> Losses:
        if self._mixes:
            return DualVNetworks._losses(self, self._mixed(batch), through_successors)
        return super()._losses(batch, through_successors)

    def _mixed(self, expert: Batch) -> Batch:
        scalars, gamma, half = self.scalars, self.objective.gamma, self.batches.size // 2
        if len(self.others.replay) >= 2 * self._judged_rows:
            self._ending_pays = ending_is_success(self.batches.replay.data, self.others.replay.data)
            self._judged_rows = len(self.others.replay)
        others = self.others.get(scalars.seed + 1, scalars.updates, scalars.value_unit, growing=self.online)
        # An expert who succeeds stays an expert afterwards. Without this, ending would never pay.
        pay = (1 + self._ending_pays * (gamma - expert.discounts) / (1 - gamma)) / scalars.value_unit
        parts = expert._replace(rewards=pay, costs=None), others._replace(rewards=torch.zeros_like(pay))
        pairs = zip(*parts, strict=True)
        return Batch(*(map_leaves(lambda a, b: torch.cat([a[:half], b[half:]]), *pair) for pair in pairs))
