"""A log laid out for networks: inputs of order one, and the episode of each row."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from dualrl_plugins.data.conform import as_box
from dualrl_plugins.evaluation.settings import EstimatorSettings
from dualrl_plugins.nn.embedding import Embedding

MIN_UNITS = 30  # fewer episodes are cut into blocks, to measure their spread and to hold some out
UNIFORM_SPREAD = 12**-0.5


class Starts(NamedTuple):
    """Draws of the start state. `rows` says where they are in the log, if they are its own."""

    observations: Any
    rows: np.ndarray | None = None


def floats(array: Any) -> Tensor:
    return torch.tensor(np.ascontiguousarray(array), dtype=torch.float32)


class Actions:
    """Maps actions to rows of numbers. A discrete one shows as a category and as a quantity."""

    def __init__(self, space: spaces.Space, logged: np.ndarray) -> None:
        self.discrete = not isinstance(space, spaces.Box)
        if self.discrete:
            low, high, _ = as_box(space)
            self._first, self.sizes = low.ravel().astype(int), (high - low + 1).ravel().astype(int).tolist()
            self._centre, self._spread = (low + high).ravel() / 2, (high - low + 1).ravel() * UNIFORM_SPREAD
        else:
            rows = logged.reshape(len(logged), -1).astype(float)
            self._centre = rows.mean(0)
            self._spread = np.maximum(rows.std(0), 1e-3 * np.abs(self._centre)).clip(min=1e-9)

    def numbers(self, actions: np.ndarray) -> Tensor:
        return floats(((actions.reshape(len(actions), -1) - self._centre) / self._spread).clip(-100, 100))

    def categories(self, actions: np.ndarray) -> Tensor:
        """Each part one-hot, side by side. An action outside the space has no 1."""
        parts = zip((actions.reshape(len(actions), -1) - self._first).T, self.sizes, strict=True)
        return floats(np.hstack([part[:, None] == np.arange(size) for part, size in parts]))

    def from_numbers(self, numbers: Tensor) -> np.ndarray:
        return numbers.numpy() * self._spread + self._centre

    def from_indices(self, indices: Tensor) -> np.ndarray:
        return indices.numpy() + self._first

    def __call__(self, actions: np.ndarray) -> Tensor:
        numbers = self.numbers(actions)
        return torch.cat([self.categories(actions), numbers], 1) if self.discrete else numbers


class Steps:
    """`units` numbers the parts of the log that count as independent, and `folds` deals them to members."""

    def __init__(
        self, data: Any, rewards: np.ndarray, starts: Starts, gamma: float, settings: EstimatorSettings
    ) -> None:
        self.data, self.starts, self.gamma, size = data, starts, gamma, len(data)
        embedding = Embedding(data.observation_space, settings.max_columns)
        encode = embedding.fitted_to(data.observations).of_arrays
        self.states, self.next_states = encode(data.observations), encode(data.next_observations)
        self.start_states = encode(starts.observations)
        self.encode_actions = Actions(data.action_space, data.actions)
        self.actions = self.encode_actions(data.actions)
        self.rewards = torch.tensor(rewards, dtype=torch.float64)
        self.discounts = gamma * floats(~data.terminations)

        self.lengths = data.episode_lengths() if data.n_episodes else np.ones(size, int)
        self.lasts = self.lengths.cumsum() - 1
        self.firsts = self.lasts + 1 - self.lengths
        self.episodes = np.arange(len(self.lengths)).repeat(self.lengths)
        self.elapsed = np.arange(size) - self.firsts[self.episodes]
        self.continues = torch.ones(size)  # whether the following row is this episode's next step
        self.continues[self.lasts] = 0

        block = size if len(self.lengths) >= MIN_UNITS else max(size // MIN_UNITS, 1)
        self.units = (self.elapsed % block == 0).cumsum() - 1
        self.n_units = int(self.units[-1]) + 1
        self.folds = (torch.randperm(self.n_units) % settings.members)[self.units]

    def __len__(self) -> int:
        return len(self.rewards)

    def by_unit(self, terms: Any, rows: Any = slice(None)) -> np.ndarray:
        return np.bincount(self.units[rows], terms, self.n_units)

    def draw(self, shares: Tensor, members: int, count: int, rows: Any = slice(None)) -> Tensor:
        """For each member, `count` places among `rows`, by their `shares` and outside the member's fold."""
        ladders = (shares[rows].double() * (self.folds[rows] != torch.arange(members)[:, None])).cumsum(1)
        return torch.searchsorted(ladders, torch.rand(members, count, dtype=torch.float64) * ladders[:, -1:])

    def remember(self, memory: Tensor) -> None:
        """Add to each next state its row of `memory`, and to each state the row before."""
        before = (memory * self.continues[:, None]).roll(1, 0)
        self.states = torch.cat([self.states, before], 1)
        self.next_states = torch.cat([self.next_states, memory], 1)
        self.start_states = torch.nn.functional.pad(self.start_states, (0, memory.shape[1]))
