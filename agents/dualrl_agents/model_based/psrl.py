"""Posterior sampling for reinforcement learning."""

from dualrl_agents.model_based.agent import ModelBasedAgent


class PSRL(ModelBasedAgent):
    """Posterior sampling: the policy is the best one for a single draw from the posterior."""

    def _plan(self) -> None:
        self.planner.referential_update(self.model.sample(1, self.rng))
