"""Many networks of one shape, run as one."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from dualrl_plugins.nn.mlp import has_fast_bfloat16


class StackedMLP(nn.Module):
    """`count` independent perceptrons with Swish activations, whose weights lie in one flat parameter."""

    def __init__(self, count: int, sizes: Sequence[int]) -> None:
        super().__init__()
        parts = []
        for fan_in, fan_out in pairwise(sizes):
            parts += [torch.randn(count, fan_in, fan_out) / math.sqrt(fan_in), torch.zeros(count, 1, fan_out)]
        self._shapes = [part.shape for part in parts]
        self._lengths = [part.numel() for part in parts]
        self.flat = nn.Parameter(torch.cat([part.flatten() for part in parts]))

    def layers(self) -> list[Tensor]:
        """Each layer's weights and then its biases, in bfloat16 where that is faster."""
        flat = self.flat.bfloat16() if has_fast_bfloat16(self.flat.device) else self.flat
        return [
            part.view(shape)
            for part, shape in zip(flat.split_with_sizes(self._lengths), self._shapes, strict=True)
        ]


def run_stack(layers: Sequence[Tensor], inputs: Tensor) -> Tensor:
    """Map (count, batch, inputs) to float32 (count, batch, outputs)."""
    x = inputs.to(layers[0].dtype)
    for depth in range(0, len(layers), 2):
        if depth:
            x = functional.silu(x, inplace=not x.requires_grad)
        x = torch.baddbmm(layers[depth + 1], x, layers[depth])
    return x.float()
