"""A multilayer perceptron with little overhead per call."""

import functools
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

# Below this many multiplications, casting to bfloat16 costs more than its faster product saves.
BFLOAT16_WORTHWHILE = 128**3


@functools.cache
def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether `device` is a processor with bfloat16 instructions."""
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


class MLP(nn.Module):
    """Linear layers of the given `sizes`. `normalise` puts a layer norm before each activation."""

    def __init__(
        self,
        sizes: Sequence[int],
        activation: Callable[[Tensor], Tensor] = torch.relu,
        *,
        normalise: bool = False,
        output_gain: float = 1.0,
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*shape) for shape in pairwise(sizes))
        # Reading parameters through modules costs as much as a small layer does.
        self._pairs: list[tuple[Tensor, Tensor]] = [(layer.weight, layer.bias) for layer in self.layers]  # type: ignore[misc]
        self.activation, self.normalise = activation, normalise
        self.scale_output(output_gain)
        # Torch's layer norm takes half the time when it is given a gain and a shift, even idle ones.
        for width in set(sizes[1:-1]) if normalise else ():
            self.register_buffer(f"ones_{width}", torch.ones(width), persistent=False)
            self.register_buffer(f"zeros_{width}", torch.zeros(width), persistent=False)

    @torch.no_grad()
    def scale_output(self, factor: float) -> None:
        for parameter in self._pairs[-1]:
            parameter.mul_(factor)

    def forward(self, x: Tensor, *, fast: bool = False, frozen: bool = False) -> Tensor:
        """`fast` allows bfloat16 between hidden layers; `frozen` sends no gradient to the weights."""
        *hidden, output = [(w.detach(), b.detach()) for w, b in self._pairs] if frozen else self._pairs
        fast = fast and has_fast_bfloat16(x.device)
        for depth, (weight, bias) in enumerate(hidden):
            # Inputs and outputs keep full precision: bfloat16 is too coarse for a state or a value.
            if fast and depth and x.shape[0] * weight.numel() >= BFLOAT16_WORTHWHILE:
                x = functional.linear(x.bfloat16(), weight.bfloat16(), bias.bfloat16())
            else:
                x = functional.linear(x.float() if fast else x, weight, bias)
            if self.normalise:
                width, buffers = x.shape[-1], self._buffers
                x = torch.layer_norm(x, [width], buffers[f"ones_{width}"], buffers[f"zeros_{width}"])
            x = self.activation(x)
        return functional.linear(x.float() if fast else x, *output)
