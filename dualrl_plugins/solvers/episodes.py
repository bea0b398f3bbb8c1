"""What a batch can know of the episodes that its rows belong to."""

from functools import cached_property

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import softmax
from torch import Tensor

from dualrl_plugins.data.episodes import first_rows
from dualrl_plugins.data.replay import Replay

MIN_GROUPS = 200  # long episodes are cut up, so that every fold sees each kind of behaviour
ONLINE_GROUP_ROWS = 20
UNIFORM_SHARE = 0.1  # of the reference, so that the policy also learns where only poor episodes go
MAX_TILT = 50.0


class Episodes:
    """Facts about a dataset's rows, by slot. Each collected row is an ordinary one that leads nowhere."""

    def __init__(
        self, replay: Replay, device: torch.device, reference_share: float, reward_bounds: tuple[float, float]
    ) -> None:
        self._dataset, self._device = replay.dataset, device
        self._size, self._share, self._bounds = replay.n_offline, reference_share, reward_bounds
        self._ends = np.empty(0, int) if self._dataset is None else self._dataset.episode_ends

    def continues(self, slots: Tensor) -> Tensor:
        """Whether the following slot holds the next step."""
        return self._continues[slots.clamp(max=self._size)]

    def groups(self, slots: Tensor) -> Tensor:
        return torch.where(
            slots < self._size, self._groups[slots.clamp(max=self._size)], slots // ONLINE_GROUP_ROWS
        )

    def weights(self, slots: Tensor) -> Tensor:
        return self._weights[slots.clamp(max=self._size)]

    @cached_property
    def _continues(self) -> Tensor:
        continues = np.full(self._size + 1, len(self._ends) > 0)
        continues[self._ends] = continues[-1] = False
        return torch.as_tensor(continues, device=self._device)

    @cached_property
    def _groups(self) -> Tensor:
        firsts = ~self._continues.roll(1)
        firsts[:: max(self._size // MIN_GROUPS, 1)] = True
        count = int(firsts.sum()) + 1
        # Shuffled, or a log that alternates between two policies would give each fold only one.
        numbers = torch.as_tensor(np.random.default_rng(0).permutation(count), device=self._device)
        return numbers[firsts.cumsum(0)]

    @cached_property
    def _weights(self) -> Tensor:
        weights, data = np.ones(self._size + 1, np.float32), self._dataset
        if data is not None and data.rewards is not None and self._share < 1 and len(self._ends) > 1:
            lengths = data.episode_lengths()
            returns = np.add.reduceat(data.rewards.clip(*self._bounds), first_rows(self._ends), dtype=float)
            # An episode that was cut short would have gone on as it was going.
            returns *= np.where(data.terminations[self._ends], 1, lengths.max() / lengths)
            if lengths.max() > 1:  # weighing single steps by their reward would only pick the lucky ones
                weights[:-1] = tilt(returns, lengths, self._share).repeat(lengths)
        return torch.as_tensor(weights, device=self._device)


def tilt(returns: np.ndarray, lengths: np.ndarray, share: float) -> np.ndarray:
    """Weights ∝ exp(β·return), with a mean of 1 over rows, and β such that `share` stay effective."""
    scores, mass = (returns - returns.mean()) / (returns.std() or 1), lengths / lengths.sum()

    def weights(beta: float) -> np.ndarray:
        return softmax(beta * scores + np.log(mass)) / mass

    def spare(beta: float) -> float:
        return 1 / (mass @ weights(beta) ** 2) - share

    beta = MAX_TILT if spare(MAX_TILT) > 0 else brentq(spare, 0, MAX_TILT)
    return UNIFORM_SHARE + (1 - UNIFORM_SHARE) * weights(beta)
