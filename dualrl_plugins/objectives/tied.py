"""What Dual-V* and Dual-Q* share on a log: where it has no evidence, do what it did."""

import math
from typing import Any

import torch
from torch import Tensor

from dualrl_plugins.interfaces.objective import Batch, Networks, Objective, Rewards, Statistics
from dualrl_plugins.losses import dual_metrics
from dualrl_plugins.nn.actors import DiscreteActor
from dualrl_plugins.nn.distributions import Distribution
from dualrl_plugins.objectives.evidence import Evidence
from dualrl_plugins.objectives.extraction import ContinuousExtraction, DiscreteExtraction, Reading
from dualrl_plugins.objectives.settings import EvidenceSettings

MIN_RELIABILITY = 1e-4


class TiedToLog(Objective):
    """Holds critics B(s, a), regressed on r + γV(s'), and a clone μ of the log. A subclass supplies V."""

    Settings: Any = EvidenceSettings
    needs = frozenset({"rewards", "next_features", "groups", "weights", "noise"})
    whitens, learning_rate = True, 2e-3
    alpha: Tensor
    alpha_share: Tensor
    standard_errors: Tensor
    reach: Tensor
    min_support: Tensor
    weight_decay: Tensor
    reliability: Tensor
    climb: Tensor

    def setup(self, make: Networks) -> None:
        settings = self.settings
        self.critics, self.behaviour = make.critic(settings.n_critics, dueling=True), make.actor()
        self.evidence = Evidence(settings.n_critics)
        self.register_buffer("reliability", torch.zeros(1, 1))
        self.extraction = (
            DiscreteExtraction if isinstance(self.actor, DiscreteActor) else ContinuousExtraction
        )(self)

    def units(self, rewards: Rewards) -> tuple[float, float]:
        """Values are centred, or their common level would dwarf the differences between actions."""
        return max(rewards.spread, rewards.size / 100) * math.sqrt(rewards.horizon), rewards.level

    def current_alpha(self) -> Tensor:
        """α in the networks' units. Unless it is given, it grows without limit as the evidence vanishes."""
        if self.settings.alpha is not None:
            return self.alpha / self.progress.value_unit
        share = self.alpha_share * (1 if self.progress.follows_flow else self.extraction.alpha_factor)
        return share * self.evidence.advantage_size / self.reliability.clamp(min=MIN_RELIABILITY)

    def entropy_bonus(self, policy: Distribution, alpha: Tensor) -> Tensor | float:
        return 0.0

    def fit(
        self, batch: Batch, successor: Tensor, values: Tensor | None, train_policy: bool
    ) -> tuple[Reading, Tensor, Statistics]:
        """The critics' reading of `batch`, the loss that regresses them, and the batch's evidence."""
        alpha, successor = self.current_alpha(), successor.detach()
        reading, targets = (
            self.extraction.read(self, batch, alpha, values, train_policy),
            batch.rewards + successor,
        )
        errors, held_out = reading.taken - targets, self.evidence.held_out(batch.groups)
        loss = (errors.square() * (1 - held_out)).sum(0).mean(-1)
        statistics = {"successor": successor, "backup": reading.taken.detach().mean(0), "alpha": alpha}
        if reading.weights is not None:
            statistics["weights"] = reading.weights
        if train_policy:
            terms = self.evidence.measure(
                reading.advantages, reading.gain * (targets - reading.usual), held_out
            )
            statistics |= {"evidence": terms, "policy_loss": reading.policy_loss}
        return reading, loss, statistics

    def after_step(self, statistics: Statistics) -> None:
        if "evidence" in statistics:
            self.evidence.record(statistics["evidence"])
            self.reliability.copy_(
                self.evidence.reliability(self.progress.rows, statistics["backup"].shape[-1])
            )
            self.decay(self.critics.net.layers[::2], self.policy_interval * self.weight_decay)

    def metrics(self, statistics: Statistics) -> dict[str, Tensor]:
        found = statistics | {"errors": statistics["backup"] - statistics["value"]}
        return dual_metrics(found, self.settings.divergence, self.progress.value_unit) | {
            "policy_loss": statistics["policy_loss"],
            "reliability": self.reliability,
        }

    def action_values(self, features: Tensor, actions: Tensor) -> Tensor:
        return self.critics(features, actions).mean(0)
