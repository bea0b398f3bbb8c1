"""Updates replayed from CUDA graphs. Small networks are otherwise bound by the launching of kernels."""

from typing import TYPE_CHECKING

import torch

from dualrl_plugins.interfaces.objective import Batch, Statistics
from dualrl_plugins.interfaces.solver import DualSolver
from dualrl_plugins.nn.guard import LastGood

if TYPE_CHECKING:
    from dualrl_plugins.solvers.network_problem import NetworkProblem


class Graphs:
    """One graph for each kind of update. Each reads its batch from tensors of its own."""

    def __init__(self, problem: NetworkProblem) -> None:
        self._problem = problem
        self._recorded: dict[tuple, tuple[torch.cuda.CUDAGraph, Batch, Statistics]] = {}

    def replay(self, solver: DualSolver, batch: Batch) -> None:
        problem = self._problem
        kind = (
            problem.trains_policy,
            problem.objective.progress.online,
            id(problem.feed),
            *(field is None for field in batch),
        )
        if kind not in self._recorded:
            self._recorded[kind] = self._record(solver, batch)
        graph, held, statistics = self._recorded[kind]
        for room, field in zip(held, batch, strict=True):
            if room is not None:
                room.copy_(field)
        graph.replay()
        problem.statistics = statistics or problem.statistics
        problem.updates += 1

    def _record(self, solver: DualSolver, batch: Batch) -> tuple[torch.cuda.CUDAGraph, Batch, Statistics]:
        problem, graph, stream = self._problem, torch.cuda.CUDAGraph(), torch.cuda.Stream()
        before, updates, earlier = (
            LastGood(problem.optimiser, tensors=problem.state()),
            problem.updates,
            problem.statistics,
        )
        held = problem.held_batch = Batch(*(None if field is None else field.clone() for field in batch))
        try:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):  # a rehearsal, in which libraries allocate what they need
                problem.statistics = {}
                solver.step(problem)
            torch.cuda.current_stream().wait_stream(stream)
            problem.updates = updates
            with torch.cuda.graph(graph, stream=stream):
                solver.step(problem)
            return graph, held, {name: value.detach() for name, value in problem.statistics.items()}
        finally:
            before.restore()
            problem.updates, problem.held_batch, problem.statistics = updates, None, earlier
