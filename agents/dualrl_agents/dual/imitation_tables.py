"""IL-Q* on tables, and the way back to the expert's states."""

from typing import TYPE_CHECKING, Any

import numpy as np

from dualrl_agents.dual.table_learner import TableLearner
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.data.replay import Transitions
from dualrl_plugins.nn.tabular_policy import TabularPolicy
from dualrl_plugins.solvers.table_problem import DualQTables
from dualrl_plugins.tabular.counts import Counts
from dualrl_plugins.tabular.empirical import EmpiricalModel
from dualrl_plugins.tabular.iteration import optimise
from dualrl_plugins.tabular.mdp import TabularMDP

if TYPE_CHECKING:
    from dualrl_agents.dual.imitation import ILQ

EXPERT_STEP = 0.5  # of the cost of any other step


def with_likeliest_actions(shown: Dataset, others: Any, policy: TabularPolicy) -> Dataset:
    """Each step of `shown` with the action that most often makes it in `others`. The rest are left out."""
    counts = Counts.empty(policy.n_states, policy.n_actions, 0)
    before, after = policy.index(others.observations), policy.index(others.next_observations)
    counts.add(before, policy.columns(others.actions), None, after, np.zeros(len(others), bool), None)
    pairs = policy.index(shown.observations)[:, None] * policy.n_actions + np.arange(policy.n_actions)
    reached = policy.index(shown.next_observations).repeat(policy.n_actions)
    chances = counts.means()[0][pairs.ravel(), reached].reshape(pairs.shape)
    if not (known := chances.any(axis=1)).any():
        raise ValueError("No step of the demonstrations occurs in the supplementary data.")
    rows = Transitions.of(shown)._replace(actions=policy.actions[chances.argmax(axis=1)]).rows(known)
    spaces = {"observation_space": shown.observation_space, "action_space": shown.action_space}
    return Dataset(**rows._asdict(), initial_observations=shown.start_observations(), **spaces)


class ImitationTables(TableLearner):
    """Solves IL-Q* where the expert has been. Any other step pays -1, so other data leads back there.

    The objective fixes values only up to a potential. The one chosen charges each of the expert's steps,
    so that values rise along its path, and it pays to rejoin further along.
    """

    def __init__(self, agent: ILQ, problem: DualQTables) -> None:
        super().__init__(agent, problem)
        if agent.supplementary is not None:
            self._count(Transitions.of(agent.supplementary), self._collected)
        self._supplied = agent.supplementary is not None

    def _count(self, rows: Transitions, counts: Counts) -> None:
        """In place of rewards, other data counts the steps that end where a demonstration ended."""
        goals = None if counts is self._given else rows.terminations & self._is_goal(rows.next_observations)
        super()._count(rows._replace(rewards=goals), counts)

    def _is_goal(self, observations: Any) -> np.ndarray:
        demonstrations: Any = self.agent.dataset
        endings = demonstrations.next_observations[demonstrations.terminations]
        return np.isin(self.policy.index(observations), self.policy.index(endings))

    def _model(self, counts: Counts) -> EmpiricalModel:
        model = EmpiricalModel(self._given, self.agent.gamma)
        model.make_flow_consistent()
        return model

    def publish(self) -> None:
        if not self._unpublished:
            return
        super().publish()
        counts, gamma, progress = self._counts(), self.agent.gamma, self._progress()
        self.policy.state_values[self.problem.model.states] += progress
        away = ~self._given.visits.any(axis=1)
        if not away.any():
            return
        chances, goals = counts.means()
        chances, goals, worst = chances[away.repeat(self.policy.n_actions)], goals[away], -1 / (1 - gamma)
        # An episode that ends elsewhere than the expert's never gets back. Nor does an untried action.
        lost = (1 - chances.sum(axis=1)).reshape(goals.shape) - goals
        rejoining = (chances[:, ~away] @ progress).reshape(goals.shape)
        values, table, _ = optimise(
            chances[:, away], -1 + gamma * (lost * worst + rejoining), gamma, ends=True
        )
        hopeful = values > 0.999 * worst
        self.policy.table[np.flatnonzero(away)[hopeful]] = table[hopeful]
        self.policy.state_values[away] = values

    def _progress(self) -> np.ndarray:
        """The potential of each expert state."""
        model = self.problem.model
        steps = TabularMDP(
            model.mdp.transitions, np.ones(model.seen.shape), model.mdp.initial, model.mdp.terminations
        )
        return -EXPERT_STEP * steps.evaluate(self.policy.table[model.states], self.agent.gamma)

    def rewards(self) -> np.ndarray:
        """(S, A). On the expert's pairs, what makes the learned values and policy soft-optimal."""
        model, policy = self.problem.model, self.policy
        values = policy.state_values[model.states]
        taken = values[:, None] + self.problem.entropy * np.log(policy.table[model.states].clip(min=1e-9))
        rewards = np.full(policy.table.shape, -1.0)
        leaving = -1 + values[:, None].clip(max=0)  # so that no short cut beats the expert
        rewards[model.states] = np.where(
            model.seen, taken - model.mdp.action_values(values, self.agent.gamma), leaving
        )
        return rewards

    def action_values(self, observations: Any, actions: Any) -> np.ndarray:
        """The backups of the recovered reward."""
        self.publish()
        rewards, values = self.rewards(), self.policy.state_values
        backups = rewards + self.agent.gamma * (self._counts().means()[0] @ values).reshape(rewards.shape)
        backups[self._counts().visits == 0] = -1 / (1 - self.agent.gamma)
        return backups[self.policy.index(observations), self.policy.columns(actions)]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        supplied = self._collected
        super().load_state_dict(state)
        if self._supplied and (supplied.visits > self._collected.visits).any():  # the saved counts lack it
            self._collected += supplied
            self._unpublished = True
