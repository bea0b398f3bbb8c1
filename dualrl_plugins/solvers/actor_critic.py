"""What the neural planners share: imagined rollouts, a critic, and both of CDPO's updates."""

import copy
import math
from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from dualrl_plugins.core.checks import DivergenceError, check_number
from dualrl_plugins.core.schedules import data_decay
from dualrl_plugins.data.replay import Transitions
from dualrl_plugins.interfaces.planner import Planner
from dualrl_plugins.interfaces.simulator import Simulator
from dualrl_plugins.nn.actors import DiscreteActor
from dualrl_plugins.nn.adam import Adam
from dualrl_plugins.nn.distributions import Categorical, Distribution, Gaussian
from dualrl_plugins.nn.guard import LastGood
from dualrl_plugins.nn.multiplier import Multiplier
from dualrl_plugins.nn.replays import WORTH_RECORDING, Replays, opts_in
from dualrl_plugins.nn.scaling import Standardise
from dualrl_plugins.solvers.actor_critic_settings import ActorCriticSettings
from dualrl_plugins.solvers.averaging import Averaging
from dualrl_plugins.solvers.log_tie import LogTie
from dualrl_plugins.solvers.planning_critic import PlanningCritic, lambda_returns, loss_by_ending
from dualrl_plugins.solvers.trust_region import kl_bound, retreat

MEASURED_ROWS = 1000
MAX_INPUT_GAIN = 2.0  # a column that wakes up should not swamp the rest


class Rollout(NamedTuple):
    """Imagined steps, as tensors of shape (steps, batch, ...). `features` has the last state too."""

    features: Tensor
    actions: Tensor
    rewards: Tensor
    discounts: Tensor
    first: Distribution
    """The policy at the first step."""

    @property
    def weights(self) -> Tensor:
        """The discounted chance of reaching each step, with a mean of 1."""
        discounts = self.discounts.detach()
        reached = torch.cat([torch.ones_like(discounts[:1]), discounts[:-1].cumprod(0)])
        return reached / reached.mean()


