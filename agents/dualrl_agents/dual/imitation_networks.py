"""Runs IL-Q* on networks, with whatever other data there is."""

import warnings
from typing import TYPE_CHECKING

from dualrl_agents.dual.agents import LOOKALIKES
from dualrl_agents.networks.learner import NetworkLearner
from dualrl_plugins.data.replay import Replay, map_leaves
from dualrl_plugins.objectives.lookalikes import LookalikeRule, lookalikes, passes_close
from dualrl_plugins.objectives.mixed_imitation import MixedImitation
from dualrl_plugins.solvers.batches import Batches, MixedBatches

if TYPE_CHECKING:
    from dualrl_agents.dual.imitation import ILQ


class ImitationNetworks(NetworkLearner):
    """`agent.replay` holds the other data, so that online steps count as supplementary."""

    objective: MixedImitation

    def __init__(self, agent: ILQ, objective: MixedImitation, demonstrations: Replay) -> None:
        super().__init__(agent, objective, demonstrations)
        self._others, self._judged_rows = agent.replay, 0
        self._mixed = MixedBatches(
            self.batches, Batches(agent.replay, self.policy, objective, self.scales, agent.batch_size)
        )
        if not (len(demonstrations) and len(self._others)):
            return
        rule = LookalikeRule(**agent.options.given(*LOOKALIKES))
        if agent.options.mixing == "auto":
            # Where the other data is sparse, a reward would learn the demonstrations by heart.
            close = passes_close(demonstrations.data, self._others.data, self.policy, rule)
            agent.settle(mixing="mixture" if close else "lookalikes")
        if agent.options.mixing == "mixture":
            agent.options.refuse("min_likeness", "lookalike_ratio", because='where mixing is "mixture"')
        else:
            agent.settle(min_likeness=rule.min_likeness, lookalike_ratio=rule.lookalike_ratio)
            self._add_lookalikes(demonstrations, rule)

    def _add_lookalikes(self, demonstrations: Replay, rule: LookalikeRule) -> None:
        found = lookalikes(demonstrations.data, self._others.data, self.policy, rule, self.agent.gamma)
        alike = self._others.take(found)
        if len(alike.actions):
            demonstrations.add(map_leaves(lambda leaf: leaf.cpu().numpy(), alike))
        else:
            warnings.warn(
                "No stretch of the supplementary data goes on as the demonstrations do, so offline ILQ "
                "learns from them alone. Are its rows in the order in which they happened?",
                stacklevel=2,
            )

    def _replays(self) -> list[Replay]:
        return [self.batches.replay] + [self._others] * self.objective.mixes

    def prepare(self) -> None:
        objective, others = self.objective, self._others
        objective.mixes = len(others) > 0 and (self.agent.online or self.agent.options.mixing == "mixture")
        self.problem.feed = self._mixed if objective.mixes else self.batches
        if objective.mixes and len(others) >= 2 * self._judged_rows:
            # Without rewards, the only sign that ending is success is that the expert's episodes end sooner.
            expert, rest = (replay.data.terminations.float().mean() for replay in self._replays())
            objective.ending_pays.fill_(bool(expert > rest))
            self._judged_rows = len(others)
        super().prepare()
