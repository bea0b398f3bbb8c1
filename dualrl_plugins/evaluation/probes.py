"""Two quick models of the log itself: how it acts, and whether its observations hide anything."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dualrl_plugins.evaluation.settings import EstimatorSettings
from dualrl_plugins.evaluation.steps import Steps
from dualrl_plugins.nn.adam import Adam
from dualrl_plugins.nn.mlp import MLP
from dualrl_plugins.objectives.lookalikes import discounted_sums

LONELIEST = 0.001  # the share of held-out rows that sets the edge of the data
CHANCE_SLACK, DISTANCE_SLACK, RANGE_SLACK = 16, 1.5, 0.25  # how far beyond those rows the edge lies
MAX_EDGE_CHANCE = 0.01
MIN_LOG_SPREAD = -5.0
FADE = 0.8  # of the running means that stand for the past
PROBE_ROWS = 10_000


def _train(
    network: MLP, loss: Callable[[Tensor], Tensor], steps: Steps, settings: EstimatorSettings
) -> Tensor:
    """Minimise `loss` over the rows outside fold 0, and return some of the rows in it."""
    optimiser = Adam(network.parameters())
    rows, held_out = (steps.folds != 0).nonzero()[:, 0], (steps.folds == 0).nonzero()[:, 0]
    updates = min(settings.probe_updates, settings.updates(len(steps)) // 2)
    for update, batch in enumerate(rows[torch.randint(len(rows), (updates, settings.batch_size))]):
        optimiser.descend(loss(batch).mean(), 2 * settings.learning_rate * (1 - update / updates))
    network.requires_grad_(False)
    return held_out[:: len(held_out) // PROBE_ROWS + 1]


class Habits:
    """A clone of the logging policy, which knows what the log would hardly ever do."""

    def __init__(self, steps: Steps, settings: EstimatorSettings) -> None:
        self._encode = encode = steps.encode_actions
        self._inputs = steps.states.shape[1]  # memory that is added later is not read
        states, actions = steps.states, steps.data.actions
        logged = encode.categories(actions) if encode.discrete else steps.actions
        outputs = logged.shape[1] * (1 if encode.discrete else 2)
        self._network = MLP([self._inputs, settings.width, settings.width, outputs], normalise=True)
        self._ever_taken = logged.any(0)
        low, high = states.aminmax(dim=0)
        self._low, self._high = low - RANGE_SLACK * (high - low), high + RANGE_SLACK * (high - low)

        def loss(rows: Tensor) -> Tensor:
            if encode.discrete:
                return -self._log_chances(states[rows], logged[rows]).sum(1)
            mean, log_spread = self._normal(states[rows])
            return (((logged[rows] - mean) / log_spread.exp()).square() / 2 + log_spread).mean(1)

        held_out = _train(self._network, loss, steps, settings)
        oddness = self._oddness(states[held_out], actions[held_out.numpy()])
        loneliest = oddness.quantile(1 - LONELIEST, interpolation="higher")
        if encode.discrete:
            self._edge = (loneliest + np.log(CHANCE_SLACK)).clamp(min=-np.log(MAX_EDGE_CHANCE))
        else:
            self._edge = loneliest * DISTANCE_SLACK
        self.false_alarms = float((oddness > self._edge).float().mean())
        self.surprise = -self._log_chances(states, logged).sum(1) if encode.discrete else None
        """Minus the logarithm of each logged action's chance, if actions are discrete."""

    def draw(self, states: Tensor) -> np.ndarray:
        states = states[:, : self._inputs]
        if self._encode.discrete:
            parts = self._network(states).split(self._encode.sizes, 1)
            return self._encode.from_indices(torch.cat([part.softmax(1).multinomial(1) for part in parts], 1))
        mean, log_spread = self._normal(states)
        return self._encode.from_numbers(torch.normal(mean, log_spread.exp()))

    def allowed(self, states: Tensor) -> np.ndarray:
        """Masks of the discrete actions that the log might take."""
        parts = self._network(states[:, : self._inputs]).split(self._encode.sizes, 1)
        surprises = torch.cat([part.amax(1, keepdim=True) - part for part in parts], 1)
        return ((surprises == 0) | (surprises < self._edge / 2) & self._ever_taken).numpy()

    def is_outside(self, states: Tensor, actions: np.ndarray, masks: Any = None) -> Tensor:
        """Whether each pair is stranger than the log's own loneliest rows."""
        states = states[:, : self._inputs]
        outside = ((states < self._low - 1e-3) | (states > self._high + 1e-3)).any(1)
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

    def _log_chances(self, states: Tensor, categories: Tensor) -> Tensor:
        parts = (tensor.split(self._encode.sizes, 1) for tensor in (self._network(states), categories))
        return torch.stack(
            [(logits.log_softmax(1) * one).sum(1) for logits, one in zip(*parts, strict=True)], 1
        )

    def _normal(self, states: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = self._network(states).chunk(2, 1)
        return mean, MIN_LOG_SPREAD * torch.sigmoid(raw - 1)


def memories(steps: Steps) -> list[Tensor]:
    """Summaries of each episode up to and including each row: the last reward, then far more."""
    reward = ((steps.rewards - steps.rewards.mean()) / steps.rewards.std().clamp(min=1e-30)).float()[:, None]
    step = torch.cat([steps.states, steps.actions, reward], 1)
    fading = FADE * steps.continues.roll(1)
    running = discounted_sums((1 - FADE) * step.flip(0), fading.flip(0)).flip(0)
    return [reward, torch.cat([step, running], 1)]


class Outlook(NamedTuple):
    """How well a step's outcome can be foreseen, on held-out rows."""

    memory: Tensor | None
    """The least of `memories` that does about as well as any, or None if none helps."""
    noise: float
    """The share of the rewards' variance that nothing explains."""


def probe_outlook(steps: Steps, settings: EstimatorSettings) -> Outlook:
    short, long = memories(steps)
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

    rows = _train(network, errors, steps, settings)
    held_out = errors(rows)
    enough = held_out.sum(1) <= held_out.sum(1).min() + settings.hidden_share
    memory = None if enough[0] or not steps.continues.any() else short if enough[1] else long
    return Outlook(memory, float(held_out[:, 0].min() / short[rows].square().mean().clamp(min=1e-6)))
