"""A policy's distribution over actions, in each of a batch of states.

Shapes are (..., batch), with one more axis for the parts of an action. A continuous action lies in
[-1, 1], and a discrete one is a column of `log_probabilities`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2
MASKED_LOGIT = -1e9  # finite, or the entropy would be NaN


class Distribution(ABC):
    """What objectives ask of a policy, whatever its kind of action."""

    @abstractmethod
    def log_prob(self, actions: Tensor) -> Tensor: ...

    @abstractmethod
    def distance(self, actions: Tensor) -> Tensor:
        """The squared error of the mean, or the cross-entropy."""

    @abstractmethod
    def entropy(self) -> Tensor: ...

    @abstractmethod
    def kl(self, other: Any) -> Tensor:
        """KL(self ‖ other), for another of the same kind."""

    @abstractmethod
    def mode(self) -> Tensor: ...

    @abstractmethod
    def mean(self) -> Tensor:
        """The mean action, or each one's probability. A critic takes either, and gradients pass."""

    @abstractmethod
    def choice(self, noise: Tensor) -> Tensor:
        """What a critic takes to estimate E_π[Q]: one draw, from normal `noise`, or each probability."""

    @abstractmethod
    def sample(self, generator: torch.Generator) -> Tensor: ...

    @abstractmethod
    def detach(self) -> Self: ...

    def shifted(self, noise: Tensor) -> Self:
        """With `noise` added to a continuous mean, and kept within bounds. Discrete ones stay as they are."""
        return self

    def saturation(self) -> Tensor | float:
        """A penalty on outputs that have gone where no other gradient could bring them back."""
        return 0.0


@dataclass(slots=True)
class Gaussian(Distribution):
    """Gaussian around tanh(`raw_mean`). Left unsquashed, so that actions at a bound have a density."""

    raw_mean: Tensor
    log_std: Tensor

    def log_prob(self, actions: Tensor) -> Tensor:
        squares = (actions - self.mean()).square()
        return (
            torch.addcmul(self.log_std + HALF_LOG_TWO_PI, squares, (-2 * self.log_std).exp() / 2)
            .sum(-1)
            .neg()
        )

    def distance(self, actions: Tensor) -> Tensor:
        return (actions - self.mean()).square().sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + HALF_LOG_TWO_PI + 0.5).sum(-1).expand(self.raw_mean.shape[:-1])

    def kl(self, other: Gaussian) -> Tensor:
        shifts, growth = (self.mean() - other.mean()) / other.log_std.exp(), self.log_std - other.log_std
        return ((shifts.square() + (2 * growth).expm1()) / 2 - growth).sum(-1)

    def mean(self) -> Tensor:
        return self.raw_mean.tanh()

    mode = mean

    def choice(self, noise: Tensor) -> Tensor:
        """Clipped to [-1, 1], and differentiable as if it were not."""
        draw = torch.addcmul(self.mean(), noise, self.log_std.exp())
        return draw + (draw.clamp(-1, 1) - draw).detach()

    def sample(self, generator: torch.Generator) -> Tensor:
        return self.choice(torch.randn(self.raw_mean.shape, generator=generator, device=self.raw_mean.device))

    def detach(self) -> Self:
        return replace(self, raw_mean=self.raw_mean.detach(), log_std=self.log_std.detach())

    def shifted(self, noise: Tensor) -> Self:
        return replace(self, raw_mean=(self.mean() + noise).clamp(-1, 1).atanh())

    def saturation(self) -> Tensor:
        return functional.softshrink(self.raw_mean, 2.0).square().mean(-1)


@dataclass(slots=True)
class Categorical(Distribution):
    """Independent choices, whose columns lie side by side in runs of `sizes`. None is a single choice."""

    log_probabilities: Tensor
    sizes: tuple[int, ...] | None = None

    @classmethod
    def of(cls, logits: Tensor, sizes: tuple[int, ...] | None = None, masks: Tensor | None = None) -> Self:
        logits = logits if masks is None else logits.where(masks, MASKED_LOGIT)
        return cls(by_part(lambda part: part.log_softmax(-1), logits, sizes), sizes)

    def log_prob(self, actions: Tensor) -> Tensor:
        return pick(self.log_probabilities, actions, self.sizes)

    def distance(self, actions: Tensor) -> Tensor:
        return -self.log_prob(actions)

    def entropy(self) -> Tensor:
        return -(self.mean() * self.log_probabilities).sum(-1)

    def kl(self, other: Categorical) -> Tensor:
        return (self.mean() * (self.log_probabilities - other.log_probabilities)).sum(-1)

    def mode(self) -> Tensor:
        return best_columns(self.log_probabilities, self.sizes)

    def mean(self) -> Tensor:
        return self.log_probabilities.exp()

    def choice(self, noise: Tensor) -> Tensor:
        return self.mean()

    def sample(self, generator: torch.Generator) -> Tensor:
        waits = torch.empty_like(self.log_probabilities).exponential_(generator=generator)
        return best_columns(self.mean() / waits.clamp(min=1e-30), self.sizes)

    def detach(self) -> Self:
        return replace(self, log_probabilities=self.log_probabilities.detach())


def by_part(function: Callable[[Tensor], Tensor], columns: Tensor, sizes: tuple[int, ...] | None) -> Tensor:
    """`function` of each choice's own columns, side by side again."""
    if sizes is None:
        return function(columns)
    return torch.cat([function(part) for part in columns.split(list(sizes), -1)], -1)


def best_columns(scores: Tensor, sizes: tuple[int, ...] | None) -> Tensor:
    if sizes is None:
        return scores.argmax(-1)
    parts = enumerate(scores.split(list(sizes), -1))
    return torch.stack([part.argmax(-1) + sum(sizes[:index]) for index, part in parts], -1)


def pick(columns: Tensor, actions: Tensor, sizes: tuple[int, ...] | None) -> Tensor:
    """The sum of the `columns` that each action names. `actions` may lack leading axes."""
    index = actions if sizes else actions.unsqueeze(-1)
    return columns.gather(-1, index.expand(*columns.shape[:-1], -1)).sum(-1)
