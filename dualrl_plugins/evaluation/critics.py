"""Fitted Q-functions of the policy and of the logging policy, each member blind to one fold of the log.

Targets are λ-returns with off-policy corrections (Harutyunyan et al., 2016, arXiv 1602.04951). Whatever the
traces, Q^π is their fixed point. Values are learned relative to their level, which is solved for directly.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dualrl_plugins.evaluation.settings import EstimatorSettings
from dualrl_plugins.evaluation.steps import Steps
from dualrl_plugins.nn.adam import Adam
from dualrl_plugins.nn.mlp import MLP
from dualrl_plugins.objectives.lookalikes import discounted_sums

POLICY, LOG, REWARD = range(3)  # the heads
VALUE_UNIT = 4.0  # in spreads of a step's reward
HEAD_WEIGHTS = torch.tensor([1.0, 0.3, 0.03])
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
        """`shares` says how often each row is drawn, and sums to 1."""
        self._steps, self._pairs, self._shares, self._members = steps, pairs, shares, settings.members
        width, ending = settings.width, 1 - steps.discounts.double()
        self._trunk = MLP([pairs.logged.shape[1], width, width], count=settings.members)
        self._head = MLP([width, 3], count=settings.members, output_gain=0.1)
        self._level = steps.rewards.mean() / ending.mean().clamp(min=1 - steps.gamma)
        relative = steps.rewards - self._level * ending
        self._unit = VALUE_UNIT * float(relative.std())
        self._rewards = (relative / max(self._unit, 1e-30)).float()
        self._fit(settings)
        outputs, errors, self._shift = self._backup()
        self.errors = errors.double() * self._unit
        self.reward_spread = float(outputs[..., REWARD].mean(1).std()) * self._unit / VALUE_UNIT
        self.value_spread = float(outputs[..., POLICY].mean(1).std()) * self._unit

    def values(self, inputs: Tensor) -> Tensor:
        """Q in reward units, with shape (rows, members, POLICY and LOG)."""
        return (self._outputs(inputs)[..., :REWARD] + self._shift).double() * self._unit + self._level

    @torch.no_grad()
    def features(self, inputs: Tensor) -> Tensor:
        """A constant, the inputs and all members' last layers. Each Q is linear in these."""
        hidden = self._trunk(inputs.expand(self._members, -1, -1)).relu()
        return torch.cat([torch.ones(len(inputs), 1), inputs, *hidden], 1)

    @torch.no_grad()
    def _outputs(self, inputs: Tensor) -> Tensor:
        parts = (self._forward(part.expand(self._members, -1, -1)) for part in inputs.split(CHUNK))
        return torch.cat([part.transpose(0, 1) for part in parts])

    def _forward(self, inputs: Tensor) -> Tensor:
        return self._head(self._trunk(inputs).relu())

    def _backup(self) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs at the logged pairs, their errors, and the shift that makes those average 0."""
        steps, pairs = self._steps, self._pairs
        outputs = self._outputs(pairs.logged)
        following = outputs[..., :REWARD].roll(-1, 0)
        going_on = steps.discounts > 0
        cut = going_on & (steps.continues == 0)
        following[cut, :, LOG] = self._outputs(pairs.log_following[cut])[..., LOG]
        following[going_on, :, POLICY] = self._outputs(pairs.following[going_on])[..., POLICY]
        discounts = steps.discounts[:, None, None]
        errors = self._rewards[:, None, None] + discounts * following - outputs[..., :REWARD]
        shift = self._mean(errors) / self._mean(1 - discounts)
        return outputs, errors - shift * (1 - discounts), shift

    def _mean(self, rows: Tensor) -> Tensor:
        return torch.tensordot(self._shares, rows, 1)

    def _fit(self, settings: EstimatorSettings) -> None:
        steps, batch = self._steps, settings.batch_size
        optimiser = Adam(
            [*self._trunk.parameters(), *self._head.parameters()], weight_decay=settings.weight_decay
        )
        trace = settings.trace * steps.discounts * steps.continues
        traces = {POLICY: trace * self._pairs.closeness.roll(-1), LOG: trace}
        members = torch.arange(self._members)[:, None]
        ladders = (self._shares.double() * (steps.folds != members)).cumsum(1)
        each = max(settings.updates(len(steps)) // settings.rounds, 1)
        for done in range(0, each * settings.rounds, each):
            outputs, errors, _ = self._backup()
            values = outputs[..., :REWARD] + torch.stack(
                [discounted_sums(errors[..., head], traces[head]) for head in traces], 2
            )
            rewards = VALUE_UNIT * self._rewards[:, None, None].expand(-1, self._members, 1)
            targets = torch.cat([values - self._mean(values), rewards], 2)
            draws = torch.rand(self._members, each * batch, dtype=torch.float64) * ladders[:, -1:]
            for update, rows in enumerate(torch.searchsorted(ladders, draws).split(batch, 1), done):
                squares = (self._forward(self._pairs.logged[rows]) - targets[rows, members]).square()
                left = 1 - update / (each * settings.rounds)
                optimiser.descend(
                    (squares @ HEAD_WEIGHTS).mean(), settings.learning_rate * min(1.5 * left, 1)
                )
