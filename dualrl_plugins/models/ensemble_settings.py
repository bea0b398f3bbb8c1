"""The settings of the ensemble model."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from dualrl_plugins.core.checks import check_count, check_number
from dualrl_plugins.models.members import Known


@dataclass(eq=False)
class EnsembleSettings:
    n_members: int = 5
    hidden: Sequence[int] | None = None
    """The layer widths. None picks them by the size of the spaces."""
    updates_per_step: float = 2.0
    optimism: float = 0.25
    """Scales the bonus of the optimistic reference."""
    reward: Known | None = None
    termination: Known | None = None
    """If known: from tensors of observations, actions and next observations to a value for each row."""
    _: KW_ONLY
    pessimism: float = 1.0
    """Offline, the reward spreads that a step loses for each factor of e in the members' disagreement."""
    rate: float = 5e-3
    """The learning rate, unless the agent is given one."""
    weight_decay: float = 0.05
    member_batch_size: int = 128
    averaged_updates: int = 50
    averaged_parts: float = 5.0
    """The weights in use average so many updates, or the last of so many parts of a long fit."""
    folds_per_member: int = 4
    """A member never trains on one row in this many times `n_members`."""
    checked_rows: int = 256
    """The most of those that its error and its noise are measured on."""
    state_margin: float = 0.5
    reward_margin: float = 0.05
    """How far a prediction may go past the data, as a share of the data's range."""
    widest_range: float = 50.0
    """A column is scaled to span at most this, so that a rare jump does not become a huge number."""
    min_first_updates: int = 300
    max_updates: int = 10_000
    check_every: int = 500
    patience: int = 5
    """A fit stops after this many checks of the hold-out error that show no gain."""
    noise_floor: float = 0.05
    """Noise below this, in spreads, earns a row no more weight."""
    termination_weight: float = 4.0
    min_signal: float = 0.01
    """While the state explains less than this share of the reward's variance, there is nothing to exploit."""
    sparse_reward_bonus: float = 40.0
    sparse_reward_lead: float = 10.0
    """The bonus is then so many times larger, and starts at so many times less disagreement."""
    decay_rows: int = 1000
    min_decay: float = 0.4
    """Updates and optimism are scaled by √(`decay_rows` / rows), kept between `min_decay` and 1."""

    def __post_init__(self) -> None:
        self.n_members = check_count("n_members", self.n_members, least=2)
        if self.hidden is not None:
            self.hidden = [check_count("Each width in hidden", width) for width in self.hidden]
        for name in ("reward", "termination"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise ValueError(f"{name} must be a function of (observations, actions, next_observations).")
        counts = "member_batch_size", "averaged_updates", "min_first_updates", "max_updates", "check_every"
        for name in (*counts, "patience", "decay_rows", "folds_per_member", "checked_rows"):
            setattr(self, name, check_count(name, getattr(self, name)))
        for name in ("updates_per_step", "rate", "sparse_reward_lead", "min_decay"):
            check_number(name, getattr(self, name), open_low=True)
        weights = "optimism", "pessimism", "weight_decay", "termination_weight", "sparse_reward_bonus"
        for name in (*weights, "noise_floor", "min_signal", "state_margin", "reward_margin"):
            check_number(name, getattr(self, name))
        for name in ("averaged_parts", "widest_range"):
            check_number(name, getattr(self, name), 1)
