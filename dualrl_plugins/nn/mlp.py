"""Many perceptrons of one shape, run as one."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

type Activation = Callable[[Tensor], Tensor] | type[nn.Module]

# Below this many multiplications in a layer, neither bfloat16 nor threads repay their overhead.
BFLOAT16_WORTHWHILE = THREADS_WORTHWHILE = 256**3
FEW_THREADS = 2


@functools.cache
def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether `device` is a processor with bfloat16 instructions."""
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class MLP(nn.Module):
    """`count` independent perceptrons with layers of the given `sizes`.

    They map (count, batch, inputs) to (count, batch, outputs); a single one also takes (batch, inputs).
    `normalise` puts a layer norm before each activation.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: Activation = torch.relu_,
        *,
        count: int = 1,
        normalise: bool = False,
        output_gain: float = 1.0,
    ) -> None:
        super().__init__()
        # A plain list, since reading parameters through a module costs as much as a small layer does.
        self.layers: list[Tensor] = []
        for depth, (fan_in, fan_out) in enumerate(pairwise(sizes)):
            for name, rows in (("weight", fan_in), ("bias", 1)):
                parameter = nn.Parameter((2 * torch.rand(count, rows, fan_out) - 1) / math.sqrt(fan_in))
                self.register_parameter(f"{name}_{depth}", parameter)
                self.layers.append(parameter)
        self.activation = activation() if isinstance(activation, type) else activation
        self.normalise = normalise
        self.rescale(output_gain)

    @torch.no_grad()
    def rescale(self, factor: float | Tensor, shift: float | Tensor = 0.0) -> None:
        """Make each output `factor` times what it was, plus `shift`."""
        self.layers[-2].mul_(factor)
        self.layers[-1].mul_(factor).add_(shift)

    def forward(self, x: Tensor, *, allow_bfloat16: bool = False, frozen: bool = False) -> Tensor:
        """A `frozen` pass sends no gradient to the weights."""
        layers = [layer.detach() for layer in self.layers] if frozen else self.layers
        stacked = x.unsqueeze(0) if x.dim() == 2 else x
        if (
            allow_bfloat16
            and has_fast_bfloat16(x.device)
            and _work(layers, stacked) >= BFLOAT16_WORTHWHILE
            and not isinstance(self.activation, nn.PReLU)
        ):
            # Inputs and outputs keep full precision: bfloat16 is too coarse for a state or a value.
            layers = [*layers[:2], *(layer.bfloat16() for layer in layers[2:-2]), *layers[-2:]]
        out = run_quickly(layers, stacked, self.activation, self.normalise)
        return out.squeeze(0) if x.dim() == 2 else out


def swish(x: Tensor) -> Tensor:
    return functional.silu(x, inplace=not x.requires_grad)


COMPILED: dict[tuple[Callable, bool], Any] = {
    (torch.relu_, False): "relu",
    (torch.relu_, True): "normalised relu",
    (swish, False): "swish",
}


def run_quickly(layers: Sequence[Tensor], x: Tensor, activation: Callable, normalise: bool = False) -> Tensor:
    """As `run_layers`, by compiled passes where there are any."""
    run = functools.partial(run_layers, activation=activation, normalise=normalise)
    if (activation, normalise) not in COMPILED or not _compiles(layers, x):
        return run(layers, x)
    from dualrl_plugins.nn.passes import Passes  # loads LLVM, which acting can do without

    return Passes.apply(run, COMPILED[activation, normalise], torch.is_grad_enabled(), x, *layers)


def _work(layers: Sequence[Tensor], x: Tensor) -> int:
    """The multiplications in a member's second layer, if that is a hidden one."""
    return x.shape[1] * layers[2].shape[1] * layers[2].shape[2] if len(layers) > 4 else 0


def _compiles(layers: Sequence[Tensor], x: Tensor) -> bool:
    """Whether this is an update that the compiled passes serve, and serve faster than torch's threads."""
    if not (type(x) is Tensor and x.is_cpu and x.dtype == torch.float32) or torch.is_inference_mode_enabled():
        return False
    if not (
        x.dim() == 3 and x.numel() and x.shape[::2] == layers[0].shape[:2] and (work := _work(layers, x))
    ):
        return False  # compiled code checks nothing, so torch is left to refuse what does not fit
    if any(layer.dtype != x.dtype or not layer.is_cpu for layer in layers[:3:2]):
        return False
    return work < THREADS_WORTHWHILE or torch.get_num_threads() <= FEW_THREADS


def run_layers(layers: Sequence[Tensor], x: Tensor, activation: Callable, normalise: bool = False) -> Tensor:
    """`layers` holds each layer's weights and then its biases. Each multiplies in its own precision."""
    for depth in range(0, len(layers), 2):
        if depth:
            if normalise:
                x = functional.layer_norm(x, x.shape[-1:], *_idle_affine(x.shape[-1], x.device))
            x = activation(x)
        weight = layers[depth]
        x = torch.baddbmm(layers[depth + 1], x if x.dtype == weight.dtype else x.to(weight.dtype), weight)
    return x


@functools.cache
def _idle_affine(width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Torch's layer norm takes half the time when it is given a gain and a shift, even idle ones."""
    with torch.inference_mode(False):
        return torch.ones(width, device=device), torch.zeros(width, device=device)
