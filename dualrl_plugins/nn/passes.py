"""A perceptron's passes on a processor, as one autograd node."""

import functools
from typing import Any

import torch
from torch import Tensor

from dualrl_plugins.nn.native import perceptrons, tape

_kept_size = functools.lru_cache(256)(perceptrons.kept_size)


class Passes(torch.autograd.Function):
    """`reference(layers, x)` is the same function in torch, which serves for second derivatives."""

    @staticmethod
    def forward(
        ctx: Any, reference: Any, kind: perceptrons.Kind, keep: bool, x: Tensor, *layers: Tensor
    ) -> Tensor:
        count, rows, _ = x.shape
        *widths, outputs = (bias.shape[2] for bias in layers[1::2])
        keep = keep and any(ctx.needs_input_grad)
        kept = x.new_empty(count, _kept_size(rows, tuple(widths))) if keep else None
        out = x.new_empty(count, rows, outputs)
        tape.run(perceptrons.forward, kind, out, kept, x, *layers)
        ctx.reference, ctx.kind, ctx.kept = reference, kind, kept
        ctx.save_for_backward(x, *layers)
        return out

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        needed, saved = ctx.needs_input_grad[3:], ctx.saved_tensors
        if torch.is_grad_enabled():
            x, *layers = saved
            wanted = [tensor for tensor, need in zip(saved, needed, strict=True) if need]
            found = iter(torch.autograd.grad(ctx.reference(layers, x), wanted, slope, create_graph=True))
            return None, None, None, *(next(found) if need else None for need in needed)
        slopes = [one.new_empty(one.shape) if need else None for one, need in zip(saved, needed, strict=True)]
        tape.run(perceptrons.backward, ctx.kind, slope, ctx.kept, *saved, *slopes)
        return None, None, None, *slopes
