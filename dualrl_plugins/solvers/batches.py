"""Minibatches in the units that networks work in."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dualrl_plugins.data.replay import Replay, Transitions
from dualrl_plugins.nn.policies import NeuralPolicy

BLOCK_NUMBERS = 2**17  # gathering and scaling this much at once pays for its overhead and stays in cache


class Batch(NamedTuple):
    observations: Any
    actions: Tensor
    rewards: Tensor
    next_observations: Any
    discounts: Tensor  # γ, or 0 where the step terminated
    costs: Any  # (batch, K), or None


def scaled(rows: Transitions, policy: NeuralPolicy, gamma: float, value_unit: float) -> Batch:
    """`rows` for networks whose values count in `value_unit`s. Without next observations, each step ends."""
    observations = policy.scaler(rows.observations)
    discounts = gamma * ~rows.terminations
    known = rows.next_observations is not None
    return Batch(
        observations,
        policy.actor.from_env(rows.actions),
        torch.zeros_like(discounts) if rows.rewards is None else (rows.rewards / value_unit).float(),
        policy.scaler(rows.next_observations) if known else observations,
        discounts if known else torch.zeros_like(discounts),
        None if rows.costs is None else rows.costs.reshape(len(discounts), -1).float(),
    )


class Batches:
    """Batch number n depends only on the seed, on n and on the data, so a resumed run sees the same ones."""

    def __init__(self, replay: Replay, policy: NeuralPolicy, size: int, gamma: float) -> None:
        self.replay, self._policy, self.size, self._gamma = replay, policy, size, gamma
        self._per_block = 1 if policy.extractor else max(BLOCK_NUMBERS // (size * (policy.n_features + 8)), 1)
        self._key: tuple | None = None
        self._block: list[Batch] = []

    def get(self, seed: int, number: int, value_unit: float, *, growing: bool) -> Batch:
        """While the data is `growing`, no batch is drawn ahead of time."""
        per_block = 1 if growing else self._per_block
        block, position = divmod(number, per_block)
        key = (seed, block, per_block, value_unit)
        if key != self._key:
            rows = self.replay.sample(per_block * self.size, np.random.default_rng([seed, block]))
            whole = scaled(rows, self._policy, self._gamma, value_unit)
            self._key, self._block = key, [whole] if per_block == 1 else self._split(whole, per_block)
        return self._block[position]

    def _split(self, whole: Batch, count: int) -> list[Batch]:
        columns = [[None] * count if field is None else field.split(self.size) for field in whole]
        return [Batch(*fields) for fields in zip(*columns, strict=True)]
