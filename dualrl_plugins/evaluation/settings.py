"""The constants of the estimator for problems that are not tables."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class EstimatorSettings:
    # The critics
    members: int = 3
    width: int = 64
    batch_size: int = 256
    learning_rate: float = 5e-3
    weight_decay: float = 0.5
    max_updates: int = 1200
    min_updates: int = 240
    rows_per_update: int = 10
    """A small log gets fewer updates, or its noise would be learned."""
    rounds: int = 16
    """How often the targets are worked out afresh."""
    trace: float = 0.95
    """The share of a logged future that counts where the policy would have acted as the log did."""
    far_trace: float = 0.3
    """That share's factor where it would not have."""
    rare_power: float = 0.5
    """A row is drawn in proportion to its discrete action's chance, to minus this power."""
    ratio_ridge: float = 1e-3
    max_noise: float = 4.0
    """Weight decay and the ridge grow with the rewards' ratio of noise to signal, from 1 up to this."""

    # The checks
    probe_updates: int = 300
    hidden_share: float = 0.03
    """Of the variance of what a step brings. If the past explains more, the critics see the past."""

    # Room in the interval for errors that more rows of the same kind would not remove
    misfit_room: float = 0.12
    """Times the members' disagreement on each step's error, summed over the change in occupancy."""
    imbalance_room: float = 3.5
    """Times the flow that the ratios leave unexplained, in units of a step's expected reward's spread."""
    gain_room: float = 0.4
    """Times the gain: the further a policy is from the log, the more the networks' smoothing matters."""
    overshoot_room: float = 0.3
    """More, on the gain's far side only: networks shrink what they see little of towards the log."""
    hidden_overshoot_room: float = 2.0

    def for_noise(self, unexplained: float) -> EstimatorSettings:
        ratio = min(max(unexplained / max(1 - unexplained, 1e-9), 1.0), self.max_noise)
        return replace(self, weight_decay=self.weight_decay * ratio, ratio_ridge=self.ratio_ridge * ratio)

    def updates(self, rows: int) -> int:
        return min(max(rows // self.rows_per_update, self.min_updates), self.max_updates)
