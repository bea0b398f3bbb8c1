"""Policy networks. Inside them, a discrete action counts from 0 and a continuous one lies in [-1, 1]."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from dualrl_plugins.nn.mlp import MLP

LOG_STD_RANGE = (-5.0, 0.0)
HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2


class Categorical(NamedTuple):
    log_probabilities: Tensor  # (batch, actions)

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.log_probabilities.gather(1, actions[:, None])[:, 0]

    def sample(self, generator: torch.Generator) -> Tensor:
        return torch.multinomial(self.log_probabilities.exp(), 1, generator=generator)[:, 0]

    def entropy(self) -> Tensor:
        return -(self.log_probabilities.exp() * self.log_probabilities).sum(1)


class Gaussian(NamedTuple):
    """Gaussian around tanh(`raw_mean`). Left unsquashed, so that actions at a bound have a density."""

    raw_mean: Tensor  # (batch, dimensions)
    log_std: Tensor  # (dimensions,)

    def log_prob(self, actions: Tensor) -> Tensor:
        squares = (actions - self.raw_mean.tanh()).square()
        return squares @ (-0.5 * (-2 * self.log_std).exp()) - (self.log_std + HALF_LOG_TWO_PI).sum()

    def sample(self, generator: torch.Generator) -> Tensor:
        """A draw clipped to [-1, 1], differentiable as if it were not clipped."""
        noise = torch.randn(self.raw_mean.shape, generator=generator, device=self.raw_mean.device)
        draw = torch.addcmul(self.raw_mean.tanh(), noise, self.log_std.exp())
        return draw + (draw.clamp(-1, 1) - draw).detach()

    def entropy(self) -> Tensor:
        return (self.log_std + HALF_LOG_TWO_PI + 0.5).sum().expand(len(self.raw_mean))

    def saturation(self) -> Tensor:
        """A penalty on means so far into tanh's flat ends that no other gradient could bring them back."""
        return nn.functional.softshrink(self.raw_mean, 2.0).square().mean()


class DiscreteActor(nn.Module):
    def __init__(self, space: spaces.Discrete, sizes: Sequence[int], activation: Callable) -> None:
        super().__init__()
        self.size, self._start = int(space.n), int(space.start)
        self.net = MLP([*sizes, self.size], activation, output_gain=0.1)

    def forward(self, features: Tensor, **how: bool) -> Categorical:
        return Categorical(self.net.forward(features, **how).log_softmax(1))

    def mode(self, features: Tensor) -> Tensor:
        return self.net.forward(features).argmax(1)

    def from_env(self, actions: Tensor) -> Tensor:
        return actions.long() - self._start

    def to_env(self, actions: Tensor) -> Tensor:
        return actions + self._start if self._start else actions


class ContinuousActor(nn.Module):
    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, space: spaces.Box, sizes: Sequence[int], activation: Callable) -> None:
        super().__init__()
        if not space.is_bounded() or not np.issubdtype(space.dtype, np.floating):
            raise ValueError(f"Continuous actions must be floats with finite bounds, not {space}.")
        self.size, self._shape = spaces.flatdim(space), space.shape
        self.net = MLP([*sizes, self.size], activation, output_gain=0.1)
        self.log_std = nn.Parameter(torch.full((self.size,), -0.5))
        low, high = torch.tensor(space.low).flatten(), torch.tensor(space.high).flatten()
        bounds = {"low": low, "high": high, "centre": (high + low) / 2, "radius": (high - low) / 2}
        for name, bound in bounds.items():
            self.register_buffer(name, bound, persistent=False)

    def forward(self, features: Tensor, **how: bool) -> Gaussian:
        self.log_std.data.clamp_(*LOG_STD_RANGE)  # a projection, so that the gradient never dies
        return Gaussian(self.net.forward(features, **how), self.log_std)

    def mode(self, features: Tensor) -> Tensor:
        return self.net.forward(features).tanh()

    def from_env(self, actions: Tensor) -> Tensor:
        offsets = actions.reshape(len(actions), -1) - self.centre
        return (offsets / self.radius.clamp(min=1e-30)).float()

    def to_env(self, actions: Tensor) -> Tensor:
        bounds: Any = self._buffers  # attribute access would double the cost
        scaled = torch.addcmul(bounds["centre"], actions, bounds["radius"])
        scaled = scaled.clamp(bounds["low"], bounds["high"])  # rounding can overshoot
        return scaled if len(self._shape) == 1 else scaled.reshape(-1, *self._shape)


Actor = DiscreteActor | ContinuousActor


def make_actor(space: spaces.Space, sizes: Sequence[int], activation: Callable = torch.relu) -> Actor:
    """An actor whose input and hidden layers have the given `sizes`."""
    if isinstance(space, spaces.Discrete):
        return DiscreteActor(space, sizes, activation)
    if isinstance(space, spaces.Box):
        return ContinuousActor(space, sizes, activation)
    raise ValueError(f"Networks need a Discrete or a Box action space, not {space}.")
