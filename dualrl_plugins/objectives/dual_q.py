"""Dual-Q* on a log."""

from dataclasses import dataclass

from torch import Tensor

from dualrl_plugins.core.checks import check_number
from dualrl_plugins.interfaces.objective import Batch
from dualrl_plugins.nn.distributions import Distribution
from dualrl_plugins.objectives.extraction import Reading
from dualrl_plugins.objectives.settings import EvidenceSettings
from dualrl_plugins.objectives.tied import TiedToLog


class DualQ(TiedToLog):
    """Dual-Q* with the minimum over Q taken in closed form, Q = B - α·f'(π/μ).

    What is left for π is to maximise E_π[B] - α·D_f(π ‖ μ). V is π's own value, E_π[B - λ·log π], so that
    each of its improvements builds on the last.
    """

    @dataclass(frozen=True, kw_only=True)
    class Settings(EvidenceSettings):
        entropy: float = 0.0
        smoothing: float = 0.5

        def __post_init__(self) -> None:
            super().__post_init__()
            check_number("smoothing", self.smoothing)

    entropy: Tensor
    smoothing: Tensor

    def shortfall(self, batch: Batch, reading: Reading, alpha: Tensor) -> Tensor:
        """Noise on π's actions blurs a critic's narrow peaks."""
        policy = self.actor.forward(batch.features, batch.masks, allow_bfloat16=True)
        chosen = policy.choice(self.smoothing[..., None] * batch.noise)
        own = self.advantages(batch.features, chosen).mean(0)
        if self.settings.alpha is None:  # or the errors that π seeks out would pile up in V
            own = own.lerp(reading.taken.mean(0), self.extraction.doubt(self, batch))
        return own + alpha * self.entropy_bonus(policy, alpha)

    def entropy_bonus(self, policy: Distribution, alpha: Tensor) -> Tensor | float:
        if not self.settings.entropy:
            return 0.0
        return self.entropy / self.progress.value_unit / alpha * policy.entropy()