class ActorCritic(ActorCriticSettings, Planner):
    """Trains `actor` and a critic on rollouts that branch off the data. `n_steps` is their length now.

    The policy is a running average of `actor`. A subclass writes `_improve`.
    After a conservative update, `q` is the actor that it started from, and
    `visited` is the rollout of q under the reference on which the bound holds.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("updates_per_step", self.updates_per_step, open_low=not self.acts_with_model)

    @abstractmethod
    def _improve(self, dynamics: Simulator, count: int) -> None:
        """Make `count` updates against `dynamics`, through `_critic_step` and `_actor_step`."""

    def setup(self) -> None:
        self.policy = policy = self.context.policy
        if policy.extractor is not None:
            raise ValueError(f"{type(self).__name__} needs MlpPolicy, with no features extractor.")
        if isinstance(policy.action_space, spaces.MultiDiscrete):
            raise ValueError(f"{type(self).__name__} needs Discrete or Box actions, not MultiDiscrete ones.")
        self.discrete = isinstance(policy.actor, DiscreteActor)
        if not self.discrete:
            policy.actor.log_std.requires_grad_(False).fill_(math.log(self.noise))
        self._averaging = Averaging(policy.actor)
        self.actor: Any = self._averaging.actor
        self.critic = PlanningCritic(policy).to(policy.device)
        self.q = copy.deepcopy(self.actor).requires_grad_(False)
        self._actor_adam, self._critic_adam = (
            Adam(self.actor.net.parameters()),
            Adam(self.critic.parameters()),
        )
        self.multiplier = Multiplier(
            self.first_multiplier, (self.min_multiplier, self.max_multiplier), ()
        ).to(policy.device)
        self.warmup = self.warmup_per_dimension * (spaces.flatdim(policy.observation_space) + self.actor.size)
        self.n_steps = self.horizon or self.min_horizon
        self._bound, self._actor_rate, self._critic_rate, self._end_cost = torch.zeros(
            4, device=policy.device
        )
        self._is_bounded, self.replays = False, Replays(self.context.generator)
        self._n_scaled, self._kl = 0, 0.0
        self.tie: LogTie | None = None

    # The two updates

    def referential_update(self, dynamics: Any) -> None:
        self._kl = 0.0
        if self._prepare(dynamics):
            self._run(dynamics, None)
            self._hand_out()

    def conservative_update(self, samples: Any, reference: Any, eta: float) -> None:
        if not self._prepare(samples):
            return
        self.q.load_state_dict(self.actor.state_dict())
        with torch.no_grad():
            starts = self.draw_starts(reference, self.context.batch_size)
            self.visited = self.imagine(reference, starts, explore=False)
        self._run(samples, kl_bound(eta))
        self._kl = self._enforce(kl_bound(eta))
        self._hand_out()

    def _hand_out(self) -> None:
        self._averaging.add(self.context.period / self.n_phases, self.averaged_share)

    def _prepare(self, dynamics: Any) -> bool:
        """Whether there is anything to learn now."""
        if not isinstance(dynamics, Simulator):
            raise ValueError(
                f"{type(self).__name__} needs a model that hands out a Simulator, not {dynamics!r}."
            )
        if not (self.context.period and self.updates_per_step):
            return False
        replay = self.context.replay
        if not self.discrete:
            self.policy.actor.log_std.fill_(math.log(self.noise * self._decay() ** 0.5))
        if len(replay) >= self.refit_growth * self._n_scaled and not self.context.inherited:
            self._refit_scaler(replay.data.observations)
            self._n_scaled = len(replay)
        rows = replay.take(slice(0, len(replay), math.ceil(len(replay) / MEASURED_ROWS)))
        self.n_steps = self.horizon or self._suited_horizon(rows)
        if self.context.online:
            data = replay.data
            self._end_cost.fill_(
                self.end_aversion * loss_by_ending(data.rewards, data.terminations, self.context.gamma)
            )
        else:
            self._end_cost.zero_()
        if self.context.online or self.log_reach is None:
            self.tie = None
        elif self.tie is None:
            self.tie = LogTie(self.context, self).to(self.policy.device)
            if not self.context.has_policy:
                self.tie.clone_log()
            self.tie.measure(self.log_reach)
        self._averaging.resume()
        if not self.critic.scale:
            with torch.no_grad():
                rollout = self.imagine(dynamics, self.draw_starts(dynamics, self.context.batch_size))
            self.critic.start(rollout.rewards, rollout.discounts)
        return True

    @torch.no_grad()
    def _refit_scaler(self, observations: Tensor) -> None:
        """First layers make up for the change, or the policy would lurch whenever the data shifts."""
        scaler = self.policy.scaler
        if not (self.critic.scale and isinstance(scaler, Standardise)):
            return scaler.fit(observations)
        mean, spread = scaler.mean.clone(), scaler.spread.clone()
        scaler.fit(observations)
        gains = (scaler.spread / spread).clamp(max=MAX_INPUT_GAIN)
        shifts = ((scaler.mean - mean) / scaler.spread * gains).float()
        for weights, biases, *_ in (
            self.policy.actor.net.layers,
            self._averaging.leads,
            self.critic.q.net.layers,
        ):
            biases.add_(shifts @ weights[0, : len(gains)])
            weights[0, : len(gains)].mul_(gains[:, None])
        return None

    def _decay(self) -> float:
        return data_decay(self.context.n_observed, self.decay_rows, self.min_decay)

    def _suited_horizon(self, rows: Transitions) -> int:
        """The steps that the state takes to move by a few standard deviations.

        Where it moves slowly, one action changes the value by less than the critic's error, so the model
        must look far. Where it moves fast, long rollouts leave the data and exploit the model's errors.
        """
        scaler = self.policy.scaler
        change = float((scaler(rows.next_observations) - scaler(rows.observations)).square().mean().sqrt())
        return max(
            round(self.horizon_spreads / max(change, self.horizon_spreads / self.max_horizon)),
            self.min_horizon,
        )

    def _run(self, dynamics: Simulator, bound: float | None) -> None:
        context, self._is_bounded = self.context, bound is not None
        per_timestep = self.updates_per_step * self._decay() if context.online else 1
        count = math.ceil(per_timestep * context.period / self.n_phases)
        self._bound.fill_(bound or 0.0)
        self._actor_rate.fill_(context.rate(self.actor_rate * context.unrest) if context.unrest else 0.0)
        self._critic_rate.fill_(context.rate(self.critic_rate))
        self._set_up(self.replays, dynamics, self._critic_adam.steps_taken + count)
        self.replays.key = self.replays.key, self.n_steps, self._is_bounded, self.tie
        others = [
            *self.multiplier.buffers(),
            *self.critic.buffers(),
            *(self.tie.buffers() if self.tie else ()),
        ]
        last_good = LastGood(self._actor_adam, self._critic_adam, tensors=others)
        self._improve(dynamics, count)
        if not last_good.is_finite():
            last_good.restore()
            raise DivergenceError(
                "Planning blew up: the model's rollouts or the updates gave NaN or an infinity. The policy "
                "is back at its last good weights, and the agent can be saved. Check any reward function "
                "of yours, or try a lower learning_rate."
            )

    def _set_up(self, replays: Replays, dynamics: Simulator, repeats: float) -> None:
        """`repeats` must follow from what is saved, so that a resumed run makes the same choice."""
        allowed = self.policy.device.type == "cpu" and opts_in(self) and dynamics.is_replayable
        replays.is_on = allowed and repeats >= WORTH_RECORDING
        replays.key = self.context.gamma, repr(self), *map(id, self.policy.scaler.buffers())

    @torch.no_grad()
    def _enforce(self, bound: float) -> float:
        """The multiplier holds the bound only roughly, so pull the weights back towards q until it holds."""
        features, weights = self.visited.features[:-1].flatten(0, 1), self.visited.weights.flatten()
        anchor, reached = self.q(features), [p.clone() for p in self.actor.parameters()]

        def move(share: float) -> float:
            for weight, start, end in zip(self.actor.parameters(), self.q.parameters(), reached, strict=True):
                torch.lerp(start, end, share, out=weight)
            return float((weights * self.actor(features).kl(anchor)).mean())

        return retreat(move, bound)

    # Steps for subclasses

    def draw_starts(self, dynamics: Simulator, size: int) -> Tensor:
        """At least `size` observations from the data, in a number that `dynamics` takes."""
        draw = self.context.draw_start_slots if self.tie is None else self.tie.draw_slots
        slots = draw(math.ceil(size / dynamics.n_models) * dynamics.n_models)
        starts = self.context.replay.data.observations.index_select(0, slots)
        return starts.to(torch.promote_types(starts.dtype, torch.float32))

    def imagine(self, dynamics: Simulator, observations: Tensor, *, explore: bool = True) -> Rollout:
        """Follow the policy in `dynamics`, from each of the `observations`."""
        context, scaler = self.context, self.policy.scaler
        features, distributions, steps = [scaler.forward(observations)], [], []
        for _ in range(self.n_steps):
            distribution = self.actor.forward(features[-1], allow_bfloat16=True)
            if explore and self.discrete:
                mixed = distribution.mean() * (1 - self.noise) + self.noise / self.actor.size
                distribution = Categorical(mixed.log().nan_to_num())
            actions = distribution.sample(context.generator)
            observations, rewards, ended, _ = dynamics.step(
                observations, self.actor.to_env(actions), context.generator
            )
            features.append(scaler.forward(observations))
            distributions.append(distribution)
            steps.append((actions, rewards.float(), ended.float()))
        actions, rewards, terminations = map(torch.stack, zip(*steps, strict=True))
        rewards, discounts = rewards - self._end_cost * terminations, context.gamma * (1 - terminations)
        return Rollout(torch.stack(features), actions, rewards, discounts, distributions[0])

    def state_values(self, features: Tensor) -> Tensor:
        """V(s) = Q(s, the policy's best action), differentiable in the features alone."""
        outputs = self.actor.net.forward(features, allow_bfloat16=True, frozen=True)
        return self.critic.values(features, self._best(outputs))

    def _best(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1) if self.discrete else outputs.tanh()

    def _returns(self, rollout: Rollout) -> Tensor:
        values = self.state_values(rollout.features[1:].flatten(0, 1)).view_as(rollout.rewards)
        return lambda_returns(rollout.rewards, rollout.discounts, values, 1 - self.trace_decay / self.n_steps)

    @torch.no_grad()
    def _examples(self, rollout: Rollout, returns: Tensor) -> list[Tensor]:
        """Rows to train the critic on: features, actions, scaled targets and weights."""
        targets = self.critic.standardise(returns, self.rescale_rate)
        parts = rollout.features[:-1], rollout.actions, targets, rollout.weights
        return [part.detach().flatten(0, 1) for part in parts]

    def _critic_step(self, features: Tensor, actions: Tensor, targets: Tensor, weights: Tensor) -> None:
        loss = ((self.critic.forward(features, actions) - targets).square() * weights).mean()
        self._critic_adam.descend(loss, self._critic_rate)

    def _actor_step(self, loss: Tensor, features: Tensor, distribution: Distribution) -> None:
        """Descend `loss`, within the bound if there is one. `distribution` is the actor's at `features`."""
        if isinstance(distribution, Gaussian):
            loss = loss + self.saturation_weight * distribution.saturation().mean()
        if self.tie is not None:
            loss = loss + self.tie.penalty(features, distribution)
        if self._is_bounded:
            divergence = distribution.kl(self.q.forward(features, allow_bfloat16=True)).mean()
            loss = loss + self.multiplier.value * divergence
            self.multiplier.ascend(divergence / (self.kl_aim * self._bound) - 1, self.multiplier_rate)
        self._actor_adam.descend(loss, self._actor_rate)

    # Using and saving

    @torch.inference_mode()
    def explore(self, observations: Any, rng: np.random.Generator) -> np.ndarray:
        if self.acts_with_model or not self._averaging.timesteps:
            return self.act(observations, rng)
        distribution = self.actor(self.policy.features(self.policy.tensors(observations)))
        return self.actor.to_env(distribution.sample(self.context.generator)).cpu().numpy()

    @torch.no_grad()
    def values(self, observations: Any) -> np.ndarray:
        self._averaging.resume()
        return self.state_values(self.policy.features(self.policy.tensors(observations))).cpu().numpy()

    @torch.no_grad()
    def action_values(self, observations: Any, actions: np.ndarray) -> np.ndarray:
        features = self.policy.features(self.policy.tensors(observations))
        taken = self.actor.from_env(torch.as_tensor(actions, device=self.policy.device))
        return self.critic.values(features, taken).cpu().numpy()

    def metrics(self) -> dict[str, float]:
        return {
            "train/kl": self._kl,
            "train/kl_multiplier": float(self.multiplier.value),
            "train/value": float(self.critic.offset),
        } | ({"train/log_multiplier": float(self.tie.multiplier.value)} if self.tie else {})

    def state_dict(self) -> dict[str, Any]:
        return {
            "critic": dict(self.critic.state_dict()),
            "adams": [self._actor_adam.state_dict(), self._critic_adam.state_dict()],
            "figures": [float(self.multiplier.log_value), self._n_scaled, self._kl],
            "end_cost": self._end_cost.clone(),
            "averaging": [self._averaging.timesteps, *self._averaging.leads],
            "tie": self.tie and dict(self.tie.state_dict()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.replays.recorded.clear()
        self.critic.load_state_dict(state["critic"])
        for adam, saved in zip((self._actor_adam, self._critic_adam), state["adams"], strict=True):
            adam.load_state_dict(saved)
        self._end_cost.copy_(state["end_cost"])
        self._averaging.timesteps, *leads = state["averaging"]
        for lead, saved in zip(self._averaging.leads, leads, strict=True):
            lead.copy_(saved)
        self._averaging.resume()
        log_multiplier, self._n_scaled, self._kl = state["figures"]
        self.multiplier.log_value.fill_(log_multiplier)
        self.tie = state["tie"] and LogTie(self.context, self).to(self.policy.device)
        if self.tie is not None:
            self.tie.load_state_dict(state["tie"])
