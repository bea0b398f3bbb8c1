"""A posterior over dynamics, held as an ensemble of probabilistic networks."""

import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import Tensor
from torch.nn import functional

from dualrl_plugins.core.checks import DivergenceError
from dualrl_plugins.core.schedules import data_decay
from dualrl_plugins.data.replay import Transitions
from dualrl_plugins.interfaces.model import Model
from dualrl_plugins.models.columns import Columns
from dualrl_plugins.models.ensemble_settings import EnsembleSettings
from dualrl_plugins.models.members import (
    Members,
    Reference,
    disagreement,
    ending_logits,
    layers_of,
    make_members,
    noise_scale,
    run_members,
    split,
)
from dualrl_plugins.models.units import Units
from dualrl_plugins.nn.adam import Adam, flatten
from dualrl_plugins.nn.guard import LastGood
from dualrl_plugins.nn.replays import WORTH_RECORDING, Replays, opts_in

BATCHES_AT_ONCE = 8
ONE_SIGMA = math.erf(2**-0.5)
BLOWN_UP = 1e3  # a hold-out error, in spreads
CHUNK = 100_000


class Check(NamedTuple):
    """What held-out rows show, in spreads of the targets."""

    error: float = math.inf
    disagreement: float = 0.0
    signal: float = 0.0
    """The variance of the predicted reward that is due to the state."""


