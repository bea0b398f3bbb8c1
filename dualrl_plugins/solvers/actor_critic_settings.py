"""The settings that the neural planners share."""

import math
from dataclasses import KW_ONLY, dataclass

from dualrl_plugins.core.checks import check_count, check_number
from dualrl_plugins.nn.actors import LOG_STD_RANGE


@dataclass(eq=False)
class ActorCriticSettings:
    horizon: int | None = None
    """The steps in a rollout. None takes those in which the state moves by `horizon_spreads`."""
    updates_per_step: float = 1.0
    """The updates that an env step pays for, which CDPO's two phases share."""
    noise: float = 0.3
    """Continuous actions' spread, as a share of their half range, or the share of uniform discrete ones."""
    _: KW_ONLY
    actor_rate: float = 1e-3
    critic_rate: float = 1e-3
    """The learning rates, unless the agent is given one."""
    trace_decay: float = 0.6
    """Over a whole rollout: λ = 1 - this / horizon."""
    warmup_per_dimension: int = 50
    """The random steps at the start, for each dimension of the observation and the action."""
    horizon_spreads: float = 3.0
    min_horizon: int = 3
    max_horizon: int = 10
    saturation_weight: float = 0.01
    """The penalty on mean actions far into tanh's flat ends."""
    end_aversion: float = 2.0
    """Online, a failure costs so many times the return that it loses, beside losing it."""
    averaged_share: float = 0.1
    """The policy that is handed out averages the trained one over this last share of the timesteps."""
    kl_aim: float = 0.5
    """KL climbs from 0 in each update, so its mean over the steps should be this share of the bound."""
    multiplier_rate: float = 0.05
    first_multiplier: float = 0.1
    min_multiplier: float = 1e-4
    max_multiplier: float = 1e4
    """The weight on KL: how fast it moves, where it starts, and what it stays between."""
    log_reach: float | None = 0.05
    """Offline, scales how far the policy may go from a clone of the log. None trusts the model."""
    max_cloning_updates: int = 8000
    """The log is cloned first, in an update for every four rows, up to this many."""
    reference_share: float = 0.4
    """The share of a log's rows that stay effective, as continuous actions' clone favours better episodes."""
    rescale_rate: float = 0.05
    """The share of the way that the critic's units move to those of each rollout's returns."""
    refit_growth: float = 1.05
    """The policy's input scaling is refitted when the data has grown by this factor."""
    decay_rows: int = 1000
    min_decay: float = 0.4
    """Updates and the noise's variance are scaled by √(`decay_rows` / rows), between `min_decay` and 1."""

    def __post_init__(self) -> None:
        self.horizon = None if self.horizon is None else check_count("horizon", self.horizon)
        check_number("noise", self.noise, *map(math.exp, LOG_STD_RANGE))
        if self.log_reach is not None:
            check_number("log_reach", self.log_reach, open_low=True)
        check_number("trace_decay", self.trace_decay, 0, 1)
        check_number("saturation_weight", self.saturation_weight)
        check_number("end_aversion", self.end_aversion)
        check_number("averaged_share", self.averaged_share, 0, 1)
        if self.reference_share != 1:
            check_number("reference_share, unless it is 1,", self.reference_share, 0, 1, open_low=True)
        check_number("rescale_rate", self.rescale_rate, 0, 1)
        check_number("refit_growth", self.refit_growth, 1)
        check_number("min_multiplier", self.min_multiplier, open_low=True)
        check_number("max_multiplier", self.max_multiplier, self.min_multiplier)
        check_number("first_multiplier", self.first_multiplier, self.min_multiplier, self.max_multiplier)
        self.max_cloning_updates = check_count("max_cloning_updates", self.max_cloning_updates, least=0)
        for name in ("warmup_per_dimension", "min_horizon", "decay_rows"):
            setattr(self, name, check_count(name, getattr(self, name)))
        self.max_horizon = check_count("max_horizon", self.max_horizon, least=self.min_horizon)
        for name in (
            "actor_rate",
            "critic_rate",
            "horizon_spreads",
            "kl_aim",
            "multiplier_rate",
            "min_decay",
        ):
            check_number(name, getattr(self, name), open_low=True)
