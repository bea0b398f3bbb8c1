from dataclasses import dataclass

import numpy as np

from dualrl_agents import Agent, Options
from dualrl_plugins import TabularPolicy


@dataclass(frozen=True, kw_only=True)
class QLearningOptions(Options):
    epsilon: float = 0.1


class QLearning(Agent):
    """Tabular Q-learning from replayed batches, online or offline. The policy is ε-greedy."""

    options_class = QLearningOptions

    def _setup_model(self) -> None:
        if not isinstance(self.policy, TabularPolicy):
            raise ValueError("QLearning needs TabularPolicy.")
        self.q = np.zeros(self.policy.table.shape)

    def _train(self) -> None:
        policy, batch = self.policy, self.replay.sample(self.batch_size, self.rng)
        pairs = policy.index(batch.observations), batch.actions.numpy() - policy.first_action
        ahead = self.q[policy.index(batch.next_observations)].max(axis=1) * ~batch.terminations.numpy()
        self.q[pairs] += 0.5 * (batch.rewards.numpy() + self.gamma * ahead - self.q[pairs])
        policy.state_values[:] = self.q.max(axis=1)
        best, epsilon = self.q == policy.state_values[:, None], self.options.epsilon
        policy.table[:] = (1 - epsilon) * best / best.sum(axis=1, keepdims=True) + epsilon / policy.n_actions

    def _state(self) -> dict:
        return {"q": self.q}

    def _restore(self, state: dict) -> None:
        self.q = state["q"]
