"""The gradient descent that all of the estimator's networks share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dualrl_plugins.nn.adam import Adam
from dualrl_plugins.nn.mlp import MLP

WORTH_RECORDING = 50  # updates. Fewer do not repay the compiling


class Descent:
    """Adam on the mean of `loss(*batch)`, at a rate that falls to 0. Updates are replayed as machine code."""

    def __init__(
        self, network: MLP, loss: Callable[..., Tensor], updates: int, rate: float, decay: float = 0.0
    ) -> None:
        self._optimiser, self._loss = Adam(network.parameters(), weight_decay=decay), loss
        self._updates, self._first_rate, self._rate, self._done = updates, rate, torch.tensor(rate), 0
        self._tape: Any = None

    def step(self, *batch: Tensor) -> None:
        """Every batch has the same shapes."""
        self._rate.fill_(self._first_rate * min(1.5 * (1 - self._done / self._updates), 1))
        self._done += 1
        if self._tape is not None:
            for room, rows in zip(self._rooms, batch, strict=True):
                room.copy_(rows)
            self._tape.play()
        elif self._done == 2 and self._updates >= WORTH_RECORDING:  # the first may fill a cache
            self._record(batch)
        else:
            self._descend(batch)

    def _descend(self, batch: Sequence[Tensor]) -> None:
        with torch.enable_grad():
            self._optimiser.descend(self._loss(*batch).mean(), self._rate)

    def _record(self, batch: Sequence[Tensor]) -> None:
        from dualrl_plugins.nn.native.recording import Recording
        from dualrl_plugins.nn.native.tape import Tape  # loads LLVM

        recording, self._rooms = Recording(), [rows.contiguous().clone() for rows in batch]
        with recording.listening():
            self._descend(self._rooms)
        self._tape = None if recording.obstacle else Tape(recording, {})


def train(
    network: MLP, loss: Callable[[Tensor], Tensor], batches: Sequence[Tensor], rate: float, decay: float = 0.0
) -> None:
    """Descend on each batch of row numbers in turn, and freeze the network."""
    descent = Descent(network, loss, len(batches), rate, decay)
    for batch in batches:
        descent.step(batch)
    network.requires_grad_(False)
