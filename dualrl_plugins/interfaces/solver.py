"""The interface between dual objectives and the solvers that optimise them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor


class Losses(NamedTuple):
    """Parts whose gradients add up to the full gradient of an objective. On networks, one for each run."""

    current: Tensor
    """The part that flows through V(s) and Q(s, a). On its own it gives the semi-gradient."""
    successor: Tensor
    """The part that flows through V(s')."""
    auxiliary: Tensor
    """What is learned beside the dual variable: the regressed backup and the policy."""

    @classmethod
    def of(
        cls, current: Tensor | None = None, successor: Tensor | None = None, auxiliary: Tensor | None = None
    ) -> Self:
        """With zeros for the parts that are left out."""
        parts = current, successor, auxiliary
        zeros = torch.zeros_like(next(part for part in parts if part is not None))
        return cls(*(zeros if part is None else part for part in parts))


class DualProblem(ABC):
    """An agent's objective on its data, whether its variables are tables or networks."""

    @abstractmethod
    def losses(self, *, through_successors: bool = True) -> Losses:
        """The losses on the next batch. Without `through_successors`, `successor` has no gradient."""

    @abstractmethod
    def gradients(self, loss: Tensor, *, retain_graph: bool = False) -> Sequence[Tensor]:
        """The gradient of `loss`, one tensor for each parameter."""

    @abstractmethod
    def apply(self, gradients: Sequence[Tensor]) -> None:
        """Take one optimiser step."""

    def descend(self, loss: Tensor) -> None:
        self.apply(self.gradients(loss))


class DualSolver(ABC):
    """Optimises the objective of `DualV`, `DualQ` or `ILQ`."""

    follows_flow: ClassVar[bool] = False
    """Whether it solves the stated problem, whose weights are occupancy ratios d/d^O.

    A solver that drops or alters the gradient through V(s') finds policy ratios π/μ instead, and needs
    the start term telescoped.
    """
    exact: ClassVar[bool] = False
    """Whether it solves a table's program outright, and so can take α = 0 and budgets, but no networks."""
    capturable: ClassVar[bool] = False
    """Whether `step` keeps no state and reads no tensor back, so that a GPU may replay it."""
    stackable: ClassVar[bool] = False
    """Whether `step` only adds gradients up, so that stacked runs stay apart."""

    @abstractmethod
    def step(self, problem: DualProblem) -> None:
        """Make one update."""

    def state_dict(self) -> dict[str, Any]:
        """What it carries from step to step: a tree of dicts, lists, scalars, arrays and tensors."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """The inverse of `state_dict`."""
