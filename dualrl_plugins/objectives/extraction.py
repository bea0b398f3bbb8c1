"""From critics to a policy, π ∝ μ·w: one way for each kind of action."""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from dualrl_plugins.interfaces.objective import Batch
from dualrl_plugins.losses import Weighting, beyond_spread, climb, log_weights, policy_ratios
from dualrl_plugins.nn.distributions import Gaussian
from dualrl_plugins.objectives.settings import MAX_WEIGHT

if TYPE_CHECKING:
    from dualrl_plugins.objectives.tied import TiedToLog


class Reading(NamedTuple):
    """What the critics say of a batch. Shapes are (runs, rows), after the members' axis where it says."""

    taken: Tensor
    """Each member's advantage for the logged action, with its gradient."""
    weights: Any = None
    """w at the logged action."""
    normaliser: Any = None
    """What V lacks for E_μ[w] to be 1, where that can be solved for."""
    claims: Any = None
    """Each member's claim for the logged action, with a mean of 0 under μ."""
    usual: Any = None
    """What the outcome that tests the claim is measured from, and the factor on the difference."""
    gain: float = 1.0
    policy_loss: Any = None
    emphasis: Any = 1.0
    """Each row's weight in the critics' regression. It depends on the state alone, so it adds no bias."""


class Extraction(ABC):
    weighting: Weighting
    alpha_factor = 1.0

    def after_step(self, owner: TiedToLog) -> None:  # noqa: B027
        """Move what gradients do not."""

    def doubt(self, owner: TiedToLog, batch: Batch) -> Any:
        """The share of a claim for an action that was not logged, that may be V's own error."""
        return 0.0

    @abstractmethod
    def read(self, owner: TiedToLog, batch: Batch, values: Tensor, alpha: Tensor, train: bool) -> Reading:
        """Weights, claims and a policy loss are due only to `train` π."""


