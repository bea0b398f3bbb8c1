"""What Dual-V* and Dual-Q* share on a log: where it has no evidence, do what it did."""

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from dualrl_plugins.interfaces.objective import Batch, Networks, Objective, Rewards, Statistics
from dualrl_plugins.interfaces.solver import Losses
from dualrl_plugins.losses import dual_metrics
from dualrl_plugins.nn.actors import DiscreteActor
from dualrl_plugins.nn.distributions import Distribution
from dualrl_plugins.objectives.evidence import Evidence
from dualrl_plugins.objectives.extraction import ContinuousExtraction, DiscreteExtraction, Reading
from dualrl_plugins.objectives.settings import EvidenceSettings
from dualrl_plugins.objectives.values import successor_values, value_losses

MIN_RELIABILITY, MIN_UNIT = 1e-4, 1e-5


class TiedToLog(Objective):
    """Holds V, a clone μ of the log, and critics A(s, a) that are regressed on r + γV(s') - V(s).

    An action can matter a thousandth as much as the state does. A critic of the whole backup B = V + A
    would lose that in its own error, so these have only the difference to learn, in a unit of its size.
    """

    Settings: Any = EvidenceSettings
    needs = frozenset({"rewards", "next_features", "groups", "weights", "noise"})
    whitens, learning_rate = True, 2e-3
    alpha: Tensor
    alpha_share: Tensor
    standard_errors: Tensor
    significance: Tensor
    reach: Tensor
    climb: Tensor
    frontier: Tensor
    usual_doubt: Tensor
    end_credit: Tensor
    tether: Tensor
    min_support: Tensor
    stray_weight: Tensor
    stray_reach: Tensor
    prior_rows: Tensor
    max_decay: Tensor
    faint_reliability: Tensor
    faint_share: Tensor
    clone_decay: Tensor
    reliability: Tensor
    evenness: Tensor
    value_pace: Tensor
    unit: Tensor

    def idle_settings(self) -> set[str]:
        discrete, settings = isinstance(self.actor, DiscreteActor), self.settings
        idle = (
            {"smoothing"} if discrete else {"min_support", "stray_weight", "stray_reach", "lift", "evenness"}
        )
        if discrete or settings.extraction != "auto":
            idle |= {"reach", "climb", "frontier", "usual_doubt", "end_credit", "tether", "faint_reliability"}
        if self.progress.follows_flow:
            idle |= {"lift"}
        if settings.n_critics == 1:
            idle |= {"significance", "faint_share", "standard_errors"}
        return idle if settings.alpha is None else idle | {"alpha_share", "lift"}

    @property
    def is_tested(self) -> bool:
        """Whether held-out episodes decide how far the policy moves."""
        return self.settings.alpha is None and self.settings.n_critics > 1

    def setup(self, make: Networks) -> None:
        count = self.settings.n_critics
        self.value, self.behaviour = make.value(), make.actor()
        self.critics, self.evidence = (
            make.critic(count, dueling=True, narrow=True),
            Evidence(count, self.settings.memory),
        )
        self.register_buffer("reliability", torch.zeros(1, 1))
        self.register_buffer("unit", torch.full((1, 1), 0.1))
        self.extraction = (
            DiscreteExtraction if isinstance(self.actor, DiscreteActor) else ContinuousExtraction
        )(self)

    def units(self, rewards: Rewards) -> tuple[float, float]:
        """Values are centred, or their common level would dwarf the differences between states."""
        return max(rewards.spread, rewards.size / 100) * math.sqrt(rewards.horizon), rewards.level

    def rescale(self, factor: float, shift: float) -> None:
        self.value.rescale(factor, shift)
        self.unit.mul_(factor)

    def paces(self) -> dict[nn.Module, Tensor]:
        """V's jitter is noise in all that the critics learn."""
        return {self.value: self.value_pace}

    def current_alpha(self) -> Tensor:
        """α in the networks' units. Unless it is given, it grows without limit as the evidence vanishes."""
        if self.settings.alpha is not None:
            return self.alpha / self.progress.value_unit
        share = self.alpha_share * (1 if self.progress.follows_flow else self.extraction.alpha_factor)
        # Prices swell the advantages. If α swelled with them, no price could move the policy far enough.
        size = self.evidence.advantage_size / (1 + self.progress.pressure)
        return share * size / self.reliability.clamp(min=MIN_RELIABILITY)

    def advantages(self, features: Tensor, actions: Tensor, *, frozen: bool = False) -> Tensor:
        """Each member's A(s, a)."""
        return self.unit * self.critics(features, actions, frozen=frozen)

    def entropy_bonus(self, policy: Distribution, alpha: Tensor) -> Tensor | float:
        return 0.0

    @abstractmethod
    def shortfall(self, batch: Batch, reading: Reading, alpha: Tensor) -> Tensor:
        """How far V is too low, by the critics. Its mean in each state is 0 at the objective's optimum."""

    def losses(
        self, batch: Batch, *, through_successors: bool, train_policy: bool
    ) -> tuple[Losses, Statistics]:
        successor, values = successor_values(self, batch, through_successors), self.value(batch.features)
        alpha, outcomes = self.current_alpha(), (batch.rewards + successor - values).detach()
        reading = self.extraction.read(self, batch, values.detach(), alpha, train_policy)
        errors, held_out = reading.taken - outcomes, self.evidence.held_out(batch.groups)
        auxiliary = (reading.emphasis * (errors.square() * (1 - held_out)).sum(0)).mean(-1) / self.unit[:, 0]

        size, errors = self.evidence.advantage_size, errors.detach()
        with torch.no_grad():
            weights = 1 + self.shortfall(batch, reading, alpha) / size
        current, through = value_losses(self, batch, values, successor, weights, size)
        # This has a mean of 0 once the critics have caught up with V, and till then stops it overshooting.
        auxiliary = auxiliary + (errors.mean(0) * values).mean(-1)

        statistics = {"value": values.detach(), "successor": successor.detach(), "alpha": alpha}
        if train_policy:
            surprises = reading.gain * (outcomes - reading.usual)
            auxiliary = auxiliary + reading.policy_loss
            statistics |= {
                "errors": reading.taken.detach().mean(0),
                "weights": reading.weights,
                "outcome_size": outcomes.square().mean(-1, keepdim=True).sqrt(),
                "evidence": self.evidence.measure(reading.claims, errors, surprises, held_out),
                "policy_loss": reading.policy_loss,
            }
        return Losses(current, through, auxiliary), statistics

    def after_step(self, statistics: Statistics) -> None:
        if "evidence" not in statistics:
            return
        rows, evidence = self.progress.rows, self.evidence
        evidence.record(statistics["evidence"])
        self.reliability.copy_(evidence.reliability(rows, statistics["value"].shape[-1], self.significance))
        self.unit.lerp_(statistics["outcome_size"].clamp(min=MIN_UNIT), 1 / self.settings.memory)
        # Smoothing keeps luck out of a network. Where there is none to keep out, it would only blur.
        prior = self.policy_interval * (self.prior_rows / rows).minimum(self.max_decay)
        smoothing = prior * (1 - self.reliability) * ((evidence.noise_share - 1) / self.faint_share).exp()
        self.decay(self.critics.net.layers[::2], smoothing)
        self.decay(self.value.net.layers[:-2:2], smoothing * self.value_pace)
        self.decay(self.behaviour.net.layers[::2], prior * self.clone_decay)
        self.extraction.after_step(self)

    def metrics(self, statistics: Statistics) -> dict[str, Tensor]:
        return dual_metrics(statistics, self.settings.divergence, self.progress.value_unit) | {
            "policy_loss": statistics["policy_loss"],
            "reliability": self.reliability,
            "noise_share": self.evidence.noise_share,
        }

    def values(self, features: Tensor, masks: Tensor | None) -> Tensor:
        return self.value(features)

    def action_values(self, features: Tensor, actions: Tensor) -> Tensor:
        return self.value(features) + self.advantages(features, actions).mean(0)
