"""Runs a dual objective on networks: warms up, explores, and follows the learning-rate schedule."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from dualrl_plugins.core.schedules import Schedule
from dualrl_plugins.data.replay import Transitions, as_tensors, map_leaves
from dualrl_plugins.solvers.network_problem import NetworkProblem

if TYPE_CHECKING:
    from dualrl_agents.dual.agents import DualAgent

MAX_STARTS = 4096


class NetworkLearner:
    def __init__(self, agent: DualAgent, problem: NetworkProblem) -> None:
        self.agent, self.problem, self.policy = agent, problem, problem.policy
        rate = agent.options.learning_rate
        self._rate = None if rate is None else Schedule("learning_rate", rate)
        self._owed = 0.0  # updates
        if agent.dataset is not None and problem.objective.needs_starts:
            starts = agent.start_observations()
            problem.starts = None if starts is None else as_tensors(starts, agent.device)
            if starts is None and problem.objective.budgets:
                raise ValueError(
                    "A budget needs start states. Give the dataset initial_observations, or pass env."
                )

    @property
    def coverage(self) -> dict[str, float]:
        raise ValueError(
            "Coverage is counted for TabularPolicy. For networks, see estimate_return().coverage."
        )

    def explore(self, observations: Any) -> np.ndarray:
        agent = self.agent
        # A policy turns greedy early, and then never tries the actions that would correct its critic.
        share = max(0.5 - 2.5 * (1 - agent._current_progress_remaining), 0.02)
        if self.problem.scalars.updates and agent.rng.random() >= share:
            return self.policy.act(observations, agent.rng)
        return agent.random_actions()

    def observe(self, transitions: Transitions) -> None:
        pass

    def observe_starts(self, observations: Any) -> None:
        if self.problem.objective.needs_starts:
            new, old = as_tensors(observations, self.agent.device), self.problem.starts
            joined = new if old is None else map_leaves(lambda *rows: torch.cat(rows)[-MAX_STARTS:], old, new)
            self.problem.starts = joined

    def train(self) -> bool:
        agent, problem = self.agent, self.problem
        problem.online = agent.online
        if problem.online:
            if len(agent.replay) < max(agent.options.learning_starts, 1):
                return False
            self._owed += agent.n_envs * (agent.options.gradient_steps or 1) / (agent.options.train_freq or 1)
        else:
            self._owed = 1
        progress = agent._current_progress_remaining
        # Decay settles the final policy, which is the one that the user gets.
        decayed = problem.peak_learning_rate * math.sin(progress * math.pi / 2) ** 2
        problem.learning_rate = decayed if self._rate is None else self._rate(progress)
        problem.fit_scales()
        while self._owed >= 1:
            self._owed -= 1
            agent.solver.step(problem)
            agent._n_updates += 1
        return False

    def finish(self) -> None:
        self.problem.finish()

    def publish(self) -> None:
        pass

    def values(self, observations: Any) -> np.ndarray:
        return self.problem.values(self.policy.tensors(observations)).cpu().numpy()

    def metrics(self) -> dict[str, float]:
        return self.problem.metrics()

    def state_dict(self) -> dict[str, Any]:
        return {"problem": self.problem.state_dict(), "owed": self._owed, "starts": self.problem.starts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.problem.load_state_dict(state["problem"])
        self._owed = state["owed"]
        dataset = self.agent.dataset
        if state["starts"] is not None and (dataset is None or dataset.start_observations() is None):
            self.problem.starts = map_leaves(lambda leaf: leaf.to(self.agent.device), state["starts"])
