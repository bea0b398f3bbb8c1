"""Fitted Q-functions of the policy and of the logging policy, each member blind to one fold of the log.

Targets are λ-returns with off-policy corrections (Harutyunyan et al., 2016, arXiv 1602.04951). Whatever the
traces, Q^π is their fixed point. Values are learned relative to their level, which is solved for directly.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dualrl_plugins.evaluation.descent import Descent
from dualrl_plugins.evaluation.settings import EstimatorSettings
from dualrl_plugins.evaluation.steps import Steps
from dualrl_plugins.nn.mlp import MLP, run_layers
from dualrl_plugins.objectives.lookalikes import discounted_sums

POLICY, LOG, REWARD = range(3)  # the heads
CHUNK = 1024


class Pairs(NamedTuple):
    """States beside actions, as the critics read them."""

    logged: Tensor
    following: Tensor
    """Each next state, with the policy's action."""
    log_following: Tensor
    """Each next state, with the log's action."""
    closeness: Tensor
    """From 0 to 1: how like the policy's each logged action is."""


class Critics:
    """`errors` holds the Bellman errors in reward units, with shape (rows, members, POLICY and LOG)."""

    def __init__(self, steps: Steps, pairs: Pairs, shares: Tensor, settings: EstimatorSettings) -> None:
        """`shares` says how often each row is drawn."""
        self._steps, self._pairs, self._shares, self._members = steps, pairs, shares, settings.members
        sizes, ending = (
            [pairs.logged.shape[1], settings.width, settings.width, 3],
            1 - steps.discounts.double(),
        )
        self._network = MLP(sizes, count=settings.members, output_gain=0.1)
        self._level = steps.rewards.mean() / ending.mean().clamp(min=1 - steps.gamma)
        relative = steps.rewards - self._level * ending
        self._unit = settings.value_unit * float(relative.std())
        self._rewards = (relative / max(self._unit, 1e-30)).float()
        self._fit(settings)
        outputs, errors, self._shift = self._backup(torch.arange(len(steps)))
        self.errors = errors.double() * self._unit
        self.reward_spread = float(outputs[..., REWARD].mean(1).std()) * self._unit / settings.value_unit
        self.value_spread = float(outputs[..., POLICY].mean(1).std()) * self._unit

    def values(self, inputs: Tensor) -> Tensor:
        """Q in reward units, with shape (rows, members, POLICY and LOG)."""
        return (self._outputs(inputs)[..., :REWARD] + self._shift).double() * self._unit + self._level

    @torch.no_grad()
    def features(self, inputs: Tensor) -> Tensor:
        """A constant, the inputs and all members' last layers. Each Q is linear in these."""
        hidden = run_layers(self._network.layers[:-2], inputs.expand(self._members, -1, -1), torch.relu_)
        return torch.cat([torch.ones(len(inputs), 1), inputs, *hidden.relu_()], 1)

    @torch.no_grad()
    def _outputs(self, inputs: Tensor) -> Tensor:
        if not len(inputs):
            return torch.empty(0, self._members, 3)
        parts = (self._network(part.expand(self._members, -1, -1)) for part in inputs.split(CHUNK))
        return torch.cat([part.transpose(0, 1) for part in parts])

    def _backup(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs at these logged pairs, their errors, and the shift that makes those average 0."""
        pairs, discounts = self._pairs, self._steps.discounts[rows, None, None]
        outputs = self._outputs(pairs.logged[rows])
        following = outputs[..., :REWARD].roll(-1, 0)
        going_on = discounts.flatten() > 0
        cut = going_on & ~self._joined(rows)
        following[cut, :, LOG] = self._outputs(pairs.log_following[rows[cut]])[..., LOG]
        following[going_on, :, POLICY] = self._outputs(pairs.following[rows[going_on]])[..., POLICY]
        errors = self._rewards[rows, None, None] + discounts * following - outputs[..., :REWARD]
        shift = self._mean(errors, rows) / self._mean(1 - discounts, rows)
        return outputs, errors - shift * (1 - discounts), shift

    def _joined(self, rows: Tensor) -> Tensor:
        """Whether each of `rows` is followed there by its episode's next step."""
        return (self._steps.continues[rows] > 0) & (rows.roll(-1) == rows + 1)

    def _mean(self, values: Tensor, rows: Tensor) -> Tensor:
        return torch.tensordot(self._shares[rows], values, 1) / self._shares[rows].sum()

    def _targets(self, rows: Tensor, settings: EstimatorSettings) -> Tensor:
        outputs, errors, _ = self._backup(rows)
        trace = settings.trace * self._steps.discounts[rows] * self._joined(rows)
        traces = {POLICY: trace * self._pairs.closeness[rows].roll(-1), LOG: trace}
        sums = [discounted_sums(errors[..., head], traces[head]) for head in traces]
        values = outputs[..., :REWARD] + torch.stack(sums, 2)
        rewards = settings.value_unit * self._rewards[rows, None, None].expand(-1, self._members, 1)
        return torch.cat([values - self._mean(values, rows), rewards], 2)

    def _fit(self, settings: EstimatorSettings) -> None:
        size, batch, members = len(self._steps), settings.batch_size, torch.arange(self._members)[:, None]
        weights = torch.tensor([1.0, settings.log_weight, settings.reward_weight])
        each = max(settings.updates(size) // settings.rounds, 1)
        descent = Descent(
            self._network,
            lambda inputs, targets: ((self._network(inputs) - targets).square() * weights).sum(2),
            each * settings.rounds,
            settings.learning_rate,
            settings.weight_decay,
        )
        runs, n_turns = torch.arange(size) // settings.run_length, math.ceil(size / settings.round_rows)
        turns = (torch.randperm(int(runs[-1]) + 1) % n_turns)[runs]
        for done in range(settings.rounds):
            rows = (turns == done % (turns.max() + 1)).nonzero()[:, 0]
            targets = self._targets(rows, settings)
            places = self._steps.draw(self._shares, self._members, each * batch, rows)
            drawn = self._pairs.logged[rows[places]], targets[places, members]
            for parts in zip(*(part.split(batch, 1) for part in drawn), strict=True):
                descent.step(*parts)
