"""The constants of the estimator for problems that are not tables."""

from dataclasses import dataclass, fields, replace
from typing import Any

from dualrl_plugins.core.checks import check_count, check_number


def check_fields(settings: Any) -> None:
    """Whole numbers must be at least 1, and other numbers at least 0."""
    checks: dict[Any, Any] = {int: check_count, float: check_number}
    for field in fields(settings):
        if check := checks.get(field.type):
            object.__setattr__(settings, field.name, check(field.name, getattr(settings, field.name)))


class TrainsByRows:
    """Settings whose number of updates follows the rows, within bounds."""

    rows_per_update: int
    min_updates: int
    max_updates: int

    def updates(self, rows: int) -> int:
        return min(max(rows // self.rows_per_update, self.min_updates), self.max_updates)


@dataclass(frozen=True, kw_only=True)
class EstimatorSettings(TrainsByRows):
    # What is read
    max_rows: int = 200_000
    """In whole episodes. Networks this small learn no more from more."""
    max_columns: int = 256
    """Wider observations, such as images, are projected at random onto this many."""
    start_draws: int = 4096
    """Start states are repeated up to this number, for a policy that draws its actions."""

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
    round_rows: int = 32_000
    """A larger log takes turns, in runs of `run_length` rows."""
    run_length: int = 128
    trace: float = 0.95
    """The share of a logged future that counts where the policy would have acted as the log did."""
    far_trace: float = 0.3
    """That share's factor where it would not have."""
    rare_power: float = 0.5
    """A row is drawn in proportion to its discrete action's chance, to minus this power."""
    max_surprise: float = 6.0
    """No action counts as rarer than e to minus this."""
    value_unit: float = 4.0
    """Values are learned in this many spreads of a step's reward."""
    log_weight: float = 0.3
    """Of the logging policy's value in the critics' loss, where the policy's has 1."""
    reward_weight: float = 0.03

    # The occupancy ratios
    ratio_ridge: float = 1e-3
    imbalance_ridge: float = 1e-3
    whitening_ridge: float = 1e-4
    max_noise: float = 4.0
    """Weight decay and `ratio_ridge` grow with the rewards' ratio of noise to signal, from 1 up to this."""

    # The checks' own networks
    probe_updates: int = 300
    probe_rate: float = 1e-2
    hidden_share: float = 0.03
    """Of the variance of what a step brings. If the past explains more, the critics see the past."""
    fade: float = 0.8
    """Of the running means that stand for the past."""

    # The edge of the data
    loneliest: float = 0.001
    """The share of held-out rows whose actions set the edge."""
    chance_slack: float = 16.0
    """A discrete action is outside if it is this many times less likely than those..."""
    max_edge_chance: float = 0.01
    """...and less likely than this."""
    distance_slack: float = 1.5
    """A continuous action is outside if it is this many times further out than those."""
    range_slack: float = 0.25
    """A state is outside if a column is beyond its logged range by this share of that range."""
    leaving_slack: float = 0.02
    """The most of the policy's time that is forgiven, where a few rows alone show it leaving."""

    # Rollouts in a model of the log
    model_updates: int = 400
    model_rate: float = 0.025
    model_decay: float = 0.1
    max_remoteness: float = 4.0
    """A row counts by its state's mean square, within this factor of 1."""
    rollouts: int = 64
    """For each member."""
    rollout_steps: int = 120
    wall_share: float = 0.01
    """A column cannot pass an end of its range at which this share of the rows lie."""
    max_levels: int = 32
    """A column of at most this many values keeps to them."""
    drift_range_slack: float = 0.1
    """As `range_slack`, for where a rollout is astray."""
    drift_slack: float = 0.05
    """The share of their time that the policy's rollouts may spend astray, beyond twice the log's."""
    model_room: float = 0.25
    """Times the rollouts' gain: their error, where it is weighed against the critics'."""

    # The policy's own episodes
    opening: int = 30
    """Episodes are sorted by this many steps. Anything later would sort them by how they went."""
    min_own_episodes: int = 4
    min_own_length: int = 10
    foreign_errors: float = 3.0
    """The standard errors by which an opening must differ from the policy's, to be another's."""
    suspect_errors: float = 1.0
    """As that, where the rest of the episode is plainly another's."""
    same_errors: float = 4.0
    """The most by which the remaining episodes may differ in one test. In any of many, it is one more."""

    # Room in the interval for errors that more rows of the same kind would not remove
    misfit_room: float = 0.12
    """Times the members' disagreement on each step's error, summed over the change in occupancy."""
    imbalance_room: float = 2.0
    """Times the flow that the ratios leave unexplained, in units of a step's expected reward's spread."""
    gain_room: float = 0.4
    """Times the gain: the further a policy is from the log, the more the networks' smoothing matters."""
    overshoot_room: float = 0.3
    """More, on the gain's far side only: networks shrink what they see little of towards the log."""
    hidden_overshoot_room: float = 2.0
    unchecked_room: float = 6.0
    """Times what the rollouts miss of the log's own return. The critics see one step beyond the log alone."""

    def __post_init__(self) -> None:
        check_fields(self)
        check_count("members", self.members, least=2)

    def for_noise(self, unexplained: float) -> EstimatorSettings:
        ratio = min(max(unexplained / max(1 - unexplained, 1e-9), 1.0), self.max_noise)
        return replace(self, weight_decay=self.weight_decay * ratio, ratio_ridge=self.ratio_ridge * ratio)
