"""What the dual objectives share on networks: scaling, the optimiser, and the guard against divergence."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dualrl_plugins.dual.batches import Batch, Batches
from dualrl_plugins.dual.equations import weights_spread
from dualrl_plugins.dual.objective import Objective
from dualrl_plugins.nn.actors import DiscreteActor
from dualrl_plugins.nn.adam import Adam
from dualrl_plugins.nn.mlp import MLP
from dualrl_plugins.nn.scaling import FITTING_ROWS
from dualrl_plugins.policies import NeuralPolicy
from dualrl_plugins.solvers.base import DualProblem, Losses

import os, json
H = json.loads(os.environ.get("H", "{}"))

ALPHA_RANGE = (1e-5, 10.0)  # in value units
SNAPSHOT_INTERVAL = 500
MOST_VALUE_EXCESS = 100  # times the largest return that the rewards allow


class DivergenceError(RuntimeError):
    """Training blew up. The agent holds its last good state."""


@dataclass
class Scalars:
    """The state of a run that is not a tensor."""

    seed: int
    updates: int = 0
    fitted_rows: int = 0
    value_unit: float = 1.0  # one unit of the networks' values, in the env's reward units
    largest_reward: float = 0.0
    lowest_return: float = 0.0
    highest_return: float = 0.0
    alpha: float = 0.1  # in value units, like `entropy`
    entropy: float = 0.0


class NetworkProblem(DualProblem):
    """A subclass builds `critics` and writes `_losses` and `_values`."""

    def __init__(
        self, objective: Objective, policy: NeuralPolicy, batches: Batches, generator: torch.Generator
    ) -> None:
        self.objective, self.policy, self.batches, self.generator = objective, policy, batches, generator
        self.actor = policy.actor
        self.discrete = isinstance(policy.actor, DiscreteActor)
        self.scalars = Scalars(seed=int(torch.randint(2**62, ())))
        self.learning_rate, self.online = 0.0, False
        self.starts: Any = None  # raw start observations, as tensors
        self.modules = nn.ModuleDict()
        self._build()
        self.modules.to(policy.device)
        trained = [*policy.parameters(), *self.modules.parameters()]
        self.optimiser = Adam(parameter for parameter in trained if parameter.requires_grad)
        self._mass = torch.full((batches.size,), 1 / batches.size, device=policy.device)
        self._latest: tuple[Tensor, Tensor, Tensor] | None = None
        self._snapshot: dict[str, Any] | None = None

    def _build(self) -> None:
        raise NotImplementedError

    def _losses(self, batch: Batch, through_successors: bool) -> Losses:
        raise NotImplementedError

    def _values(self, features: Tensor, fast: bool = False) -> Tensor:
        raise NotImplementedError

    def _critic(self, name: str, extra_inputs: int = 0, outputs: int = 1) -> MLP:
        """Layer norm bounds what a critic says off the data, which makes target networks unnecessary."""
        sizes = [self.policy.n_features + extra_inputs, *self.policy.net_arch, outputs]
        self.modules[name] = critic = MLP(sizes, self.policy.activation, normalise=H.get("ln", True), output_gain=0.1)
        return critic

    def _action_critic(self, name: str, outputs: int = 1) -> "ActionCritic":
        if self.discrete:
            return ActionCritic(self._critic(name, outputs=outputs * self.actor.size), outputs, discrete=True)
        return ActionCritic(self._critic(name, self.actor.size, outputs), outputs, discrete=False)

    def fit_scales(self) -> None:
        """Fit observations once. Follow the rewards' size each time that the data has doubled."""
        scalars, replay = self.scalars, self.batches.replay
        if len(replay) < 2 * scalars.fitted_rows:
            return
        if not scalars.fitted_rows:
            self.policy.scaler.fit(self._fitting_observations())
        unit = self._value_unit(replay.data.rewards)
        if scalars.fitted_rows:
            self._rescale(scalars.value_unit / unit)
        scalars.value_unit, scalars.fitted_rows = unit, len(replay)
        if self.objective.alpha is not None:
            scalars.alpha = self.objective.alpha / unit
        if self.objective.entropy is not None:
            scalars.entropy = self.objective.entropy / unit

    def _fitting_observations(self) -> Any:
        return self.batches.replay.data.observations

    def _value_unit(self, rewards: Tensor) -> float:
        """The typical reward times √horizon: values then span a few units, however sparse the rewards."""
        self.scalars.largest_reward = max(float(rewards.max()), -float(rewards.min()))
        self.scalars.lowest_return = min(float(rewards.min()),0)/(1-self.objective.gamma)
        self.scalars.highest_return = max(float(rewards.max()),0)/(1-self.objective.gamma)
        squares = sum(float(part.double().square().sum()) for part in rewards.split(FITTING_ROWS))
        return H.get("unit",1)*math.sqrt(squares / len(rewards) / (1 - self.objective.gamma)) or self.scalars.value_unit

    def _rescale(self, factor: float) -> None:
        """Keep every value as it is in reward units, while the unit changes."""
        self.scalars.alpha *= factor
        self.scalars.entropy *= factor
        for name, module in self.modules.items():
            if isinstance(module, MLP) and name in ("value", "backup", "action_value"):
                module.scale_output(factor)

    @property
    def alpha(self) -> float:
        """α in the env's reward units."""
        return self.scalars.alpha * self.scalars.value_unit if self.objective.alpha is None else self.objective.alpha

    def _nudge_alpha(self, log_factor: float) -> None:
        low, high = ALPHA_RANGE
        self.scalars.alpha = min(max(self.scalars.alpha * math.exp(log_factor), low), high)

    def _successor(self, batch: Batch, with_gradient: bool) -> Tensor:
        """γV(s'). V is held to the returns that the rewards allow, so that no error can feed on itself."""
        with torch.set_grad_enabled(with_gradient):
            values = self._values(self.policy.extract(batch.next_observations), fast=True)
            if H.get("clip",1) and not with_gradient and self.scalars.highest_return>self.scalars.lowest_return:
                values = values.clamp(self.scalars.lowest_return/self.scalars.value_unit, self.scalars.highest_return/self.scalars.value_unit)
            return batch.discounts * values

    def _start_term(self) -> Tensor | None:
        """(1 - γ)·E_d0[V], or None where it is telescoped."""
        if self.objective.telescope is not False or self.starts is None:
            return None
        count = len(next(iter(self.starts.values())) if isinstance(self.starts, dict) else self.starts)
        rows = torch.randint(count, (self.batches.size // 4 + 1,), generator=self.generator, device=self.policy.device)
        features = self.policy.features(map_leaves(lambda leaf: leaf[rows], self.starts))
        return (1 - self.objective.gamma) * self._values(features).mean()

    def losses(self, *, through_successors: bool = True) -> Losses:
        scalars = self.scalars
        if self._snapshot is None or scalars.updates % SNAPSHOT_INTERVAL == 0:
            self.check()
        batch = self.batches.get(scalars.seed, scalars.updates, scalars.value_unit, growing=self.online)
        return self._losses(batch, through_successors)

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
            scalars = self.scalars
            reward = scalars.largest_reward / scalars.value_unit + 10 * (scalars.alpha + scalars.entropy) + 1
            size = float(self._latest[0].abs().mean())
            if size > MOST_VALUE_EXCESS * reward / (1 - self.objective.gamma):
                self._give_up(f"values have reached {size * scalars.value_unit:.3g}, far beyond any return")
        self._snapshot = copy.deepcopy(self.state_dict() | {"policy": self.policy.state_dict()})

    def _give_up(self, cause: str) -> None:
        failed_at = self.scalars.updates
        if self._snapshot is not None:
            self.policy.load_state_dict(self._snapshot["policy"])
            self.load_state_dict(self._snapshot)
        self._latest = None
        raise DivergenceError(
            f"Training diverged at update {failed_at:,}: {cause}. The agent is back at update "
            f"{self.scalars.updates:,}, and can be used or saved. Try a lower learning_rate or a larger alpha."
        )

    @torch.no_grad()
    def values(self, observations: Any) -> Tensor:
        """V(s) in the env's reward units, for raw observations."""
        return self._values(self.policy.features(observations)).double() * self.scalars.value_unit

    def metrics(self) -> dict[str, float]:
        if self._latest is None:
            return {}
        values, errors, weights = self._latest
        unit = self.scalars.value_unit
        return weights_spread(weights, self._mass, self.objective.divergence) | {
            "train/alpha": self.scalars.alpha * unit,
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
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scalars = Scalars(**state["scalars"])
        self.modules.load_state_dict(state["modules"])
        self.optimiser.load_state_dict(state["optimiser"])


@dataclass
class ActionCritic:
    """A function of (s, a). Discrete actions index its outputs, and continuous ones join its inputs."""

    net: MLP
    outputs: int
    discrete: bool

    def __call__(self, features: Tensor, actions: Tensor, **how: bool) -> Tensor:
        """Shape (batch, outputs)."""
        if not self.discrete:
            return self.net.forward(torch.cat([features, actions], 1), **how)
        every = self.net.forward(features, **how).unflatten(1, (self.outputs, -1))
        return every.gather(2, actions[:, None, None].expand(-1, self.outputs, 1)).squeeze(2)
from dualrl_plugins.replay import map_leaves
