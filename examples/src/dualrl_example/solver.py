from dataclasses import dataclass

from dualrl_plugins import DualProblem, DualSolver


@dataclass
class Residual(DualSolver):
    """Baird's residual algorithm: the semi-gradient, plus a `share` of the gradient through V(s')."""

    share: float = 0.1

    def step(self, problem: DualProblem) -> None:
        losses = problem.losses()
        problem.descend(losses.current + self.share * losses.successor + losses.auxiliary)
