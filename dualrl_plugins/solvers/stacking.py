"""Several runs of one objective, as one problem."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dualrl_plugins.solvers.batches import StackedBatches
from dualrl_plugins.solvers.graphs import Graphs
from dualrl_plugins.solvers.network_problem import NetworkProblem


def _per_run(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.dim() > 1]


def _moments(problem: NetworkProblem) -> list[Tensor]:
    adam = problem.optimiser
    return [*adam.parts(adam.means), *adam.parts(adam.squares)]


class StackedProblem(NetworkProblem):
    """Learns what each of `runs` would have learned alone. `hand_back` gives them their results."""

    def __init__(self, runs: Sequence[NetworkProblem]) -> None:
        first, self._runs = runs[0], runs
        if any(parameter.dim() < 2 for parameter in first.modules.parameters()):
            raise ValueError("Runs with a features extractor or a learned activation cannot be stacked.")
        objective = copy.deepcopy(first.objective)
        for stacked, *own in zip(
            _per_run(objective), *(_per_run(run.objective) for run in runs), strict=True
        ):
            stacked.data = torch.cat(own).detach()
        super().__init__(objective, StackedBatches([run.feed for run in runs]))
        for stacked, *own in zip(_moments(self), *map(_moments, runs), strict=True):
            stacked.copy_(torch.cat(own))
        self.optimiser.corrections.copy_(first.optimiser.corrections)
        self.updates, self.value_span = first.updates, max(run.value_span for run in runs)
        self.graphs = first.graphs and Graphs(self)
        numbers = torch.arange(len(runs), device=self.device)
        self._owners = torch.cat(
            [numbers.repeat_interleave(p.numel() // len(runs)) for p in self.trained.values()]
        )

    def _for_each_weight(self, by_run: Tensor) -> Tensor:
        return by_run.view(-1).index_select(0, self._owners)

    @torch.no_grad()
    def hand_back(self) -> None:
        tensors = [*_per_run(self.objective), *_moments(self)]
        for index, run in enumerate(self._runs):
            for own, stacked in zip([*_per_run(run.objective), *_moments(run)], tensors, strict=True):
                own.copy_(stacked.chunk(len(self._runs))[index])
            run.optimiser.corrections.copy_(self.optimiser.corrections)
            run.updates = self.updates
            run.statistics = {name: self._share(value, index) for name, value in self.statistics.items()}

    def _share(self, statistic: Tensor, index: int) -> Tensor:
        """The runs lie before the rows, as in (critics, runs, rows), or else first."""
        for axis in (statistic.dim() - 2, 0):
            if statistic.dim() and statistic.shape[axis] == len(self._runs):
                return statistic.narrow(axis, index, 1).clone()
        return statistic.clone()
