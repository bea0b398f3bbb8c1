"""Several offline runs in one batch."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from dualrl_agents.networks.learner import NetworkLearner
from dualrl_plugins.solvers.network_problem import NetworkProblem
from dualrl_plugins.solvers.stacking import StackedProblem

FREE_TO_DIFFER = {"learning_rate", "budget", "buffer_size", "reference_share"}
MAX_STACKED_WORK = 5e6  # weights times rows. A stack of larger runs outgrows a processor's cache


def learn_together[A](agents: Sequence[A], total_timesteps: int) -> Sequence[A]:
    """Have each agent learn offline what `learn(total_timesteps)` would teach it, in stacked updates.

    They may differ in seed, data and fractional settings. On a processor, all but small networks take turns
    instead, which is faster there. No callback is called, and nothing is logged.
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


def takes_turns(agent: Any) -> bool:
    """Whether runs like this one are faster one after another."""
    weights = sum(weight.numel() for weight in agent.learner.problem.modules.parameters())
    return agent.device.type == "cpu" and agent.batch_size * weights > MAX_STACKED_WORK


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
        problems = [agent.learner.problem for agent in agents]
        self._problem = None if takes_turns(agents[0]) else StackedProblem(problems)

    def learn_until(self, timestep: int) -> None:
        """Afterwards each agent can act, log and be saved as if it had come this far alone."""
        if self._problem is None:
            for agent in self.agents:
                _learn(agent.learner.problem, [agent], timestep)
            return
        try:
            _learn(self._problem, self.agents, timestep)
        finally:
            self._problem.hand_back()


def _learn(problem: NetworkProblem, agents: Sequence[Any], timestep: int) -> None:
    first, start, progress = agents[0], problem.updates, problem.objective.progress
    lead = start - first.num_timesteps
    schedule = [
        [agent.learner.learning_rates(1 - done / agent._total_timesteps, done + lead) for agent in agents]
        for done in range(first.num_timesteps, timestep)
    ]
    rates = torch.tensor(schedule, device=first.device).view(-1, len(agents), 2)
    try:
        for rate, policy_rate in zip(*rates.split(1, 2), strict=True):
            progress.learning_rate.copy_(rate)
            progress.policy_rate.copy_(policy_rate)
            problem.update(first.solver)
        problem.check()
    finally:
        for agent in agents:
            agent.num_timesteps += problem.updates - start
            agent._n_updates += problem.updates - start
            agent.learner.knows_log, agent.learner.fallback = True, None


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
    updates = None if takes_turns(agent) else (learner.problem.updates, agent.num_timesteps)
    return shape | parts | {"class": type(agent), "spaces": sizes, "data": given, "updates": updates}
