"""Lagrange multipliers."""

import math

import torch
from torch import Tensor, nn


class Multiplier(nn.Module):
    """A positive weight within `bounds`, moved by dual ascent on its logarithm."""

    log_value: Tensor

    def __init__(self, start: float, bounds: tuple[float, float], shape: tuple[int, ...] = (1, 1)) -> None:
        super().__init__()
        self.log_bounds = (math.log(bounds[0]), math.log(bounds[1]))
        self.register_buffer("log_value", torch.full(shape, math.log(start)))

    @property
    def value(self) -> Tensor:
        return self.log_value.exp()

    def ascend(self, excess: Tensor, rate: float | Tensor) -> None:
        """`excess` is how far the constraint is broken, as a share of its bound."""
        self.log_value.add_(rate * excess.detach().clamp(-1, 1)).clamp_(*self.log_bounds)
