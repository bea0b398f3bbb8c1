"""The settings of the dual agents."""

import dataclasses
from dataclasses import dataclass

from dualrl_agents.networks.agent import LearnerOptions
from dualrl_plugins.core.checks import check_number
from dualrl_plugins.divergences.base import Divergence


@dataclass(frozen=True, kw_only=True)
class NetworkTuning:
    """Each is for some objectives on networks, and None stands for that objective's default."""

    n_critics: int | None = None
    """The ensemble's size. Each member holds out that share of the episodes."""
    n_steps: int | None = None
    """The steps of an episode that a backup spans."""
    policy_interval: int | None = None
    """The critics' updates for each of the policy's."""
    reference_share: float | None = None
    """The share of the rows that stay effective when better episodes are cloned more. 1 clones all alike."""
    standard_errors: float | None = None
    """How much of the ensemble's spread an advantage must exceed before it counts. Tables have it too."""
    alpha_share: float | None = None
    """An automatic α, as a share of the typical advantage."""
    climb: float | None = None
    """A continuous action moves by this many times σ·slope/α, in the log's standard deviations σ."""
    reach: float | None = None
    """The most that it moves, in σ, when the critics are wholly reliable."""
    frontier: float | None = None
    """A doubted climb ends at states that are better than this share of the log's."""
    usual_doubt: float | None = None
    """Once V's errors may make up more than this share of the outcomes, a climb shortens."""
    end_credit: float | None = None
    """The share of a climb's doubt that is lifted where all of a log's episodes terminate early."""
    tether: float | None = None
    """How fast a continuous policy's weights decay towards those of the log's clone, in learning rates."""
    final_share: float | None = None
    """The last share of an offline run, in which only the policy learns, from an aim that stands still."""
    min_support: float | None = None
    """A discrete action is barred where the log took it less often than this share of its favourite."""
    lift: float | None = None
    """The ratio π/μ that a discrete action earns with an advantage of `alpha_share` typical ones."""
    significance: float | None = None
    """How many standard errors come off the critics' reliability."""
    stray_weight: float | None = None
    """The weight of a discrete policy's loss at states around and beyond the log's."""
    stray_reach: float | None = None
    """How far out those states lie, in differences between two logged ones."""
    memory: int | None = None
    """How many of the policy's updates the running evidence spans."""
    max_decay: float | None = None
    """The most that `prior_rows` over the data's rows counts for."""
    faint_reliability: float | None = None
    """As reliability falls from this to 0, a continuous policy becomes exactly the log's clone."""
    faint_share: float | None = None
    """The critics' decay falls by a factor of e for each such share of the outcomes that actions explain."""
    clone_decay: float | None = None
    """The share of the critics' fullest weight decay that the clone of the log gets."""
    smoothing: float | None = None
    """The noise on the continuous actions that a tied Dual-Q* backs up, as a share of π's own."""
    evenness: float | None = None
    """How much less discrete critics attend to states with large advantages, where outcomes are certain."""
    value_pace: float | None = None
    """The share of the learning rate at which a tied agent's V learns."""
    momentum: float | None = None
    """Adam's first β."""
    divergence_share: float | None = None
    """A free Dual-V*'s bound on E[f(w)], as a share of a greedy choice's among four actions."""
    alpha_rate: float | None = None
    """How fast a free agent's automatic α moves."""
    wide_updates: float | None = None
    """Over about this many updates, a free Dual-Q*'s continuous actions narrow to their `noise`."""
    target_rate: float | None = None
    """The share of the way that Q's slow copy moves in each update."""
    noise: float | None = None
    """The standard deviation of a free Dual-Q*'s continuous actions, as a share of their half range."""
    prior_rows: float | None = None
    """Tied critics' weights, or those of IL-Q*'s policy, decay as if a prior were worth this many rows."""


TUNING = tuple(field.name for field in dataclasses.fields(NetworkTuning))


@dataclass(frozen=True, kw_only=True)
class DualOptions(NetworkTuning, LearnerOptions):
    divergence: str | Divergence = "chi2"
    """A registered name or an instance."""
    alpha: float | str = "auto"
    """The weight of the divergence, in the env's reward units. "auto" sets it from the data."""
    entropy: float | str = "auto"
    """λ, the weight of the policy's entropy in Dual-Q* and IL-Q*. Dual-V* has none."""
    telescope: bool | None = None
    """Whether E_data[V(s) - γV(s')] stands in for the start term. None leaves it to the solver."""
    extraction: str = "auto"
    """How networks that are tied to a log get a policy: "cloning", "reverse_kl", or cloning with a climb."""
    tied: bool | None = None
    """Whether networks leave the data's policy only on evidence. None leaves it to the agent."""
    implicit_reward: bool | None = None
    """Whether IL-Q*'s networks leave the reward implicit in Q, as the tutorial does, with no other data."""
    reward_width: float | None = None
    """The recovered reward falls by a factor of e over this share of the mean distance between steps."""
    nearest_share: float | None = None
    """The share of the demonstrated steps that it is measured from: the nearest ones."""
    min_likeness: float | None = None
    """How like the demonstrations a lookalike's future is, as a share of their likeness to each other."""
    oversampling: float | None = None
    """How many times as often demonstrations and lookalikes are drawn, up to half of a batch."""
    alike_weight: float | None = None
    """Their share of the weight of what is cloned."""
    tilt: float | None = None
    """How strongly a table leans, among actions that its log cannot tell apart, to those that look better."""
    pooled_tries: float | None = None
    """How many of a table's tries of an action the variance of its whole state counts for."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alpha != "auto":
            check_number('alpha, unless it is "auto",', self.alpha)
        if self.entropy != "auto":
            check_number('entropy, unless it is "auto",', self.entropy)
        self.check_choice("telescope", None, True, False)
        self.check_choice("tied", None, True, False)
        self.check_choice("extraction", "auto", "cloning", "reverse_kl")
        self.check_choice("implicit_reward", None, True, False)
