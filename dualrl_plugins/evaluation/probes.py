"""Quick models of the log itself: how it acts, and whether its observations hide anything."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dualrl_plugins.evaluation.descent import train
from dualrl_plugins.evaluation.settings import EstimatorSettings
from dualrl_plugins.evaluation.steps import Steps
from dualrl_plugins.nn.mlp import MLP
from dualrl_plugins.objectives.lookalikes import discounted_sums

MIN_LOG_SPREAD = -5.0
PROBE_ROWS = 10_000


def _hold_out(steps: Steps, settings: EstimatorSettings) -> tuple[Sequence[Tensor], Tensor]:
    """Batches of the rows outside fold 0, and some of the rows in it."""
    rows, held_out = (steps.folds != 0).nonzero()[:, 0], (steps.folds == 0).nonzero()[:, 0]
    updates = min(settings.probe_updates, max(settings.updates(len(steps)) // 2, 1))
    batches = rows[torch.randint(len(rows), (updates, settings.batch_size))].unbind()
    return batches, held_out[:: len(held_out) // PROBE_ROWS + 1]


class Clone:
    """Learns to take `actions` at the log's states."""

    def __init__(
        self, steps: Steps, actions: np.ndarray, batches: Sequence[Tensor], width: int, rate: float
    ) -> None:
        self._encode = encode = steps.encode_actions
        states, self._inputs = steps.states, steps.states.shape[1]  # memory that is added later is not read
        taken = encode.categories(actions) if encode.discrete else encode(actions)
        outputs = taken.shape[1] * (1 if encode.discrete else 2)
        self._network = MLP([self._inputs, width, width, outputs], normalise=True)
        self._least, self._most = taken.aminmax(dim=0)

        def loss(rows: Tensor) -> Tensor:
            if encode.discrete:
                return -self._log_chances(states[rows], taken[rows]).sum(1)
            mean, log_spread = self._normal(states[rows])
            return (((taken[rows] - mean) / log_spread.exp()).square() / 2 + log_spread).mean(1)

        train(self._network, loss, batches, rate)

    def draw(self, states: Tensor, *, likeliest: bool = False) -> np.ndarray:
        states = states[:, : self._inputs]
        if self._encode.discrete:
            logits = self._network(states)
            if not likeliest:  # Gumbel's trick
                logits = logits - torch.rand_like(logits).log_().neg_().log_()
            parts = logits.split(self._encode.sizes, 1)
            return self._encode.from_indices(torch.stack([part.argmax(1) for part in parts], 1))
        mean, log_spread = self._normal(states)
        drawn = mean if likeliest else torch.normal(mean, log_spread.exp())
        return self._encode.from_numbers(drawn.clamp(self._least, self._most))

    def _log_chances(self, states: Tensor, categories: Tensor) -> Tensor:
        parts = (tensor.split(self._encode.sizes, 1) for tensor in (self._network(states), categories))
        return torch.stack(
            [(logits.log_softmax(1) * one).sum(1) for logits, one in zip(*parts, strict=True)], 1
        )

    def _normal(self, states: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = self._network(states).chunk(2, 1)
        return mean, MIN_LOG_SPREAD * torch.sigmoid(raw - 1)


class Range:
    """The box that some states span."""

    def __init__(self, states: Tensor, slack: float) -> None:
        self.low, self.high = states.aminmax(dim=0)
        self.slack = slack * (self.high - self.low) + 1e-3

    def is_outside(self, states: Tensor) -> Tensor:
        return ((states < self.low - self.slack) | (states > self.high + self.slack)).any(-1)


class Habits(Clone):
    """A clone of the logging policy, which knows what the log would hardly ever do."""

    def __init__(self, steps: Steps, settings: EstimatorSettings) -> None:
        states, actions, encode = steps.states, steps.data.actions, steps.encode_actions
        batches, held_out = _hold_out(steps, settings)
        super().__init__(steps, actions, batches, settings.width, settings.probe_rate)
        self._ever_taken, self._range = self._most > 0, Range(states, settings.range_slack)
        oddness = self._oddness(states[held_out], actions[held_out.numpy()])
        loneliest = oddness.quantile(1 - settings.loneliest, interpolation="higher")
        self.surprise: Tensor | None = None
        """Minus the logarithm of each logged action's chance, if actions are discrete."""
        if encode.discrete:
            self._edge = (loneliest + np.log(settings.chance_slack)).clamp(
                min=-np.log(settings.max_edge_chance)
            )
            self.surprise = -self._log_chances(states, encode.categories(actions)).sum(1)
        else:
            self._edge = loneliest * settings.distance_slack
        self.false_alarms = float((oddness > self._edge).float().mean())

    def allowed(self, states: Tensor) -> np.ndarray:
        """Masks of the discrete actions that the log might take."""
        parts = self._network(states[:, : self._inputs]).split(self._encode.sizes, 1)
        surprises = torch.cat([part.amax(1, keepdim=True) - part for part in parts], 1)
        return ((surprises == 0) | (surprises < self._edge / 2) & self._ever_taken).numpy()

    def is_outside(self, states: Tensor, actions: np.ndarray, masks: Any = None) -> Tensor:
        """Whether each pair is stranger than the log's own loneliest rows."""
        states = states[:, : self._inputs]
        outside = self._range.is_outside(states)
        if self._encode.discrete:
            known = self._ever_taken if masks is None else self._ever_taken & torch.tensor(masks)
            outside |= (self._encode.categories(actions) * known).sum(1) < len(self._encode.sizes)
        return outside | (self._oddness(states, actions) > self._edge)

    def _oddness(self, states: Tensor, actions: np.ndarray) -> Tensor:
        """The parts of a discrete action are judged one by one, as few logs hold every combination."""
        if self._encode.discrete:
            return -self._log_chances(states, self._encode.categories(actions)).amin(1)
        mean, log_spread = self._normal(states)
        return ((self._encode(actions) - mean) / log_spread.exp()).square().mean(1).sqrt()


def memories(steps: Steps, fade: float) -> list[Tensor]:
    """Summaries of each episode up to and including each row: the last reward, then far more."""
    reward = ((steps.rewards - steps.rewards.mean()) / steps.rewards.std().clamp(min=1e-30)).float()[:, None]
    step = torch.cat([steps.states, steps.actions, reward], 1)
    fading = fade * steps.continues.roll(1)
    running = discounted_sums((1 - fade) * step.flip(0), fading.flip(0)).flip(0)
    return [reward, torch.cat([step, running], 1)]


class Outlook(NamedTuple):
    """How well a step's outcome can be foreseen, on held-out rows."""

    memory: Tensor | None
    """The least of `memories` that does about as well as any, or None if none helps."""
    noise: float
    """The share of the rewards' variance that nothing explains."""


def probe_outlook(steps: Steps, settings: EstimatorSettings) -> Outlook:
    short, long = memories(steps, settings.fade)
    known = torch.cat([steps.states, steps.actions], 1)
    inputs = torch.cat([known, (torch.cat([short, long], 1) * steps.continues[:, None]).roll(1, 0)], 1)
    widths = torch.tensor([known.shape[1], known.shape[1] + 1, inputs.shape[1]])
    visible = (torch.arange(inputs.shape[1]) < widths[:, None])[:, None]
    # What the present state already tells of the next is no news, so networks learn only the change.
    outcomes = torch.cat([short, (steps.next_states - steps.states) * (steps.discounts > 0)[:, None]], 1)
    network = MLP([inputs.shape[1], settings.width, settings.width, outcomes.shape[1]], count=3)

    def errors(rows: Tensor) -> Tensor:
        """In the reward and in the next state, for each network."""
        squares = (network(inputs[rows] * visible) - outcomes[rows]).square().mean(1)
        return torch.stack([squares[:, 0], squares[:, 1:].mean(1)], 1)

    batches, rows = _hold_out(steps, settings)
    train(network, errors, batches, settings.probe_rate)
    held_out = errors(rows)
    enough = held_out.sum(1) <= held_out.sum(1).min() + settings.hidden_share
    memory = None if enough[0] or not steps.continues.any() else short if enough[1] else long
    return Outlook(memory, float(held_out[:, 0].min() / short[rows].square().mean().clamp(min=1e-6)))
