"""The interface of a learned model of the env, and what it shares with a planner."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

if TYPE_CHECKING:
    import torch

    from dualrl_plugins.data.replay import Replay, Transitions


@dataclass(kw_only=True)
class Context:
    """What a model-based agent lends its parts. It keeps the fields with defaults up to date."""

    policy: Any
    """The policy to improve in place. It has `observation_space` and `action_space`."""
    replay: Replay
    """The dataset and the latest collected transitions, as tensors."""
    gamma: float
    batch_size: int
    rng: np.random.Generator
    generator: torch.Generator
    """The agent seeds and saves both generators. Draw from no others."""
    online: bool
    """Whether more data will come. Without it, exploring gains nothing."""
    learning_rate: float | None = None
    """The scheduled rate for networks. None leaves it to each part."""
    observations: Any = None
    """Where the envs stand now, as a NumPy batch. None offline."""
    n_observed: int = 0
    """How many transitions the model has been given, a dataset's included."""
    period: int = 0
    """The timesteps that this replanning has to serve, which set its budget. At 0, networks do not learn."""
    unrest: float = 1.0
    """Falls from 1 near the end of a `learn`. It scales optimism and the policy's learning rate."""

    inherited: bool = False
    """Whether the policy came from another agent, so that its input scaling must stay as it is."""

    has_policy: bool = False
    """Whether the policy is worth keeping: it is inherited, or has been planned before."""

    def rate(self, default: float) -> float:
        return default if self.learning_rate is None else self.learning_rate

    def draw_slots(self, count: int) -> torch.Tensor:
        """Random slots of the replay. Online, newer rows are likelier: the policy goes where they are."""
        return self.replay.slots_by_age(self._draw_ages(count))

    def draw_start_slots(self, count: int) -> torch.Tensor:
        """Slots to start rollouts from. Online, an agent's context favours early rows of an episode."""
        return self.draw_slots(count)

    def _draw_ages(self, count: int) -> torch.Tensor:
        import torch

        shares = torch.rand(count, generator=self.generator, device=self.generator.device)
        ages = (shares.square_() if self.online else shares) * len(self.replay)
        return ages.long().clamp_(max=len(self.replay) - 1)


class Part:
    """A model or a planner. It is saved by name if it keeps each constructor argument as an attribute."""

    tabular: ClassVar[bool] = False
    """True for a part that works with `TabularPolicy`, False for one that works with networks."""
    context: Context

    @property
    def takes_steps(self) -> bool:
        """Whether it reads `batch_size` and `learning_rate`. If neither part does, the agent refuses them."""
        return not self.tabular

    def setup(self) -> None:
        """Build tables or networks, or raise `ValueError` for spaces that do not suit. `context` is set."""

    def metrics(self) -> dict[str, float]:
        """What to log now, under keys such as `train/tv`."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """All that is needed to go on: a tree of dicts, lists, scalars, arrays and tensors."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`, called after `setup`."""


class Model(Part, ABC):
    """A belief about the env's dynamics and rewards.

    It hands out *dynamics*, which the agent passes to a planner unread. A tabular model's are a
    `TabularMDP`, a list of them, or an `MDPBatch`. Any other model's are a simulator of tensors.
    """

    stale = False
    """Set in `observe` to ask for replanning before the planner's period ends. The agent clears it."""

    def observe(self, transitions: Transitions) -> None:
        """Take in NumPy rows: a whole dataset, or one step of each env. `context.replay` has them too."""

    def observe_starts(self, observations: Any) -> None:
        """Take in the first observations of episodes."""

    def fit(self) -> None:
        """Catch up with the data. Called at the start of each replanning."""

    def impartial(self) -> Model:
        """The fitted model without any caution that it plans with, for reading values off."""
        return self

    @abstractmethod
    def reference(self, optimistic: bool) -> Any:
        """Steady dynamics: the least-squares fit, or one that is a little hopeful where data is scarce."""

    @abstractmethod
    def sample(self, count: int | None, rng: np.random.Generator) -> Any:
        """The dynamics of `count` draws from the posterior. None leaves the number to the model."""
