"""Rollouts in a model of the log, which show where a policy's small steps add up to.

The critics see one step beyond the log and no further. So they miss a policy that drifts away by steps that
are each familiar, as one does that orders a little more than it sells.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dualrl_plugins.evaluation.descent import train
from dualrl_plugins.evaluation.probes import Clone, Range
from dualrl_plugins.evaluation.settings import EstimatorSettings
from dualrl_plugins.evaluation.steps import Steps
from dualrl_plugins.nn.mlp import MLP

REWARD, ENDING = -2, -1  # the outcomes that follow the change in each column
NOISE_ROWS, SAMPLE_ROWS = 4096, 50_000
RIDGE = 1e-2
SIZE_LIMITS = 0.05, 3.0  # of the noise, in spreads of the linear fit's errors
TAIL = 0.2  # the last share of a rollout, whose rates are taken to go on
FARTHEST = 0.5  # beyond a column's range, in widths of it. Further out, a model says nothing
MAX_NOISE = 8.0  # in typical sizes


class Course(NamedTuple):
    """How a policy's rollouts went, in each member of the model."""

    returns: np.ndarray
    astray: np.ndarray
    """The discounted share of their time that they spent outside the logged range."""


class Weights(NamedTuple):
    """Of each row."""

    shares: Tensor
    """How often a network draws it."""
    corrections: Tensor
    """The factor in that which undoes confounding, and so counts in every fit."""


