"""Policy heads: all that depends on the kind of action."""

from collections.abc import Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from dualrl_plugins.nn.critics import ContinuousCritic, Critic, DiscreteCritic, DuelingCritic
from dualrl_plugins.nn.distributions import Categorical, Distribution, Gaussian
from dualrl_plugins.nn.mlp import MLP, Activation

LOG_STD_RANGE = (-5.0, 0.0)
MIN_USED_SHARE = 0.1  # of the bounds. A log that uses less sets the range of actions itself
MAX_OVERSHOOT, MAX_OVERSHOOTING = 1.25, 0.01  # of that range, and the share of a later log's actions beyond


class Actor(nn.Module):
    """Maps features, of shape (batch, n) or (runs, batch, n), to a `Distribution` with `size` columns."""

    size: int
    net: MLP

    def forward(self, features: Tensor, masks: Tensor | None = None, **how: bool) -> Distribution:
        """`how` goes to the `MLP`."""
        raise NotImplementedError

    def mode(self, features: Tensor, masks: Tensor | None = None) -> Tensor:
        return self.forward(features, masks).mode()

    def make_critic(
        self, sizes: Sequence[int], activation: Activation, count: int, normalise: bool, dueling: bool = False
    ) -> Critic:
        raise NotImplementedError

    def fit(self, actions: Tensor) -> None:
        """Suit the scaling to a log's actions, before any learning."""

    def check_reach(self, actions: Tensor) -> None:
        """Raise `ValueError` if the scaling that `fit` chose leaves out `actions`."""

    @property
    def is_narrowed(self) -> bool:
        """Whether `fit` has put some of the space's actions out of reach."""
        return False

    def from_env(self, actions: Tensor) -> Tensor:
        raise NotImplementedError

    def to_env(self, actions: Tensor) -> Tensor:
        raise NotImplementedError


class DiscreteActor(Actor):
    """For Discrete and MultiDiscrete spaces."""

    offsets: Tensor

    def __init__(
        self, space: spaces.Discrete | spaces.MultiDiscrete, sizes: Sequence[int], activation: Activation
    ) -> None:
        super().__init__()
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
        self.size, self._shape = int(counts.sum()), space.shape or ()
        self.sizes = tuple(counts.tolist()) if self._shape else None
        self._dtype = getattr(torch, str(space.dtype))
        self.net = MLP([*sizes, self.size], activation, output_gain=0.1)
        offsets = np.ravel(space.start) - (counts.cumsum() - counts)  # from a column to the env's number
        self.register_buffer("offsets", torch.tensor(offsets), persistent=False)

    def forward(self, features: Tensor, masks: Tensor | None = None, **how: bool) -> Categorical:
        return Categorical.of(self.net.forward(features, **how), self.sizes, masks)

    def make_critic(
        self, sizes: Sequence[int], activation: Activation, count: int, normalise: bool, dueling: bool = False
    ) -> Critic:
        kind = DuelingCritic if dueling else DiscreteCritic
        critic = kind([*sizes, self.size + dueling], activation, count, normalise)
        critic.sizes = self.sizes
        return critic

    def from_env(self, actions: Tensor) -> Tensor:
        return (actions.reshape(len(actions), -1) if self.sizes else actions).long() - self.offsets

    def to_env(self, actions: Tensor) -> Tensor:
        numbers = (actions + self.offsets).to(self._dtype)
        return numbers if len(self._shape) < 2 else numbers.reshape(-1, *self._shape)


class ContinuousActor(Actor):
    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, space: spaces.Box, sizes: Sequence[int], activation: Activation) -> None:
        super().__init__()
        if not space.is_bounded() or not np.issubdtype(space.dtype, np.floating):
            raise ValueError(f"Continuous actions must be floats with finite bounds, not {space}.")
        self.size, self._shape = spaces.flatdim(space), space.shape
        self.net = MLP([*sizes, self.size], activation, output_gain=0.1)
        self.log_std = nn.Parameter(torch.full((1, self.size), -0.5))
        low, high = torch.tensor(space.low).flatten(), torch.tensor(space.high).flatten()
        self.register_buffer("low", low, persistent=False)
        self.register_buffer("high", high, persistent=False)
        self.register_buffer("centre", high / 2 + low / 2)
        self.register_buffer("radius", high / 2 - low / 2)

    def forward(self, features: Tensor, masks: Tensor | None = None, **how: bool) -> Gaussian:
        log_std = self.log_std
        log_std.data.clamp_(*LOG_STD_RANGE)  # a projection, so that the gradient never dies
        return Gaussian(
            self.net.forward(features, **how), log_std if features.dim() == 2 else log_std[:, None]
        )

    def mode(self, features: Tensor, masks: Tensor | None = None) -> Tensor:
        return self.net.forward(features).tanh()

    def make_critic(
        self, sizes: Sequence[int], activation: Activation, count: int, normalise: bool, dueling: bool = False
    ) -> Critic:
        return ContinuousCritic([sizes[0] + self.size, *sizes[1:], 1], activation, count, normalise)

    def fit(self, actions: Tensor) -> None:
        low, high = actions.reshape(len(actions), -1).to(self.low.dtype).aminmax(dim=0)
        narrow = high / 2 - low / 2 < MIN_USED_SHARE * self.radius
        self.centre.copy_(torch.where(narrow, high / 2 + low / 2, self.centre))
        self.radius.copy_(torch.where(narrow, high / 2 - low / 2, self.radius))

    def check_reach(self, actions: Tensor) -> None:
        if self.is_narrowed:
            beyond = (actions.reshape(len(actions), -1) - self.centre).abs() > MAX_OVERSHOOT * self.radius
            if beyond.any(1).float().mean() > MAX_OVERSHOOTING:
                raise ValueError(
                    f"This model's first log kept to {self.centre.tolist()} ± {self.radius.tolist()}, "
                    "and this one goes well beyond. Train a new model on Dataset.concatenate of both."
                )

    @property
    def is_narrowed(self) -> bool:
        return bool((self.radius < self.high / 2 - self.low / 2).any())

    def from_env(self, actions: Tensor) -> Tensor:
        offsets = actions.reshape(len(actions), -1) - self.centre
        return (offsets / self.radius.where(self.radius > 0, 1.0)).float()

    def to_env(self, actions: Tensor) -> Tensor:
        scaled = (
            torch.addcmul(self.centre, actions, self.radius).clamp(self.low, self.high).to(self.low.dtype)
        )
        return scaled if len(self._shape) == 1 else scaled.reshape(-1, *self._shape)


def make_actor(space: spaces.Space, sizes: Sequence[int], activation: Activation = torch.relu_) -> Actor:
    """An actor whose input and hidden layers have the given `sizes`."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return DiscreteActor(space, sizes, activation)
    if isinstance(space, spaces.Box):
        return ContinuousActor(space, sizes, activation)
    raise ValueError(f"Networks need a Discrete, MultiDiscrete or Box action space, not {space}.")
