"""Values of any space as rows of standardised numbers, for regressions and distances."""

from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from dualrl_plugins.data.fields import count_rows, in_chunks, map_leaves, take
from dualrl_plugins.nn.scaling import make_scaler

MAX_COLUMNS, SCALING_ROWS = 256, 20_000


class Embedding(nn.Module):
    """A wider space is projected at random onto `max_columns`, which keeps its distances in proportion."""

    axes: Tensor | None

    def __init__(self, space: spaces.Space, max_columns: int = MAX_COLUMNS) -> None:
        super().__init__()
        self.scaler, axes = make_scaler(space), None
        if (size := spaces.flatdim(self.scaler.space)) > max_columns:
            axes = torch.randn(size, max_columns, generator=torch.Generator().manual_seed(0)) / size**0.5
        self.register_buffer("axes", axes, persistent=False)

    def forward(self, values: Any) -> Tensor:
        points = _side_by_side(self.scaler(values))
        return points if self.axes is None else points @ self.axes

    def fitted_to(self, arrays: Any) -> Self:
        self.scaler.fit(_tensors(take(arrays, slice(None, None, count_rows(arrays) // SCALING_ROWS + 1))))
        return self

    def of_arrays(self, arrays: Any) -> Tensor:
        return torch.from_numpy(in_chunks(lambda part: self(_tensors(part)).numpy(), arrays))


def _tensors(arrays: Any) -> Any:
    return map_leaves(lambda leaf: torch.from_numpy(np.array(leaf, order="C")), arrays)


def _side_by_side(scaled: Any) -> Tensor:
    if isinstance(scaled, dict):
        return torch.cat([_side_by_side(part) for part in scaled.values()], 1)
    return scaled.flatten(1)
