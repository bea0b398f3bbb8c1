"""The dynamics that a neural model hands to a planner."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor


class Step(NamedTuple):
    next_observations: Tensor
    rewards: Tensor
    terminations: Tensor
    """The chance that each step ends the episode."""
    uncertainty: Tensor | None = None
    """The epistemic standard deviation of each next observation. H-UCRL needs it of the plain reference."""


class Simulator(ABC):
    """A batched stand-in for the env, in the env's own units."""

    n_models = 1
    """A batch is cut into this many equal runs of rows, and each run follows its own model."""
    is_replayable = False
    """True only for a `Snapshot` whose `step` is torch's operations on its attributes, and nothing else."""

    @abstractmethod
    def step(self, observations: Tensor, actions: Tensor, generator: torch.Generator | None) -> Step:
        """Draw one step for each row, or give the expected one without a `generator`.

        The number of rows is a multiple of `n_models`. The `backprop` solver differentiates the result.
        """