class Columns(Range):
    """The values that each column of a state can take, as far as the log shows."""

    def __init__(self, states: Tensor, settings: EstimatorSettings) -> None:
        super().__init__(states, settings.drift_range_slack)
        at_low, at_high = ((states == end).float().mean(0) for end in (self.low, self.high))
        reach = FARTHEST * (self.high - self.low)
        self._floor = self.low - reach * (at_low < settings.wall_share)
        self._ceiling = self.high + reach * (at_high < settings.wall_share)
        self._is_flag = ((states == self.low) | (states == self.high)).all(0)
        levels = [column.unique() for column in states[:: len(states) // SAMPLE_ROWS + 1].T]
        self._graded = [index for index, found in enumerate(levels) if 2 < len(found) <= settings.max_levels]
        self._levels = torch.full((len(self._graded), settings.max_levels), torch.inf)
        for row, index in zip(self._levels, self._graded, strict=True):
            row[: len(levels[index])] = levels[index]

    def settle(self, expected: Tensor, noise: Tensor, luck: torch.Generator) -> Tensor:
        """A flag is tossed, and a column of few values, such as a weekday, takes the nearest in its range."""
        states = (expected + noise).clamp(self._floor, self._ceiling)
        if self._graded:
            graded, low, high = (part[..., self._graded] for part in (states, self.low, self.high))
            nearest = (graded[..., None] - self._levels).abs().argmin(-1)
            rounded = self._levels[torch.arange(len(self._graded)), nearest]
            states[..., self._graded] = torch.where((low < graded) & (graded < high), rounded, graded)
        raised = self.low + (self.high - self.low) * torch.rand(states.shape[1:], generator=luck) < expected
        return torch.where(self._is_flag, torch.where(raised, self.high, self.low), states)


class Dynamics:
    """Each member adds a network to one linear fit, which carries a steady drift on beyond the data."""

    def __init__(self, steps: Steps, weights: Weights, settings: EstimatorSettings) -> None:
        self._steps, self._settings, going_on = steps, settings, steps.discounts > 0
        inputs = self._inputs(steps.states, steps.actions)
        changes = (steps.next_states - steps.states) * going_on[:, None]
        outcomes = torch.cat([changes, torch.stack([steps.rewards.float(), (~going_on).float()], 1)], 1)
        # Nothing is known to follow an episode's end.
        known = torch.cat([going_on[:, None].expand_as(changes), torch.ones(len(steps), 2)], 1)
        rows = going_on.nonzero()[:, 0][:: len(steps) // SAMPLE_ROWS + 1]
        given = inputs[rows].double()
        weighted = given.T * weights.corrections[rows]
        moments = weighted @ given + RIDGE * torch.eye(given.shape[1])
        self._linear = torch.linalg.solve(moments, weighted @ outcomes[rows].double()).float()
        residuals = (outcomes - inputs @ self._linear) * known
        self._units = residuals.square().mean(0).sqrt()
        residuals /= self._units.clamp(min=1e-30)
        self._fit(inputs, residuals, known, weights.shares)

        rows = rows[torch.randperm(len(rows))[:NOISE_ROWS]]
        outputs = self._network(inputs[rows].expand(settings.members, -1, -1))
        means, sizes = self._split(outputs[steps.folds[rows], torch.arange(len(rows))])
        # Where a network foresees nothing on unseen rows, what it has learned would add up to a false drift.
        helps = (
            weights.corrections[rows] @ ((residuals[rows] - means).square() - residuals[rows].square()) < 0
        )
        helps[REWARD:] = True
        self._gains = self._units * helps
        noise = (residuals[rows] - means * helps)[:, :REWARD] / sizes.clamp(*SIZE_LIMITS)
        noise = noise.clamp(-MAX_NOISE, MAX_NOISE)
        self._noise = (noise - noise.mean(0)) * self._units[:REWARD]

        self._columns = Columns(torch.cat([steps.states, steps.next_states[going_on]]), settings)

    def run(self, act: Callable[[Tensor], np.ndarray], seed: int) -> Course:
        """Policies that are given one `seed` start alike and meet the same luck."""
        steps, settings, luck = self._steps, self._settings, torch.Generator().manual_seed(seed)
        starts = steps.start_states[
            torch.randint(len(steps.start_states), (settings.rollouts,), generator=luck)
        ]
        states = starts.expand(settings.members, -1, -1)
        weights, astray = (
            torch.ones(states.shape[:2]).double(),
            torch.zeros(states.shape[:2], dtype=torch.bool),
        )
        totals = []
        for _ in range(settings.rollout_steps):
            actions = steps.encode_actions(act(states.flatten(0, 1))).view(*states.shape[:2], -1)
            states, rewards, endings = self._step(states, actions, luck)
            totals.append(
                torch.stack([weights, weights * rewards, weights * astray, weights * endings]).mean(2)
            )
            weights = weights * steps.gamma * (1 - endings)
            astray = self._columns.is_outside(states)
            if weights.mean() < 1e-3:
                break
        so_far = torch.stack(totals)
        late = so_far[int((1 - TAIL) * len(so_far)) :].sum(0)
        rates = late / late[0].clamp(min=1e-300)
        time, earned, lost, _ = so_far.sum(0) + rates * weights.mean(1) / (1 - steps.gamma * (1 - rates[3]))
        return Course(earned.numpy(), (lost / time).numpy())

    def _step(self, states: Tensor, actions: Tensor, luck: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        inputs = self._inputs(states, actions)
        means, sizes = self._split(self._network(inputs))
        outcomes = inputs @ self._linear + means * self._gains
        noise = self._noise[torch.randint(len(self._noise), states.shape[1:2], generator=luck)]
        states = self._columns.settle(
            states + outcomes[..., :REWARD], noise * sizes.clamp(*SIZE_LIMITS), luck
        )
        return states, outcomes[..., REWARD], outcomes[..., ENDING].clamp(0, 1)

    def _fit(self, inputs: Tensor, residuals: Tensor, known: Tensor, shares: Tensor) -> None:
        settings, columns = self._settings, self._steps.states.shape[1]
        sizes = [inputs.shape[1], settings.width, settings.width, 2 * columns + 2]
        self._network = MLP(sizes, count=settings.members, output_gain=0.1)
        # The state counts as much as the reward and the ending together. A column that is linear is done.
        weights = torch.cat([(self._units[:REWARD] > 1e-3) / columns, torch.full((2,), 0.5)])

        def loss(rows: Tensor) -> Tensor:
            means, noise_sizes = self._split(self._network(inputs[rows]))
            errors = (means - residuals[rows]) * known[rows]
            misjudged = noise_sizes - errors[..., :REWARD].detach().abs()
            return errors.square() @ weights + misjudged.square() @ weights[:REWARD] / 3

        batch, updates = (
            (settings.batch_size + 1) // 2,
            min(settings.model_updates, settings.updates(len(inputs))),
        )
        batches = self._steps.draw(shares, settings.members, updates * batch).split(batch, 1)
        train(self._network, loss, batches, settings.model_rate, settings.model_decay)

    @staticmethod
    def _inputs(states: Tensor, actions: Tensor) -> Tensor:
        return torch.cat([states, actions, torch.ones(*states.shape[:-1], 1)], -1)

    def _split(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The outcomes' means, and the typical size of each column's noise."""
        means, sizes = outputs.tensor_split([len(self._units)], -1)
        return means, sizes + 0.5


def roll_out(
    steps: Steps,
    weights: Weights,
    chosen: np.ndarray,
    is_random: bool,
    habits: Clone,
    settings: EstimatorSettings,
) -> tuple[Course, Course]:
    """The rollouts of the policy, which takes the `chosen` actions at the logged states, and of the log.

    A clone acts for the policy, which is never asked about a state that may not exist.
    """
    # Another policy may dwell where the log seldom goes.
    remoteness = steps.states.square().mean(1).clamp(1 / settings.max_remoteness, settings.max_remoteness)
    updates = min(settings.probe_updates, settings.updates(len(steps)))
    batches = remoteness.square().multinomial(updates * settings.batch_size, True).split(settings.batch_size)
    dynamics = Dynamics(steps, weights._replace(shares=weights.shares * remoteness), settings)
    clone = Clone(steps, chosen, batches, settings.width, settings.model_rate)
    seed = int(torch.randint(2**31, ()))
    policy = functools.partial(clone.draw, likeliest=not is_random)
    return dynamics.run(policy, seed), dynamics.run(habits.draw, seed)