class DiscreteExtraction(Extraction):
    """Every action can be valued, so π copies μ·w itself."""

    def __init__(self, owner: TiedToLog) -> None:
        self.weighting = Weighting(
            owner.settings.divergence, 2 * owner.actor.size / owner.settings.min_support
        )
        # A seldom logged action needs a large ratio to take over, whichever the divergence.
        self.alpha_factor = 1 / Weighting(owner.settings.divergence, owner.settings.lift).highest

    def read(self, owner: TiedToLog, batch: Batch, values: Tensor, alpha: Tensor, train: bool) -> Reading:
        critics: Any = owner.critics
        every, features = owner.unit[..., None] * critics.every(batch.features), batch.features.detach()
        taken = critics.choose(every, batch.actions)
        with torch.set_grad_enabled(train):
            behaviour = owner.behaviour.forward(features, batch.masks, allow_bfloat16=True)
        with torch.no_grad():
            habits = behaviour.mean()
            wanted, gain = self._improve(owner, features, every, habits, alpha)
            weights = critics.choose(wanted / habits.clamp(min=1e-30), batch.actions) / len(
                critics.sizes or [1]
            )
            usual = (every * habits).sum(-1)
            # Or a few states with large advantages would take all of the critics' precision.
            stakes = (every.mean(0).square() * habits).sum(-1) / owner.unit.square()
            emphasis = 1 / (1 + owner.evenness * (1 - owner.evidence.noise_share) * stakes)
            emphasis = emphasis / emphasis.mean(-1, keepdim=True)
            reading = Reading(
                taken, weights, usual.mean(0) + gain, taken - usual, usual.mean(0), emphasis=emphasis
            )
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
        loss = -(batch.weights * fit).mean(-1)
        if owner.settings.stray_weight:
            loss = loss + owner.stray_weight[:, 0] * self._stray_loss(owner, features, batch.masks, alpha)
        return reading._replace(policy_loss=loss)

    def _stray_loss(self, owner: TiedToLog, features: Tensor, masks: Tensor | None, alpha: Tensor) -> Tensor:
        """π reaches states that the log never did. Untrained there, it could do anything, and stay."""
        start, ahead, behind, *_ = features.split(max(features.shape[1] // 3, 1), 1) * 3
        lengths = (
            owner.stray_reach[..., None]
            * torch.linspace(0, 1, start.shape[1], device=features.device)[:, None]
        )
        strays, masks = (
            start + lengths * (ahead - behind),
            None if masks is None else masks[:, : start.shape[1]],
        )
        with torch.no_grad():
            habits = owner.behaviour.forward(strays, masks, allow_bfloat16=True).mean()
            every = owner.unit[..., None] * owner.critics.every(strays)  # type: ignore[operator]
            wanted, _ = self._improve(owner, strays, every, habits, alpha, features)
        policy: Any = owner.actor.forward(strays, masks, allow_bfloat16=True)
        return -(wanted * policy.log_probabilities).sum(-1).mean(-1)

    def _improve(
        self,
        owner: TiedToLog,
        features: Tensor,
        every: Tensor,
        habits: Tensor,
        alpha: Tensor,
        logged: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """π over the actions, and how far the normaliser lies above μ's value."""
        if owner.settings.alpha is None:  # a regression's error grows like this at the edge of its data
            alpha = alpha * remoteness(features, features if logged is None else logged)
        sizes = list(owner.critics.sizes or every.shape[-1:])  # type: ignore[arg-type]
        margin = (owner.standard_errors * owner.evidence.noise_share.square())[..., None]
        shares, shifts = [], []
        for values, usual in zip(every.split(sizes, -1), habits.split(sizes, -1), strict=True):
            supported = usual * (usual >= owner.min_support[..., None] * usual.amax(-1, keepdim=True))
            supported = supported / supported.sum(-1, keepdim=True)
            proven = beyond_spread(values - (values * supported).sum(-1, keepdim=True), margin)
            ratios, shift = policy_ratios(proven / alpha[..., None], supported, self.weighting)
            shares.append(supported * ratios)
            shifts.append(shift)
        return torch.cat(shares, -1), alpha * sum(shifts)


def remoteness(features: Tensor, logged: Tensor) -> Tensor:
    """Each row's distance from the centre of `logged`, over their root mean square one, and at least 1."""
    centre = logged.mean(1, keepdim=True)
    usual = (logged - centre).square().sum(-1).mean(-1, keepdim=True)
    return ((features - centre).square().sum(-1) / usual.clamp(min=1e-12)).clamp(min=1).sqrt()


class ContinuousExtraction(Extraction):
    """π's mean is μ's, moved towards the better of two actions and up the critics' slope.

    It is fitted to that aim and not to logged actions, whose noise would move it further than the aim does.
    """

    def __init__(self, owner: TiedToLog) -> None:
        self.weighting = Weighting(owner.settings.divergence, MAX_WEIGHT)

    def doubt(self, owner: TiedToLog, batch: Batch) -> Tensor:
        """V's errors show as outcomes that the action does not explain. A step that ends has none."""
        return owner.evidence.noise_share * batch.discounts.mean(-1, keepdim=True)

    def read(self, owner: TiedToLog, batch: Batch, values: Tensor, alpha: Tensor, train: bool) -> Reading:
        taken, features = owner.advantages(batch.features, batch.actions), batch.features.detach()
        if not train:
            return Reading(taken)
        behaviour: Any = owner.behaviour.forward(features, allow_bfloat16=True)
        policy: Any = owner.actor.forward(batch.features, allow_bfloat16=True)
        with torch.no_grad():
            weights = self.weighting(beyond_spread(taken, owner.standard_errors) / alpha)
            # Against another draw of μ, so that no error in V can pass for an advantage.
            other = behaviour.choice(batch.noise)
            leads = taken - owner.advantages(features, other)
        if owner.settings.extraction == "reverse_kl":
            drawn = policy.choice(batch.noise)
            y = owner.advantages(features, drawn, frozen=True).mean(0) / alpha
            fit = behaviour.detach().log_prob(drawn) + log_weights(y, self.weighting) + policy.entropy()
            fit = fit - policy.saturation()  # here alone: it would keep a clone off the bounds that logs use
        elif owner.settings.extraction == "cloning":
            fit = weights * policy.log_prob(batch.actions)
        else:
            slopes = owner.unit[..., None] * owner.critics.slopes(features, policy.mean())
            with torch.no_grad():
                doubt = self.doubt(owner, batch)
                y = beyond_spread(leads, owner.standard_errors) / (2 * alpha)
                lean = (1 - doubt) * contrast(y, self.weighting)
                # A log that mostly ends early shows where failure lies, and pins V down there.
                doubt = doubt * (1 - owner.end_credit * (2 * owner.progress.early_ends - 1).clamp(min=0))
                trust = ((1 - doubt) / (1 - owner.usual_doubt)).clamp(max=1).square()
                width, reach = behaviour.log_std.exp(), owner.reach * owner.reliability * trust
                step = climb(slopes * width, owner.climb / alpha, reach, owner.standard_errors)
                room = headroom(values, batch.weights, owner.frontier, doubt / owner.usual_doubt)
                aim = (behaviour.mean() + room[..., None] * width * step).clamp(-1, 1)
                aim = aim + lean[..., None] * (batch.actions - other)
            fit = Gaussian(policy.raw_mean, behaviour.log_std.detach()).log_prob(aim)
            fit = fit + weights * Gaussian(policy.raw_mean.detach(), policy.log_std).log_prob(batch.actions)
        fit = fit + owner.entropy_bonus(policy, alpha)
        loss = -(batch.weights * (fit + behaviour.log_prob(batch.actions))).mean(-1)
        return Reading(taken, weights, None, leads / math.sqrt(2), 0.0, math.sqrt(2), loss)

    def after_step(self, owner: TiedToLog) -> None:
        """Two networks that learn the same thing apart differ by more than a step. π decays towards μ."""
        if owner.settings.extraction == "auto":
            # At the end μ stands still, and as much of π as has evidence behind it is let go.
            rate, own = owner.progress.learning_rate, owner.progress.policy_rate
            kept = (-owner.tether * own.lerp(rate.minimum(own), owner.reliability)).exp()
            if owner.settings.alpha is None:  # with no evidence at all, π is μ, unless it is being held
                kept = kept * (owner.reliability / owner.faint_reliability + (own == 0)).clamp(max=1)
            owner.follow(owner.actor.net, owner.behaviour.net, 1 - kept)


def contrast(y: Tensor, weighting: Weighting) -> Tensor:
    """How much more weight the first of two actions has, from -1 to 1, where it leads by 2·α·y.

    Times their difference, this has the mean by which weighting moves μ's, to first order.
    """
    ours, theirs = weighting(y), weighting(-y)
    return (ours - theirs) / (ours + theirs)


def headroom(values: Tensor, weights: Tensor, frontier: Tensor, doubt: Tensor) -> Tensor:
    """The share of a step that each row gets. With a `doubt` of 1, those above the `frontier` get none.

    From a poor state, a step leads to better ones that the log knows. From the best, it leaves the log, where
    nothing checks V. The frontier is a quantile of the weighted `values`.
    """
    ranks = ((values[:, None] < values[..., None]) * weights[:, None]).mean(-1)
    return 1 - doubt.clamp(max=1) * (ranks / frontier).clamp(max=1).square()