class Ensemble(EnsembleSettings, Model):
    """`n_members` networks, each predicting the change of state, the reward, their noise, and termination.

    Each member holds out its own fold of the data, which measures its error and calibrates its noise.
    The arguments are the fields of `EnsembleSettings`.
    """

    is_replayable = True

    def setup(self) -> None:
        policy = self.context.policy
        space = policy.observation_space
        if not isinstance(space, spaces.Box) or is_image_space(space):
            raise ValueError(
                f"The ensemble model needs Box observations that are not images, not {space}. Use "
                "TabularPolicy for Discrete ones, and Gymnasium's FlattenObservation for a Dict or a Tuple."
            )
        size = spaces.flatdim(space)
        n_inputs = size + policy.actor.size
        hidden = [64 if n_inputs <= 10 else 192] * 3 if self.hidden is None else self.hidden
        self.network = make_members(self.n_members, [n_inputs, *hidden, 2 * (size + 1) + 1]).to(policy.device)
        self._learner = copy.deepcopy(self.network)
        self._weights = flatten(self.network.layers)
        self._adam = Adam(self._learner.parameters(), betas=(0.9, 0.99), weight_decay=self.weight_decay)
        self._states, self._targets = Columns(size), Columns(size + 2)
        self._fitted = copy.deepcopy([self._states, self._targets])  # as they were at the last fit
        self._pending: list[tuple[np.ndarray, ...]] = []
        self.calibration = torch.ones(size + 1, device=policy.device)
        self.check, self._replays = Check(), Replays()

    def observe(self, transitions: Transitions) -> None:
        for start in range(0, len(transitions.rewards), CHUNK):
            rows = transitions.rows(slice(start, start + CHUNK))
            self._pending.append((rows.observations, rows.next_observations, rows.rewards, rows.terminations))
            if len(rows.rewards) == CHUNK:
                self._tally()

    def _tally(self) -> None:
        """Add the pending rows to the statistics. One at a time, that would cost more than an env's step."""
        if self._pending:
            *pair, rewards, terminations = map(np.concatenate, zip(*self._pending, strict=True))
            states, following = (part.reshape(len(part), -1).astype(float) for part in pair)
            self._states.add(np.concatenate([states, following]))
            self._targets.add(np.column_stack([following - states, rewards, terminations]))
            self._pending.clear()

    def fit(self) -> None:
        self._tally()
        n_fitted = self._fitted[1].count
        n_new = self._targets.count - n_fitted
        if n_new and self.context.period:
            count = math.ceil(self.updates_per_step * self._decay() * n_new)
            count = count if n_fitted else max(count, self.min_first_updates)
            self.units = Units(self._states, self._targets, self.context.policy, self)
            self._train(min(count, self.max_updates))
            self._fitted = copy.deepcopy([self._states, self._targets])

    def _decay(self) -> float:
        return data_decay(self.context.n_observed, self.decay_rows, self.min_decay)

    def reference(self, optimistic: bool) -> Reference:
        optimism, usual = self.optimism * self._decay() * optimistic, self.check.disagreement
        if not (self.context.online or optimistic):
            return Reference(self, -self.pessimism, usual)
        if self.check.signal < self.min_signal and not self.units.can_end:
            return Reference(self, optimism * self.sparse_reward_bonus, usual / self.sparse_reward_lead)
        return Reference(self, optimism * self.context.unrest, usual)

    def sample(self, count: int | None, rng: np.random.Generator) -> Members:
        judge = None if self.context.online else self.reference(optimistic=False)
        return Members(self, rng.permutation(self.n_members)[:count].tolist(), judge)

    def _train(self, count: int) -> None:
        """`network` is a running average of the learner, whose high rate makes it quick but jittery.

        A long fit keeps its best weights, and may stop early.
        """
        flat, replays = self._weights, self._replays
        replays.is_on = flat.is_cpu and opts_in(self) and self._adam.steps_taken + count >= WORTH_RECORDING
        replays.key = self.noise_floor, self.termination_weight, self.units.can_end
        last_good = LastGood(self._adam)
        best, least_error, waited = flat.clone(), math.inf, 0
        for done, batch in enumerate(self._batches(count)):
            share = 1 / max(self.averaged_updates, done / self.averaged_parts)
            replays(self._update, flat.new_tensor([self.context.rate(self.rate), share]), *batch)
            if (count - done - 1) % self.check_every:
                continue
            check, calibration = self._check()
            error = check.error
            if not error < BLOWN_UP:
                last_good.restore()
                flat.copy_(best)
                raise DivergenceError(
                    f"The ensemble blew up: its hold-out error is {error:.3g} standard deviations. It is "
                    "back at its last good weights, and the agent can be saved. Try a lower learning_rate."
                )
            waited += 1
            if error < least_error:
                best, least_error, waited = flat.clone(), error, 0
                self.check, self.calibration = check, calibration
            elif waited == self.patience:
                break
        flat.copy_(best)

    def _update(self, rates: Tensor, *batch: Tensor) -> None:
        self._adam.descend(self._loss(*batch), rates[0])
        self._weights.lerp_(self._adam.flat, rates[1])

    def _batches(self, count: int) -> Iterator[tuple[Tensor, ...]]:
        """Each member's rows, with weights that are 0 on its own fold. Gathering many at once is faster."""
        members = torch.arange(self.n_members, device=self.context.policy.device)[:, None]
        for start in range(0, count, BATCHES_AT_ONCE):
            shape = min(count - start, BATCHES_AT_ONCE), self.n_members, self.member_batch_size
            slots = self.context.draw_slots(math.prod(shape)).view(shape)
            weights = (slots % (self.folds_per_member * self.n_members) != members) / slots[0].numel()
            yield from zip(*self._rows(slots), weights, strict=True)

    def _loss(self, inputs: Tensor, targets: Tensor, ended: Tensor, weights: Tensor) -> Tensor:
        """Least squares, weighted by the inverse of the noise, which is itself fitted to |error|."""
        means, raw_noise, logits = split(run_members(layers_of(self._learner), inputs))
        errors, noise = means - targets, noise_scale(raw_noise)
        losses = (
            errors.square() / (2 * (noise.detach() + self.noise_floor))
            + noise
            - errors.detach().abs() * noise.log()
        ).sum(2)
        if self.units.can_end:
            logits = ending_logits(logits[..., 0])
            surprise = functional.binary_cross_entropy_with_logits(logits, ended, reduction="none")
            losses = losses + self.termination_weight * surprise
        return (losses * weights).sum()

    def held_out(self) -> Tensor:
        """(members, rows): an even spread of the replay's slots that each member never trains on."""
        n_rows, n_folds = len(self.context.replay), self.folds_per_member * self.n_members
        stride = n_folds * math.ceil(n_rows / n_folds / self.checked_rows)
        firsts = torch.arange(0, max(n_rows - self.n_members + 1, 1), stride)
        return ((firsts + torch.arange(self.n_members)[:, None]) % n_rows).to(self.context.policy.device)

    @torch.no_grad()
    def _check(self) -> tuple[Check, Tensor]:
        """The figures, and the factor for each target that makes ±noise cover 68% of held-out errors."""
        inputs, targets, _ = self._rows(self.held_out())
        layers, size = layers_of(self.network), targets.shape[2] - 1
        means, raw_noise, _ = split(run_members(layers, inputs))
        errors, noise = means - targets, noise_scale(raw_noise)
        rows = inputs[:, :: math.ceil(self.n_members * inputs.shape[1] / self.checked_rows)]
        shift, rows = rows.shape[1] // 2, rows.flatten(0, 1)
        elsewhere = torch.cat([rows[:, :size].roll(shift, 0), rows[:, size:]], dim=1)
        here, there = (
            split(run_members(layers, x.expand(self.n_members, -1, -1)))[0] for x in (rows, elsewhere)
        )
        check = Check(
            error=float(errors.square().mean().sqrt()),
            disagreement=float(disagreement(here, here.mean(0)).mean(1).sqrt().mean()),
            signal=float((here - there)[..., -1].mean(0).square().mean() / 2),
        )
        return check, (errors.abs() / noise).flatten(0, 1).quantile(ONE_SIGMA, dim=0)

    def _rows(self, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Scaled inputs, scaled targets and terminations, whose leading axes are those of `slots`."""
        rows = self.context.replay.take(slots.flatten())
        inputs, targets = self.units.inputs(rows.observations, rows.actions), self.units.targets(rows)
        shape = slots.shape
        return inputs.view(*shape, -1), targets.view(*shape, -1), rows.terminations.view(shape).float()

    def metrics(self) -> dict[str, float]:
        return {"train/model_error": self.check.error, "train/disagreement": self.check.disagreement}

    def state_dict(self) -> dict[str, Any]:
        self._tally()
        return {
            "weights": self._weights,
            "learner": self._adam.flat,
            "adam": self._adam.state_dict(),
            "columns": [vars(columns) for columns in (self._states, self._targets, *self._fitted)],
            "calibration": self.calibration,
            "check": self.check,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pending.clear()
        self._weights.copy_(state["weights"])
        self._adam.flat.copy_(state["learner"])
        self._adam.load_state_dict(state["adam"])
        for columns, saved in zip(
            (self._states, self._targets, *self._fitted), state["columns"], strict=True
        ):
            vars(columns).update(saved)
        self.calibration.copy_(state["calibration"])
        self.check = Check(*state["check"])
        states, targets = self._fitted
        if targets.count:
            self.units = Units(states, targets, self.context.policy, self)
