from typing import Any

import numpy as np

from dualrl_plugins import MDPBatch, Planner


class Mixture(Planner):
    """Conservative policy iteration: π = (1 - η)·q + η·greedy is within η of q in every state."""

    tabular = True

    def referential_update(self, dynamics: Any) -> None:
        policy = self.context.policy
        policy.table[:], action_values = MDPBatch.of(dynamics).optimise(policy.table, self.context.gamma)
        policy.state_values[:] = action_values.max(axis=1)

    def conservative_update(self, samples: Any, reference: Any, eta: float) -> None:
        samples, table, gamma = MDPBatch.of(samples), self.context.policy.table, self.context.gamma
        action_values = samples.action_values(samples.evaluate(table, gamma), gamma).mean(axis=0)
        greedy = np.eye(table.shape[1])[action_values.argmax(axis=1)]
        table += min(eta, 1) * (greedy - table)
