"""The interface of an objective: networks, and the losses that train them on a batch."""

import copy
import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from dualrl_plugins.interfaces.solver import Losses
from dualrl_plugins.nn.actors import Actor, make_actor
from dualrl_plugins.nn.critics import Critic, Value
from dualrl_plugins.nn.policies import NeuralPolicy

HOST_SETTINGS = ("momentum", "policy_interval", "n_steps", "reference_share", "final_share", "whitens")

type Statistics = dict[str, Tensor]


class Batch(NamedTuple):
    """Tensors of shape (runs, rows, ...), in the networks' units. A field that is not needed is None."""

    features: Any
    actions: Any
    masks: Any = None
    """True where an action is allowed. Given, like `next_masks`, whenever the data has masks."""
    rewards: Any = None
    discounts: Any = None
    """What multiplies the value of `next_features`: γ, or 0 where the step terminated."""
    next_features: Any = None
    next_masks: Any = None
    next_actions: Any = None
    continues: Any = None
    """1 where the data holds the next action, and 0 where `next_actions` only stands in for it."""
    noise: Any = None
    next_noise: Any = None
    """Standard normal draws, for `Distribution.choice`."""
    costs: Any = None
    start_features: Any = None
    start_masks: Any = None
    groups: Any = None
    """A number that the rows of one episode share, to hold episodes out by."""
    weights: Any = None
    """Each row's weight in the reference, with a mean of 1. See `Objective.reference_share`."""


class Rewards(NamedTuple):
    """The data's rewards, in the env's units."""

    lowest: float
    highest: float
    size: float
    """The root mean square."""
    horizon: float
    """The steps that count: 1 / (1 - the mean discount)."""
    level: float
    """The value of a typical step: the mean reward times the horizon."""
    spread: float
    """The root mean square of what a step gains or loses against that level."""
    return_range: float
    """The best episode's return less the worst one's, or 0 without episodes."""
    cost_sizes: tuple[float, ...] = ()
    """Each cost's root mean square, where they are needed."""


class Progress(nn.Module):
    """What the host tells an objective of its runs. The tensors have shape (runs, 1)."""

    value_unit: Tensor
    """One unit of the networks' values, in the env's reward units."""
    max_value: Tensor
    """The best return that the rewards allow."""
    learning_rate: Tensor
    policy_rate: Tensor
    """The policy's own learning rate."""
    updates: Tensor
    rows: Tensor
    pressure: Tensor
    """How many times the rewards' size the priced costs of any budgets have."""
    early_ends: Tensor
    """The share of a log's rows whose episode terminates well before the long ones end."""

    def __init__(self, gamma: float, online: bool, follows_flow: bool) -> None:
        super().__init__()
        self.gamma, self.online, self.follows_flow = gamma, online, follows_flow
        starts = {
            "value_unit": 1.0,
            "max_value": math.inf,
            "learning_rate": 0.0,
            "policy_rate": 0.0,
            "updates": 0.0,
            "rows": 1.0,
            "pressure": 0.0,
            "early_ends": 0.0,
        }
        for name, start in starts.items():
            self.register_buffer(name, torch.full((1, 1), start), persistent=False)


