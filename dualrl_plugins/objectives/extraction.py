"""From critics to a policy, π ∝ μ·w: one way for each kind of action."""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from dualrl_plugins.interfaces.objective import Batch
from dualrl_plugins.losses import Weighting, beyond_spread, log_weights, policy_ratios, spread
from dualrl_plugins.objectives.settings import MAX_WEIGHT

if TYPE_CHECKING:
    from dualrl_plugins.objectives.tied import TiedToLog

DISCRETE_ALPHA_SHARE = 0.2  # a seldom logged action needs a large ratio to take over


class Reading(NamedTuple):
    """What the critics say of a batch. Shapes are (runs, rows), after the members' axis where it says."""

    taken: Tensor
    """Each member's value of the logged action, with its gradient."""
    weights: Any = None
    """w at the logged action."""
    normaliser: Any = None
    """The V at which E_μ[w] = 1, where it can be solved for."""
    advantages: Any = None
    """Each member's claim for the logged action, with a mean of 0 under μ."""
    usual: Any = None
    """What the outcome that tests the claim is measured from, and the factor on the difference."""
    gain: float = 1.0
    policy_loss: Any = None


class Extraction(ABC):
    weighting: Weighting
    alpha_factor = 1.0

    @abstractmethod
    def read(
        self, owner: TiedToLog, batch: Batch, alpha: Tensor, values: Tensor | None, train: bool
    ) -> Reading:
        """`values` is V(s), if the objective has one. Advantages and a policy loss are due to `train` π."""


class DiscreteExtraction(Extraction):
    """Every action can be valued, so π copies μ·w itself."""

    alpha_factor = DISCRETE_ALPHA_SHARE

    def __init__(self, owner: TiedToLog) -> None:
        self.weighting = Weighting(
            owner.settings.divergence, 2 * owner.actor.size / owner.settings.min_support
        )

    def read(
        self, owner: TiedToLog, batch: Batch, alpha: Tensor, values: Tensor | None, train: bool
    ) -> Reading:
        critics: Any = owner.critics
        every, features = critics.every(batch.features), batch.features.detach()
        taken = critics.choose(every, batch.actions)
        if values is None and not train:
            return Reading(taken)
        with torch.set_grad_enabled(train):
            behaviour = owner.behaviour.forward(features, batch.masks, allow_bfloat16=True)
        with torch.no_grad():
            habits, sizes = behaviour.mean(), list(critics.sizes or every.shape[-1:])
            parts = zip(every.split(sizes, -1), habits.split(sizes, -1), strict=True)
            shares, gains = zip(*(self._improve(owner, *part, alpha) for part in parts), strict=True)
            wanted, usual = torch.cat(shares, -1), (every * habits).sum(-1)
            weights = critics.choose(wanted / habits.clamp(min=1e-30), batch.actions) / len(sizes)
            reading = Reading(taken, weights, usual.mean(0) + sum(gains), taken - usual, usual.mean(0))
        if not train:
            return reading
        policy: Any = owner.actor.forward(batch.features, batch.masks, allow_bfloat16=True)
        if owner.settings.extraction == "cloning":
            fit = weights.clamp(max=MAX_WEIGHT) * policy.log_prob(batch.actions)
        elif owner.settings.extraction == "reverse_kl":
            fit = (policy.mean() * wanted.clamp(min=1e-6).log()).sum(-1) + policy.entropy()
        else:
            fit = (wanted * policy.log_probabilities).sum(-1)
        fit = fit + owner.entropy_bonus(policy, alpha) + behaviour.log_prob(batch.actions)
        return reading._replace(policy_loss=-(batch.weights * fit).mean(-1))

    def _improve(
        self, owner: TiedToLog, every: Tensor, habits: Tensor, alpha: Tensor
    ) -> tuple[Tensor, Tensor]:
        """π over one part's actions, and how far the normaliser lies above μ's value."""
        supported = habits * (habits >= owner.min_support[..., None] * habits.amax(-1, keepdim=True))
        supported = supported / supported.sum(-1, keepdim=True)
        advantages = every - (every * supported).sum(-1, keepdim=True)
        proven = beyond_spread(advantages, owner.standard_errors[..., None])
        ratios, shift = policy_ratios(proven / alpha[..., None], supported, self.weighting)
        return supported * ratios, alpha * shift


class ContinuousExtraction(Extraction):
    """Weighted cloning averages the good actions that it has seen. A slope says where better ones lie."""

    def __init__(self, owner: TiedToLog) -> None:
        self.weighting = Weighting(owner.settings.divergence, MAX_WEIGHT)

    def read(
        self, owner: TiedToLog, batch: Batch, alpha: Tensor, values: Tensor | None, train: bool
    ) -> Reading:
        taken, features = owner.critics(batch.features, batch.actions), batch.features.detach()
        if not train:
            return Reading(taken)
        behaviour: Any = owner.behaviour.forward(features, allow_bfloat16=True)
        policy: Any = owner.actor.forward(batch.features, allow_bfloat16=True)
        here = policy.mean().detach()
        probes = here.expand(len(taken), *here.shape).clone().requires_grad_()
        heights = owner.critics(features, probes, frozen=True)
        (slopes,) = torch.autograd.grad(heights.sum(), probes)
        with torch.no_grad():
            usual = heights + (slopes * (behaviour.mean() - here)).sum(-1) if values is None else values[None]
            weights = self.weighting(beyond_spread(taken - usual, owner.standard_errors) / alpha)
            # Against another draw of μ, so that no error in `usual` can pass for an advantage.
            advantages = (taken - owner.critics(features, behaviour.choice(batch.noise))) / math.sqrt(2)
            width, usual = behaviour.log_std.exp(), usual.mean(0)
            pull = width * self._climb(owner, slopes * width, alpha) * (-2 * policy.log_std).exp()
        if owner.settings.extraction == "reverse_kl":
            drawn = policy.choice(batch.noise)
            y = (owner.critics(features, drawn, frozen=True).mean(0) - usual) / alpha
            fit = behaviour.detach().log_prob(drawn) + log_weights(y, self.weighting) + policy.entropy()
        elif owner.settings.extraction == "cloning":
            fit = weights * policy.log_prob(batch.actions)
        else:  # the mean settles one step away from the weighted actions
            fit = weights * (policy.log_prob(batch.actions) + (pull * (policy.mean() - here)).sum(-1))
        fit = fit + owner.entropy_bonus(policy, alpha) - policy.saturation()
        loss = -(batch.weights * (fit + behaviour.log_prob(batch.actions))).mean(-1)
        return Reading(taken, weights, None, advantages, usual, math.sqrt(2), loss)

    def _climb(self, owner: TiedToLog, slopes: Tensor, alpha: Tensor) -> Tensor:
        """The step, in μ's standard deviations: as much of slope/α as the members agree on, up to `reach`."""
        mean = slopes.mean(0)
        length, noise = mean.norm(dim=-1).clamp(min=1e-20), spread(slopes).norm(dim=-1)
        proven = (length - owner.standard_errors * noise).clamp(min=0)
        step = (owner.climb * proven / alpha).minimum(owner.reach * owner.reliability)
        return mean * (step / length)[..., None]
