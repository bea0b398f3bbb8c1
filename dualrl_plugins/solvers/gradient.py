"""First-order dual solvers. They differ in what they do with the gradient through V(s')."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dualrl_plugins.core.checks import check_number
from dualrl_plugins.interfaces.solver import DualProblem, DualSolver


class SemiGradient(DualSolver):
    """Drops it, as the tutorial does. The fixed point is that of regularised value iteration."""

    capturable = stackable = True

    def step(self, problem: DualProblem) -> None:
        losses = problem.losses(through_successors=False)
        problem.descend(losses.current + losses.auxiliary)


class FullGradient(DualSolver):
    """Keeps it."""

    follows_flow = capturable = stackable = True

    def step(self, problem: DualProblem) -> None:
        losses = problem.losses()
        problem.descend(losses.current + losses.successor + losses.auxiliary)


@dataclass
class OrthogonalGradient(DualSolver):
    """Keeps `eta` times the part that is orthogonal to the semi-gradient (ODICE, arXiv 2402.00348)."""

    capturable = True
    eta: float = 0.2

    def __post_init__(self) -> None:
        check_number("eta", self.eta)

    def step(self, problem: DualProblem) -> None:
        current, successor, auxiliary = (
            problem.gradients(loss, retain_graph=True) for loss in problem.losses()
        )
        overlap = _dot(successor, current) / _dot(current, current).clamp(min=1e-30)
        parts = zip(current, successor, auxiliary, strict=True)
        problem.apply([ahead + self.eta * (back - overlap * ahead) + rest for ahead, back, rest in parts])


def _dot(left: Sequence[Tensor], right: Sequence[Tensor]) -> Tensor:
    return torch.stack([a.flatten() @ b.flatten() for a, b in zip(left, right, strict=True)]).sum()
