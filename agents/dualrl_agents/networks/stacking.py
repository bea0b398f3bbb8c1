"""Several offline runs in one batch."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from dualrl_agents.networks.learner import NetworkLearner
from dualrl_plugins.solvers.stacking import StackedProblem

FREE_TO_DIFFER = {"learning_rate", "budget", "buffer_size", "reference_share"}


def learn_together[A](agents: Sequence[A], total_timesteps: int) -> Sequence[A]:
    """Have each agent learn offline what `learn(total_timesteps)` would teach it, in stacked updates.

    They may differ in seed, data and fractional settings. Where networks are small, or on a GPU, that is
    much faster than taking turns. No callback is called, and nothing is logged.
    """
    runs: Sequence[Any] = agents
    for agent in runs:
        check_stackable(agent)
        agent.learn(0, log_interval=None)
    stack = Stack(runs, total_timesteps)
    stack.learn_until(total_timesteps)
    for agent in runs:
        agent.learner.finish()
    return agents


def check_stackable(agent: Any) -> None:
    if not isinstance(getattr(agent, "learner", None), NetworkLearner) or agent.online:
        raise ValueError("Only agents that learn an objective on networks, offline, can be stacked.")
    if not agent.solver.stackable:
        raise ValueError(f"{type(agent.solver).__name__} would couple the runs, so they cannot be stacked.")


class Stack:
    """Takes agents from the timestep that they share towards `total_timesteps`, a stretch at a time."""

    def __init__(self, agents: Sequence[Any], total_timesteps: int) -> None:
        self.agents = agents
        for agent in agents:
            agent._total_timesteps = max(agent._total_timesteps, total_timesteps)
            agent.learner.prepare()
        first, *others = map(shape_of, agents)
        for own in others:
            if differing := sorted(name for name in first | own if first.get(name) != own.get(name)):
                raise ValueError(
                    f"Stacked agents may differ only in fractional settings, not in {', '.join(differing)}."
                )
        self._problem = StackedProblem([agent.learner.problem for agent in agents])

    def learn_until(self, timestep: int) -> None:
        """Afterwards each agent can act, log and be saved as if it had come this far alone."""
        problem, first = self._problem, self.agents[0]
        lead = problem.updates - first.num_timesteps
        schedule = [
            [
                agent.learner.learning_rates(1 - done / agent._total_timesteps, done + lead)
                for agent in self.agents
            ]
            for done in range(first.num_timesteps, timestep)
        ]
        start = problem.updates
        try:
            for rates in torch.tensor(schedule, device=first.device):
                problem.objective.progress.learning_rate.copy_(rates[:, :1])
                problem.objective.progress.policy_rate.copy_(rates[:, 1:])
                problem.update(first.solver)
            problem.check()
        finally:
            problem.hand_back()
            for agent in self.agents:
                agent.num_timesteps += problem.updates - start
                agent._n_updates += problem.updates - start
                agent.learner.knows_log = True


def shape_of(agent: Any) -> dict[str, Any]:
    """All that decides the shapes and the branches of an update."""
    objective, learner = agent.learner.objective, agent.learner
    settings = {field.name: getattr(agent.options, field.name) for field in dataclasses.fields(agent.options)}
    numbers = {name.rpartition(".")[2] for name, _ in objective.named_buffers()}
    shape = {
        name: bool(value) if name in numbers and isinstance(value, int | float) else value
        for name, value in settings.items()
        if name not in FREE_TO_DIFFER
    }
    parts = {"solver": type(agent.solver), "divergence": type(getattr(agent, "divergence", None))}
    sizes = [tensor.shape for tensor in objective.state_dict().values()]
    given = [field is None for field in learner.problem.feed.get(0)], type(learner.problem.feed)
    updates = learner.problem.updates, agent.num_timesteps
    return shape | parts | {"class": type(agent), "spaces": sizes, "data": given, "updates": updates}
