"""Going back to the last good weights."""

from collections.abc import Iterable

import torch
from torch import Tensor

from dualrl_plugins.nn.adam import Adam


class LastGood:
    """Copies of `tensors`, and of the weights and moments of `optimisers`."""

    def __init__(self, *optimisers: Adam, tensors: Iterable[Tensor] = ()) -> None:
        self._weights = [adam.flat for adam in optimisers]
        moments = (part for adam in optimisers for part in (adam.means, adam.squares, adam.corrections))
        self._live = [*self._weights, *moments, *tensors]
        self.keep()

    def keep(self) -> None:
        self._kept = [tensor.detach().clone() for tensor in self._live]

    def is_finite(self) -> bool:
        return all(weights.isfinite().all() for weights in self._weights)

    @torch.no_grad()
    def restore(self) -> None:
        for live, kept in zip(self._live, self._kept, strict=True):
            live.copy_(kept)
