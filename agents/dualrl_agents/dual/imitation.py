"""IL-Q*: imitation as regularised cloning."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.type_aliases import GymEnv

from dualrl_agents.dual.agents import DualAgent
from dualrl_agents.dual.tables import TableLearner
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.dual.batches import Batches
from dualrl_plugins.dual.imitation import ILQNetworks
from dualrl_plugins.dual.networks import NetworkProblem
from dualrl_plugins.dual.tables import DualQTables
from dualrl_plugins.policies import as_batch
from dualrl_plugins.replay import Replay, Transitions
from dualrl_plugins.spaces import Indexer
from dualrl_plugins.tabular.empirical import Counts, EmpiricalModel
from dualrl_plugins.tabular.iteration import optimise
from dualrl_plugins.tabular.mdp import TabularMDP


class ILQ(DualAgent):
    """IL-Q*: Dual-Q* on the demonstrations in `dataset`, with α = 1. It never reads a reward.

    `supplementary` is data of any quality, which shows the way back to what the expert does. With
    `online=True`, the agent gathers such data itself.
    """

    def __init__(
        self, policy: str, env: GymEnv | str | None = None, *, supplementary: Dataset | None = None, **settings: Any
    ) -> None:
        self.supplementary = supplementary
        super().__init__(policy, env, **settings)

    def _check_fit(self, tabular: bool) -> None:
        super()._check_fit(tabular)
        if self.options.budgets or self.options.alpha == 0 or (self.options.entropy == 0 and not tabular):
            raise ValueError("ILQ takes no budget, and needs alpha above 0. Networks need entropy above 0 too.")
        if self.options.telescope is False:
            raise ValueError("ILQ always telescopes the start term: the true one would pay for staying alive.")
        if self.supplementary is not None:
            if not isinstance(self.supplementary, Dataset):
                raise ValueError(f"supplementary must be a Dataset, not {self.supplementary!r}.")
            env = self.env if self.has_env else None
            self.supplementary = self.supplementary.for_env(env, self.observation_space, self.action_space)
        others = [] if self.supplementary is None else [self.supplementary]
        if self.dataset is not None and (others or self.online):
            if any(data.next_observations is None for data in (self.dataset, *others)):
                raise ValueError("To use other data beside demonstrations, both need next observations.")

    def _needed_fields(self) -> list[str]:
        return []

    def _setup_learn(self, *arguments: Any) -> Any:  # type: ignore[override]
        if self.dataset is None:
            raise ValueError("ILQ learns from demonstrations. Pass them as dataset=.")
        return super()._setup_learn(*arguments)

    def _table_learner(self) -> TableLearner:
        objective = self._objective()
        return ImitationTables(self, DualQTables(replace(objective, alpha=objective.alpha or 1.0), self.policy))

    def _network_problem(self) -> NetworkProblem:
        demonstrations = Batches(self.replay, self.policy, self.batch_size, self.gamma)
        self.replay = Replay(self.supplementary, self.options.buffer_size, self.device)  # gets the online steps
        return ILQNetworks(self._objective(), self.policy, demonstrations, self.generator, self.replay)

    def reward(self, observation: Any, action: Any, next_observation: Any, terminated: Any = False) -> np.ndarray:
        """The reward under which the expert is optimal, Q(s, a) - γV(s'), for one step or a batch."""
        self._publish()
        (observations, single), following = (as_batch(one, self.observation_space) for one in (observation, next_observation))
        actions = np.reshape(action, (-1, *(self.action_space.shape or ())))
        learner = self.learner
        if isinstance(learner, ImitationTables):
            rewards = learner.rewards()[self.policy.index(observations), Indexer(self.action_space)(actions)]
        else:
            problem: Any = learner.problem
            taken = problem.action_values(self.policy.tensors(observations), torch.as_tensor(actions, device=self.device))
            rewards = taken.cpu().numpy() - self.gamma * np.logical_not(terminated) * learner.values(following[0])
        return rewards[0 if single else slice(None)]


class ImitationTables(TableLearner):
    """Solves IL-Q* where the expert has been. Any other step pays -1, so other data leads back there."""

    def __init__(self, agent: ILQ, problem: DualQTables) -> None:
        super().__init__(agent, problem)
        if agent.supplementary is not None:
            self._count(Transitions.of(agent.supplementary), self._collected)
        self._supplied = agent.supplementary is not None

    def _count(self, rows: Transitions, counts: Counts) -> None:
        """In place of rewards, other data counts the steps that end where a demonstration ended."""
        goals = None if counts is self._given else rows.terminations & self._is_goal(rows.next_observations)
        counts.add(rows._replace(rewards=goals), self.policy)

    def _is_goal(self, observations: Any) -> np.ndarray:
        demonstrations: Any = self.agent.dataset
        endings = demonstrations.next_observations[demonstrations.terminations]
        return np.isin(self.policy.index(observations), self.policy.index(endings))

    def _model(self, counts: Counts) -> EmpiricalModel:
        model = EmpiricalModel(self._given, self.agent.gamma)
        model.make_flow_consistent(self.agent.gamma)
        return model

    def publish(self) -> None:
        if not self._unpublished:
            return
        super().publish()
        counts, gamma = self._counts(), self.agent.gamma
        away = ~self._given.visits.any(axis=1)
        if not away.any():
            return
        chances, goals = counts.means()
        chances, goals, worst = chances[away.repeat(self.policy.n_actions)], goals[away], -1 / (1 - gamma)
        # An episode that ends elsewhere than the expert's never gets back. Nor does an untried action.
        lost = (1 - chances.sum(axis=1)).reshape(goals.shape) - goals
        rejoining = (chances[:, ~away] @ self._progress()).reshape(goals.shape)
        values, table, _ = optimise(chances[:, away], -1 + gamma * (lost * worst + rejoining), gamma, ends=True)
        hopeful = values > 0.999 * worst
        self.policy.table[np.flatnonzero(away)[hopeful]] = table[hopeful]
        self.policy.state_values[away] = values

    def _progress(self) -> np.ndarray:
        """Half the steps left from each expert state, negated, so that it pays to rejoin further along."""
        model = self.problem.model
        steps = TabularMDP(model.mdp.transitions, np.ones(model.seen.shape), model.mdp.initial, model.mdp.terminations)
        return -0.5 * steps.evaluate(self.policy.table[model.states], self.agent.gamma)

    def rewards(self) -> np.ndarray:
        """(S, A). On the expert's pairs, what makes the learned values and policy soft-optimal."""
        model, policy = self.problem.model, self.policy
        values = policy.state_values[model.states]
        taken = values[:, None] + self.problem.entropy * np.log(policy.table[model.states].clip(min=1e-9))
        rewards = np.full(policy.table.shape, -1.0)
        rewards[model.states] = np.where(model.seen, taken - model.mdp.action_values(values, self.agent.gamma), -1)
        return rewards

    def load_state_dict(self, state: dict[str, Any]) -> None:
        supplied = self._collected
        super().load_state_dict(state)
        if self._supplied and (supplied.visits > self._collected.visits).any():  # the saved counts lack it
            self._collected += supplied
            self._unpublished = True
