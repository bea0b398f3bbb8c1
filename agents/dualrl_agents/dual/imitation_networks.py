"""Runs Dual-Q* on demonstrations and other data, with their likeness to the demonstrations for a reward."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from dualrl_agents.networks.learner import NetworkLearner
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.data.replay import Replay, Transitions, as_tensors
from dualrl_plugins.interfaces.objective import Objective
from dualrl_plugins.objectives.lookalikes import lookalikes
from dualrl_plugins.objectives.recovered import ImitationRule, RecoveredReward
from dualrl_plugins.solvers.batches import Favoured

if TYPE_CHECKING:
    from dualrl_agents.dual.imitation import ILQ

UNPROVABLE = 1e6  # standard errors
SIFTING_BITS, FIRST_SIFTED = 3, 256  # its own rows are sifted four times for each doubling


class ImitationNetworks(NetworkLearner):
    """Learns from a replay of its own. `agent.replay` keeps what was collected, with the env's rewards."""

    agent: ILQ

    def __init__(self, agent: ILQ, objective: Objective, rule: ImitationRule) -> None:
        self._rule, self.reward = rule, RecoveredReward(agent.observation_space, rule).to(agent.device)
        self._alike = self._given_alike = torch.empty(0, dtype=torch.long, device=agent.device)
        self._sifted = 0
        paid = None if agent.dataset is None else self._paid(agent, agent.dataset, agent.supplementary)
        super().__init__(agent, objective, Replay(paid, agent.options.buffer_size, agent.device))
        self.scales.reward_bounds = 0.0, 1 / (1 - agent.gamma)  # the pay after an end is no stray

    def _paid(
        self, agent: ILQ, shown: Dataset, others: Dataset | None, *, refit: bool = True
    ) -> Dataset | None:
        """The rows that have actions, demonstrations first, with the recovered reward."""
        expert = as_tensors(Transitions.of(shown), agent.device)
        rest = as_tensors(None if others is None else Transitions.of(others), agent.device)
        if refit:
            self.reward.fit(expert, rest, agent.gamma)
        parts, alike = [], []
        if shown.actions is not None:
            parts.append(_with_rewards(shown, self.reward(expert)))
            alike.append(torch.ones_like(expert.terminations))
        if others is not None:
            parts.append(_with_rewards(others, self.reward(rest)))
            alike.append(
                lookalikes(
                    expert, rest, self.reward, agent.action_space, self._rule.min_likeness, agent.gamma
                )
            )
            if not others.n_episodes and not alike[-1].any():
                warnings.warn(
                    "The supplementary rows are not in the order in which they happened, so none of them "
                    "can be cloned as the expert's.",
                    stacklevel=2,
                )
        if not parts:
            return None
        self._alike = self._given_alike = torch.cat(alike).nonzero()[:, 0]
        return Dataset.concatenate(parts)

    def observe(self, transitions: Transitions) -> None:
        super().observe(self._add(transitions))

    def _add(self, transitions: Transitions) -> Transitions:
        self.batches.replay.add(paid := transitions._replace(rewards=self.rewards(transitions), costs=None))
        return paid

    @property
    def _return_ranks_policies(self) -> bool:
        """Every step pays, so where the expert heads for an end, a plain sum would favour dawdling."""
        return "endings" not in self.reward.learned

    def rewards(self, transitions: Transitions) -> np.ndarray:
        return self.reward(as_tensors(transitions, self.agent.device)).cpu().numpy()

    def prepare(self) -> None:
        """Demonstrations cannot test a reward that was fitted to them. With nothing else, they are cloned."""
        objective: Any = self.objective
        alone = not self.agent.online and self.agent.supplementary is None
        objective.significance.fill_(UNPROVABLE if alone else objective.settings.significance)
        self._sift_own_rows()
        super().prepare()

    def _sift_own_rows(self) -> None:
        """Stretches in which the agent kept to the expert's way show how that goes on from more states."""
        agent, replay = self.agent, self.batches.replay
        count = replay.n_added - replay.n_offline
        since = count % 2 ** max(min(count, agent.options.buffer_size).bit_length() - SIFTING_BITS, 0)
        if count < FIRST_SIFTED or count - since == self._sifted or agent.dataset is None:
            return
        self._sifted = count - since
        ages = torch.arange(since, len(replay) - replay.n_offline, device=agent.device).flip(0)
        slots = replay.slots_by_age(ages[(ages % agent.n_envs).argsort(stable=True)])  # env by env
        if len(slots):
            expert, least = as_tensors(Transitions.of(agent.dataset), agent.device), self._rule.min_likeness
            alike = lookalikes(
                expert, replay.take(slots), self.reward, agent.action_space, least, agent.gamma
            )
            self._alike = torch.cat([self._given_alike, slots[alike]])

    def _favoured(self) -> Favoured | None:
        count, rows = len(self._alike), len(self.batches.replay)
        if count in (0, rows):
            return None
        return Favoured(
            self._alike, min(self._rule.oversampling * count / rows, 0.5), self._rule.alike_weight
        )

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"reward": dict(self.reward.state_dict())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        agent = self.agent
        if agent.dataset is None or (state["supplied"] and agent.supplementary is None):
            self.reward.load_state_dict(state["reward"])  # the data that decided it is not all here
            paid = None if agent.dataset is None else self._paid(agent, agent.dataset, None, refit=False)
            self.batches.replay = Replay(paid, agent.options.buffer_size, agent.device)
        own = self.batches.replay
        if len(own) == own.n_offline and (collected := self.agent.replay.collected()):
            self._add(collected)


def _with_rewards(data: Dataset, rewards: torch.Tensor) -> Dataset:
    fields = Transitions.of(data)._replace(rewards=np.asarray(rewards.cpu()), costs=None)._asdict()
    return Dataset(**fields, initial_observations=data.initial_observations)
