"""Dual-V* on a log."""

from dataclasses import dataclass

from torch import Tensor

from dualrl_plugins.interfaces.objective import Batch, Networks
from dualrl_plugins.objectives.extraction import Reading
from dualrl_plugins.objectives.settings import EvidenceSettings
from dualrl_plugins.objectives.tied import TiedToLog


class DualV(TiedToLog):
    """min_V (1 - γ)·E_d0[V] + α·E_dO[f*_p((B - V)/α)]. V never depends on an action that was not logged."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(EvidenceSettings):
        telescope: bool | None = None

    optional = frozenset({"start_features"})

    def setup(self, make: Networks) -> None:
        super().setup(make)
        if self.settings.telescope is False:
            self.needs |= {"start_features"}

    def shortfall(self, batch: Batch, reading: Reading, alpha: Tensor) -> Tensor:
        """w - 1, for w = f*_p'(A/α), on the scale of A."""
        if reading.normaliser is not None and not self.progress.follows_flow:
            # The same fixed point, without the noise of rare actions' large weights.
            return reading.normaliser
        size, weighting = self.evidence.advantage_size, self.extraction.weighting
        scale = size if self.progress.follows_flow else (alpha / weighting.rise).maximum(size / 2)
        return scale * (weighting(reading.taken.mean(0) / alpha) - 1)