class Networks:
    """Builds networks that suit the policy's inputs, layers and kind of action."""

    def __init__(self, policy: NeuralPolicy) -> None:
        self._policy, self._sizes = policy, [policy.n_features, *policy.net_arch]

    def value(self, *, normalise: bool = True) -> Value:
        """V(s), of shape (runs, rows)."""
        return Value(self._sizes, self._policy.activation, normalise)

    def critic(
        self, count: int = 1, *, normalise: bool = True, dueling: bool = False, narrow: bool = False
    ) -> Critic:
        """`count` networks for Q(s, a), of shape (count, runs, rows).

        `dueling` is for discrete actions. `narrow` halves the hidden layers, down to a width of 64.
        """
        inputs, *widths = self._sizes
        sizes = [inputs, *(min(width, max(width // 2, 64)) if narrow else width for width in widths)]
        return self._policy.actor.make_critic(sizes, self._policy.activation, count, normalise, dueling)

    def actor(self) -> Actor:
        """A policy beside the agent's own, such as a clone of the log's."""
        return make_actor(self._policy.action_space, self._sizes, self._policy.activation)

    def target[M: nn.Module](self, network: M) -> M:
        """A copy that takes no gradient. Move it with `Objective.follow`."""
        return copy.deepcopy(network).requires_grad_(False)


class Objective(nn.Module, ABC):
    """Holds networks, and maps a batch to losses. The host samples, scales, optimises, saves and logs.

    Runs may be stacked, and updates replayed on a GPU. So read no tensor back, branch on no data, change
    state only in place, and give each buffer of two or more axes the run's as its first.
    """

    @dataclass(frozen=True, kw_only=True)
    class Settings:
        """Its fields are the agent's keyword arguments. Each float is also a (runs, 1) buffer of its name."""

    needs: frozenset[str] = frozenset()
    """The fields of `Batch` that it reads, beside features, actions and masks."""
    optional: frozenset[str] = frozenset()
    """Those that it can do without. Without next observations, each step ends."""
    has_successor_loss: ClassVar[bool] = False
    """Whether `losses` gives the gradient through V(s'), so that the choice of solver matters."""
    learning_rate: float = 1e-3
    """The default, which falls to 0 over a run."""
    momentum: float = 0.9
    policy_interval: int = 1
    """`train_policy` is true once in this many updates."""
    n_steps: int = 1
    """How many of an episode's steps a row of the batch spans."""
    reference_share: float = 1.0
    """The share of the rows that stay effective when `weights` favours the better episodes."""
    final_share: float = 0.0
    """The last share of an offline run, in which the default schedule lets only the policy learn."""
    whitens: bool = False
    """Whether a dataset's observations are decorrelated."""

    def __init__(self, settings: Any, actor: Actor, progress: Progress) -> None:
        super().__init__()
        self.settings, self.actor, self.progress = settings, actor, progress
        for field in dataclasses.fields(self.Settings):
            value = getattr(settings, field.name)
            if field.name in HOST_SETTINGS:
                setattr(self, field.name, value)
            elif (
                "float" in str(field.type)
                and isinstance(value, int | float)
                and not hasattr(self, field.name)
            ):
                self.register_buffer(field.name, torch.full((1, 1), float(value)), persistent=False)

    def idle_settings(self) -> set[str]:
        """Those that this kind of action or the other settings leave without effect. They are refused."""
        return set()

    def setup(self, make: Networks) -> None:
        """Build the networks, as attributes, or raise `ValueError` for an `actor` that does not suit."""

    @abstractmethod
    def losses(
        self, batch: Batch, *, through_successors: bool, train_policy: bool
    ) -> tuple[Losses, Statistics]:
        """Losses of shape (runs,), and any tensors that `after_step` and `metrics` need."""

    def paces(self) -> dict[nn.Module, Tensor]:
        """Networks that learn at another share of the learning rate than 1, with each run's share."""
        return {}

    def after_step(self, statistics: Statistics) -> None:
        """Move what gradients do not, such as targets and multipliers."""

    def metrics(self, statistics: Statistics) -> dict[str, Tensor]:
        """What to log, each as its mean, under `train/`."""
        return statistics

    def values(self, features: Tensor, masks: Tensor | None) -> Tensor:
        """V(s), of shape (runs, rows)."""
        raise NotImplementedError(f"{type(self).__name__} learns no values.")

    def action_values(self, features: Tensor, actions: Tensor) -> Tensor:
        """Q(s, a), of shape (runs, rows)."""
        raise NotImplementedError(f"{type(self).__name__} learns no action values.")

    def units(self, rewards: Rewards) -> tuple[float, float]:
        """The unit and the zero of the networks' values, which then span a few units however sparse."""
        return rewards.size * math.sqrt(rewards.horizon), 0.0

    def rescale(self, factor: float, shift: float) -> None:
        """The units have changed: make each value `factor` times what it was, plus `shift`."""
        for network in self.children():
            if isinstance(network, Value | Critic):
                network.rescale(factor, shift)

    def finish(self) -> None:
        """Raise if the result of `learn` is not fit to use."""

    def decay(self, parameters: Iterable[Tensor], strength: Tensor) -> None:
        """Shrink each run's `parameters` at `strength` times the learning rate."""
        kept = (-strength * self.progress.learning_rate).exp()
        for parameter in parameters:
            parameter.view(len(kept), -1).mul_(kept)

    @staticmethod
    def follow(target: nn.Module, network: nn.Module, rate: Tensor) -> None:
        """Move each run's `target` the share `rate` of the way to its `network`."""
        runs = len(rate)
        for slow, fast in zip(target.parameters(), network.parameters(), strict=True):
            slow.view(runs, -1).lerp_(fast.view(runs, -1), rate)


class Wrapper(Objective):
    """An objective that rewrites each batch before `inner` sees it."""

    def __init__(self, inner: Objective) -> None:
        super().__init__(inner.settings, inner.actor, inner.progress)
        self.inner = inner

    def setup(self, make: Networks) -> None:
        self.inner.setup(make)
        self.needs, self.optional = self.inner.needs, self.inner.optional
        for name in ("learning_rate", *HOST_SETTINGS):
            setattr(self, name, getattr(self.inner, name))

    def paces(self) -> dict[nn.Module, Tensor]:
        return self.inner.paces()

    def after_step(self, statistics: Statistics) -> None:
        self.inner.after_step(statistics)

    def values(self, features: Tensor, masks: Tensor | None) -> Tensor:
        return self.inner.values(features, masks)

    def action_values(self, features: Tensor, actions: Tensor) -> Tensor:
        return self.inner.action_values(features, actions)

    def units(self, rewards: Rewards) -> tuple[float, float]:
        return self.inner.units(rewards)

    def rescale(self, factor: float, shift: float) -> None:
        self.inner.rescale(factor, shift)
