"""What the dual objectives share on networks: scaling, the optimiser, and the guard against divergence."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from dualrl_plugins.core.checks import DivergenceError
from dualrl_plugins.core.spaces import is_finite
from dualrl_plugins.data.replay import map_leaves
from dualrl_plugins.interfaces.dual_settings import DualSettings
from dualrl_plugins.interfaces.solver import DualProblem, Losses
from dualrl_plugins.losses import Estimates, dual_losses, weights_spread
from dualrl_plugins.nn.actors import DiscreteActor
from dualrl_plugins.nn.adam import Adam
from dualrl_plugins.nn.mlp import MLP
from dualrl_plugins.nn.policies import NeuralPolicy
from dualrl_plugins.nn.scaling import FITTING_ROWS
from dualrl_plugins.solvers.batches import Batch, Batches

MAX_WEIGHT = 100.0
DENSE_DIMENSIONS = 5
TRUST_RANGE = (1 / 3, 2.5)
REFIT_ROWS = 1000
SNAPSHOT_INTERVAL = 500
MAX_VALUE_EXCESS = 100  # times the largest return that the rewards allow


@dataclass
class Scalars:
    """The state of a run that is not a tensor."""

    seed: int
    updates: int = 0
    fitted_rows: int = 0
    value_unit: float = 1.0  # one unit of the networks' values, in the env's reward units
    lowest_reward: float = 0.0  # in value units, like all that follows
    highest_reward: float = 0.0
    alpha: float = 0.01
    entropy: float = 0.0


@dataclass
class ActionCritic:
    """Functions of (s, a). Discrete actions index the outputs, and continuous ones join the inputs."""

    net: MLP
    count: int
    discrete: bool

    def __call__(self, features: Tensor, actions: Tensor, **how: bool) -> Tensor:
        """Shape (batch, count). Rows of probabilities in place of discrete actions give expectations."""
        if not self.discrete:
            return self.net.forward(torch.cat([features, actions], 1), **how)
        if actions.is_floating_point():
            every = self.net.forward(features, **how).unflatten(1, (-1, self.count))
            return (every * actions[:, :, None]).sum(1)
        columns = actions[:, None]
        if self.count > 1:
            columns = columns * self.count + torch.arange(self.count, device=actions.device)
        return self.net.forward(features, **how).gather(1, columns)


class NetworkProblem(DualProblem):
    """A subclass writes `_build`, `_losses` and `_values`."""

    momentum = 0.9
    whitens = False  # whether a dataset's observations are decorrelated

    def __init__(
        self, objective: DualSettings, policy: NeuralPolicy, batches: Batches, generator: torch.Generator
    ) -> None:
        self.objective, self.policy, self.batches, self.generator = objective, policy, batches, generator
        self.actor = policy.actor
        self.discrete = isinstance(policy.actor, DiscreteActor)
        self.scalars = Scalars(seed=int(torch.randint(2**62, ())))
        self.learning_rate, self.online = 0.0, False
        self.starts: Any = None  # raw start observations, as tensors
        self.critics, self.modules = nn.ModuleDict(), nn.ModuleDict()  # only critics count in value units
        self.modules["critics"] = self.critics
        self._build()
        self.modules.to(policy.device)
        trained = (p for p in (*policy.parameters(), *self.modules.parameters()) if p.requires_grad)
        self.optimiser = Adam(trained, betas=(self.momentum, 0.999))
        self._mass = torch.full((batches.size,), 1 / batches.size, device=policy.device)
        self._latest: tuple[Tensor, ...] | None = None  # V, Bellman errors and weights
        self._snapshot: dict[str, Any] | None = None
        self._next_fit = 0  # in rows

    @property
    def peak_learning_rate(self) -> float:
        return 1e-3

    @cached_property
    def trust(self) -> float:
        """Above 1 where data can fill a critic's inputs, and less as they gain dimensions.

        Where it cannot, much of what sets actions apart is fitting error. A policy that chases it
        adds a little to V at each step, which the horizon multiplies.
        """
        if is_finite(self.policy.observation_space):
            return TRUST_RANGE[1]  # one-hot inputs leave no gaps to fill
        dimensions = self.policy.n_features + (0 if self.discrete else self.actor.size)
        return min(max(DENSE_DIMENSIONS / dimensions, TRUST_RANGE[0]), TRUST_RANGE[1])

    def _build(self) -> None:
        raise NotImplementedError

    def _losses(self, batch: Batch, through_successors: bool) -> Losses:
        raise NotImplementedError

    def _values(self, features: Tensor, fast: bool = False) -> Tensor:
        raise NotImplementedError

    def _target_values(self, features: Tensor) -> Tensor:
        """V(s') where it takes no gradient."""
        return self._values(features, fast=True)

    def _network(self, extra_inputs: int = 0, outputs: int = 1) -> MLP:
        """Layer norm bounds what a critic says off the data."""
        sizes = [self.policy.n_features + extra_inputs, *self.policy.net_arch, outputs]
        return MLP(sizes, self.policy.activation, normalise=True, output_gain=0.1)

    def _action_critic(self, name: str, count: int = 1, home: nn.ModuleDict | None = None) -> ActionCritic:
        size = self.actor.size
        net = self._network(outputs=count * size) if self.discrete else self._network(size, count)
        (self.critics if home is None else home)[name] = net
        return ActionCritic(net, count, self.discrete)

    # Scaling

    def fit_scales(self) -> None:
        """Follow the sizes of observations and rewards as the data grows, or is replaced on loading."""
        scalars, rows = self.scalars, self._count_rows()
        if rows < self._next_fit:
            return
        self._next_fit = rows + min(rows // 4 + 1, REFIT_ROWS)
        # An agent that was loaded without its data waits for enough new rows to judge by.
        grown = rows > (min(scalars.fitted_rows, REFIT_ROWS) if self.online else scalars.fitted_rows)
        if grown and (self.online or not scalars.fitted_rows):
            scaler, observations = self.policy.scaler, self._fitting_observations()
            scaler.fit(observations, widen=bool(scalars.fitted_rows))
            # Online, later rows leave the directions that the first kept to. An extractor may pick columns.
            if self.whitens and not self.online and self.policy.extractor is None:
                scaler.whiten(observations)
        self._fit_units(grown)
        scalars.fitted_rows = max(rows, scalars.fitted_rows)

    def _fit_units(self, grown: bool) -> None:
        scalars, (lowest, highest, typical) = self.scalars, self._reward_sizes()
        old = scalars.value_unit
        # The typical reward times √horizon: values then span a few units, however sparse the rewards.
        unit = typical / math.sqrt(1 - self.objective.gamma) or old
        if self._is_other_scale(unit / old):
            scalars.lowest_reward = scalars.highest_reward = 0.0
        elif not grown and scalars.lowest_reward <= lowest / old and highest / old <= scalars.highest_reward:
            return
        if scalars.lowest_reward or scalars.highest_reward:
            for critic in self.critics.values():
                critic.scale_output(old / unit)  # type: ignore[operator]
        scalars.value_unit = unit
        scalars.lowest_reward = min(lowest, scalars.lowest_reward * old) / unit
        scalars.highest_reward = max(highest, scalars.highest_reward * old) / unit
        self._take_given_weights()

    def _is_other_scale(self, ratio: float) -> bool:
        """Whether a dataset given on loading is in units to which the old values do not carry over."""
        return not (self.online or 1 / 2 < ratio < 2)

    def _count_rows(self) -> int:
        return self.batches.replay.n_added

    def _take_given_weights(self) -> None:
        """α and λ in value units, where the settings fix them."""
        scalars, unit = self.scalars, self.scalars.value_unit
        if self.objective.alpha is not None:
            scalars.alpha = self.objective.alpha / unit
        if self.objective.entropy is not None:
            scalars.entropy = self.objective.entropy / unit

    def _fitting_observations(self) -> Any:
        return self.batches.replay.data.observations

    def _reward_sizes(self) -> tuple[float, float, float]:
        """The lowest reward, the highest, and the root mean square."""
        rewards = self.batches.replay.data.rewards
        squares = sum(float(part.double().square().sum()) for part in rewards.split(FITTING_ROWS))
        return float(rewards.min()), float(rewards.max()), math.sqrt(squares / len(rewards))

    @property
    def alpha(self) -> float:
        """α in the env's reward units."""
        return self.objective.alpha or self.scalars.alpha * self.scalars.value_unit

    # Terms of the objective

    def _successor(self, batch: Batch, with_gradient: bool) -> Tensor:
        """γV(s'). V is held under the best possible return, so errors cannot feed on themselves."""
        with torch.set_grad_enabled(with_gradient):
            features = self.policy.extract(batch.next_observations)
            values = self._values(features, fast=True) if with_gradient else self._target_values(features)
            if not (with_gradient or self.objective.entropy or self.objective.budgets):
                values = values.clamp(max=self.scalars.highest_reward / (1 - self.objective.gamma))
            return batch.discounts * values

    def _start_features(self) -> Tensor:
        count = len(next(iter(self.starts.values())) if isinstance(self.starts, dict) else self.starts)
        rows = torch.randint(count, self._mass.shape, generator=self.generator, device=self.policy.device)
        return self.policy.features(map_leaves(lambda leaf: leaf[rows], self.starts))

    def _dual_losses(
        self, values: Tensor, anchors: Tensor, successor: Tensor, weights: Tensor, scale: float | None = None
    ) -> tuple[Tensor, Tensor]:
        objective, start = self.objective, None
        if objective.telescope is False and self.starts is not None:
            start = (1 - objective.gamma) * self._values(self._start_features(), fast=True).mean()
        estimates = Estimates(values, anchors, successor, start)
        current, following = dual_losses(estimates, weights, self._mass, follows_flow=objective.follows_flow)
        return (current, following) if scale is None else (scale * current, scale * following)

    # Updates

    def losses(self, *, through_successors: bool = True) -> Losses:
        scalars = self.scalars
        if self._snapshot is None or scalars.updates % SNAPSHOT_INTERVAL == 0:
            self.check()
        batch = self.batches.get(scalars.seed, scalars.updates, scalars.value_unit, growing=self.online)
        if (extractor := self.policy.extractor) is None:
            return self._losses(batch, through_successors)
        extractor.train()  # dropout and batch statistics belong to updates alone
        try:
            return self._losses(batch, through_successors)
        finally:
            extractor.eval()

    def gradients(self, loss: Tensor, *, retain_graph: bool = False) -> Sequence[Tensor]:
        if not math.isfinite(loss.item()):
            self._give_up("a loss is no longer finite")
        return self.optimiser.gradients(loss, retain_graph=retain_graph)

    def apply(self, gradients: Sequence[Tensor]) -> None:
        self.optimiser.step(gradients, self.learning_rate)
        self.scalars.updates += 1

    def check(self) -> None:
        """Keep the present state as the last good one, or go back to that and raise `DivergenceError`."""
        if not all(parameter.isfinite().all() for parameter in self.optimiser.parameters):
            self._give_up("a weight is no longer finite")
        if self._latest is not None:
            scalars, size = self.scalars, float(self._latest[0].abs().mean())
            reward = (
                1
                + scalars.highest_reward
                - scalars.lowest_reward
                + (self.objective.alpha or 0) / scalars.value_unit
            )
            if size > MAX_VALUE_EXCESS * reward / (1 - self.objective.gamma):
                self._give_up(f"values have reached {size * scalars.value_unit:.3g}, far beyond any return")
        self._snapshot = copy.deepcopy(self.state_dict() | {"policy": self.policy.state_dict()})

    def finish(self) -> None:
        """Raise unless the result is fit to use."""
        self.check()

    def _give_up(self, cause: str) -> NoReturn:
        failed_at = self.scalars.updates
        if self._snapshot is not None:
            self.policy.load_state_dict(self._snapshot["policy"])
            self.load_state_dict(self._snapshot)
        raise DivergenceError(
            f"Training diverged at update {failed_at:,}: {cause}. The agent is back at update "
            f"{self.scalars.updates:,}, and can be saved. Try a lower learning_rate or a larger alpha."
        )

    # Results

    @torch.no_grad()
    def values(self, observations: Any) -> Tensor:
        """V(s) in the env's reward units, for raw observations."""
        return self._values(self.policy.features(observations)).double() * self.scalars.value_unit

    def metrics(self) -> dict[str, float]:
        if self._latest is None:
            return {}
        values, errors, weights = self._latest
        unit, mass = self.scalars.value_unit, torch.full_like(weights, 1 / len(weights))
        return weights_spread(weights, mass, self.objective.divergence) | {
            "train/alpha": self.alpha,
            "train/bellman_error": float(errors.square().mean().sqrt()) * unit,
            "train/value": float(values.mean()) * unit,
            "train/learning_rate": self.learning_rate,
            "train/n_updates": self.scalars.updates,
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "scalars": dict(vars(self.scalars)),
            "modules": dict(self.modules.state_dict()),
            "optimiser": self.optimiser.state_dict(),
            "latest": self._latest or (),
            "learning_rate": self.learning_rate,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scalars, self._next_fit = Scalars(**state["scalars"]), 0
        self._take_given_weights()  # `load` can replace them
        self.modules.load_state_dict(state["modules"])
        self.optimiser.load_state_dict(state["optimiser"])
        self._latest = tuple(part.to(self.policy.device) for part in state["latest"]) or None
        self.learning_rate = state["learning_rate"]
