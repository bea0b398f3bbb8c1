"""A policy that is a table."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from dualrl_plugins.core.spaces import Indexer, is_finite
from dualrl_plugins.data.masks import parts
from dualrl_plugins.nn.policy import Policy

MAX_TABLE_ENTRIES = 200_000_000
MIN_ALLOWED = 1e-3  # of π's probability. If masks leave less, what is left says nothing about its choices


def draw_rows(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One column index for each row of `probabilities`."""
    return (probabilities / rng.standard_exponential(probabilities.shape)).argmax(1)


class TabularPolicy(Policy):
    """`table[s, a]` is π(a|s) and `state_values[s]` is V(s). Both are NumPy arrays, written in place.

    A MultiDiscrete has a column for each combination. `ranks[s, a]`, if a learner gives it, is higher for
    the better action, and decides where masks bar all that π would take.
    """

    _table: Tensor
    _state_values: Tensor

    def __init__(self, observation_space: spaces.Space, action_space: Any) -> None:
        super().__init__(observation_space, action_space)
        if not (
            is_finite(observation_space) and isinstance(action_space, spaces.Discrete | spaces.MultiDiscrete)
        ):
            raise ValueError(
                "TabularPolicy needs Discrete observations (or a Tuple of them) and Discrete or "
                f"MultiDiscrete actions, not {observation_space} and {action_space}. Use MlpPolicy."
            )
        self.index, self._columns = Indexer(observation_space), Indexer(action_space)
        self.n_states, self.n_actions = self.index.size, self._columns.size
        self.first_action = int(action_space.start) if isinstance(action_space, spaces.Discrete) else 0
        if self.n_states * self.n_actions > MAX_TABLE_ENTRIES:
            raise ValueError(
                f"A table of {self.n_states:,} states and {self.n_actions:,} actions is past the limit "
                f"of {MAX_TABLE_ENTRIES:,} entries. Use MlpPolicy."
            )
        self.actions = (
            self._columns.elements().reshape(-1, *(action_space.shape or ())).astype(action_space.dtype)
        )
        self.ranks: np.ndarray | None = None
        uniform = torch.full((self.n_states, self.n_actions), 1 / self.n_actions, dtype=torch.float64)
        self.register_buffer("_table", uniform)
        self.register_buffer("_state_values", torch.zeros(self.n_states, dtype=torch.float64))

    @property
    def table(self) -> np.ndarray:
        return self._table.numpy()

    @property
    def state_values(self) -> np.ndarray:
        return self._state_values.numpy()

    def columns(self, actions: np.ndarray) -> np.ndarray:
        """The column of each of a batch of the env's actions. `actions[column]` is the way back."""
        whole = actions.astype(np.int64, copy=False)
        return self._columns(whole.reshape(len(whole), -1) if whole.ndim > 2 else whole)

    def allowed(self, masks: Any) -> Any:
        """A batch of the env's masks as masks of columns."""
        first, *others = (masks[:, part] for part in parts(self.action_space))
        for part in others:
            first = (first[:, :, None] & part[:, None, :]).reshape(masks.shape[0], -1)
        return first

    def probabilities(self, observations: Any, masks: np.ndarray | None = None) -> np.ndarray:
        states = self.index(observations)
        rows = self.table.take(states, axis=0)
        if masks is None:
            return rows
        allowed = self.allowed(masks)
        rows = (rows + 1e-300) * allowed
        if self.ranks is not None:
            barred = rows.sum(axis=1) < MIN_ALLOWED
            ranks = np.where(allowed[barred], self.ranks[states[barred]], -1)
            rows[barred] = ranks == ranks.max(axis=1, keepdims=True)
        return rows / rows.sum(axis=1, keepdims=True)

    def act(
        self, observations: Any, rng: np.random.Generator | None, masks: np.ndarray | None = None
    ) -> np.ndarray:
        rows = self.probabilities(observations, masks)
        return self.actions[rows.argmax(1) if rng is None else draw_rows(rows, rng)]

    def forward(self, observations: Tensor, masks: Tensor | None = None) -> Tensor:
        offsets = observations.reshape(observations.shape[0], -1) - torch.tensor(self.index.starts)
        states = (offsets * torch.tensor(self.index.strides)).sum(1)
        rows = self._table[states]
        if masks is not None:
            allowed = self.allowed(masks)
            if self.ranks is not None:
                barred = (rows * allowed).sum(1, keepdim=True) < MIN_ALLOWED
                rows = torch.tensor(self.ranks, dtype=rows.dtype)[states].where(barred, rows)
            rows = rows.where(allowed, -torch.inf)
        return torch.tensor(self.actions)[rows.argmax(1)]
