"""The settings of the model-based agents."""

from dataclasses import dataclass

from dualrl_agents.options import Options
from dualrl_plugins.core.checks import check_number
from dualrl_plugins.interfaces.model import Model
from dualrl_plugins.interfaces.planner import Planner

NETWORK_SETTINGS = (
    "anneal_share",
    "min_anneal_steps",
    "min_anneal_factor",
    "min_start_weight",
    "min_start_weight_with_ends",
    "refill_rows",
)


@dataclass(frozen=True, kw_only=True)
class ModelBasedOptions(Options):
    model: str | Model = "auto"
    """A registered name or an instance. "auto" is `dirichlet` for tables, else `ensemble`."""
    solver: str | Planner = "auto"
    """A registered name or an instance. "auto" is `policy_iteration` for tables. For networks it is
    `backprop`, or `dyna` with Discrete actions."""
    replan_every: int | None = None
    """Timesteps between replannings. None leaves it to the solver and the model."""
    learning_starts: int | None = None
    """How many transitions to have, a dataset's included, before planning. None leaves it to the solver."""
    anneal_share: float = 0.3
    """The last share of a `learn`, over which networks' optimism and learning rate fall."""
    min_anneal_steps: int = 60
    """They do not fall where that would take fewer timesteps than this."""
    min_anneal_factor: float = 0.05
    """What they fall to, as a share of where they started."""
    min_start_weight: float = 0.02
    """The least that a row late in an episode counts as the start of a rollout."""
    min_start_weight_with_ends: float = 0.25
    """The same, once an episode has terminated."""
    refill_rows: int = 1000
    """The rows that an agent loaded without its data collects before its networks learn again."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("replan_every")
        self.check_counts("learning_starts", "refill_rows", least=0)
        self.check_counts("min_anneal_steps")
        check_number("anneal_share", self.anneal_share, 0, 1)
        check_number("min_anneal_factor", self.min_anneal_factor, 0, 1)
        for name in ("min_start_weight", "min_start_weight_with_ends"):
            check_number(name, getattr(self, name), open_low=True)
