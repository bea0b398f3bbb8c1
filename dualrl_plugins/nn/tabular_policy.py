"""A policy that is a table."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from dualrl_plugins.core.spaces import Indexer, is_tabular
from dualrl_plugins.nn.policy import Policy

MAX_TABLE_ENTRIES = 200_000_000


def draw_rows(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One column index for each row of `probabilities`."""
    return (probabilities / rng.standard_exponential(probabilities.shape)).argmax(1)


class TabularPolicy(Policy):
    """`table[s, a]` is π(a|s) and `state_values[s]` is V(s). Both are NumPy arrays, written in place."""

    _table: Tensor
    _state_values: Tensor

    def __init__(self, observation_space: spaces.Space, action_space: Any) -> None:
        super().__init__(observation_space, action_space)
        if not is_tabular(observation_space, action_space):
            raise ValueError(
                "TabularPolicy needs Discrete observations (or a Tuple of them) and Discrete actions, "
                f"not {observation_space} and {action_space}. Use MlpPolicy."
            )
        self.index = Indexer(observation_space)
        self.n_states, self.n_actions = self.index.size, int(action_space.n)
        self.first_action = int(action_space.start)
        if self.n_states * self.n_actions > MAX_TABLE_ENTRIES:
            raise ValueError(
                f"A table of {self.n_states:,} states and {self.n_actions:,} actions is past the limit "
                f"of {MAX_TABLE_ENTRIES:,} entries. Use MlpPolicy."
            )
        uniform = torch.full((self.n_states, self.n_actions), 1 / self.n_actions, dtype=torch.float64)
        self.register_buffer("_table", uniform)
        self.register_buffer("_state_values", torch.zeros(self.n_states, dtype=torch.float64))

    @property
    def table(self) -> np.ndarray:
        return self._table.numpy()

    @property
    def state_values(self) -> np.ndarray:
        return self._state_values.numpy()

    def probabilities(self, observations: Any, masks: np.ndarray | None = None) -> np.ndarray:
        rows = self.table.take(self.index(observations), axis=0)
        if masks is not None:
            rows = (rows + 1e-300) * masks  # where all of π's choices are barred, the rest are alike
            rows /= rows.sum(1, keepdims=True)
        return rows

    def act(
        self, observations: Any, rng: np.random.Generator | None, masks: np.ndarray | None = None
    ) -> np.ndarray:
        rows = self.probabilities(observations, masks)
        columns = rows.argmax(1) if rng is None else draw_rows(rows, rng)
        return columns + self.first_action if self.first_action else columns

    def forward(self, observations: Tensor) -> Tensor:
        offsets = observations.reshape(observations.shape[0], -1) - torch.tensor(self.index.starts)
        states = (offsets * torch.tensor(self.index.strides)).sum(1)
        return self._table[states].argmax(1) + self.first_action
