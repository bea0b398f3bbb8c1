"""A ReLU perceptron's passes on a processor, as one autograd node.

Taken a member at a time, its layers stay in cache, and no time goes to dispatch between them.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dualrl_plugins.core.compiling import compiler
from dualrl_plugins.nn.products import multiply

compiled = compiler("reassoc", "contract")
EPSILON = np.float32(1e-5)  # layer norm's
ZERO = np.float32(0)

type Arrays = tuple[np.ndarray, ...]


class Passes(torch.autograd.Function):
    """`reference(layers, x)` is the same function in torch, which serves for second derivatives."""

    @staticmethod
    def forward(ctx: Any, reference: Any, normalise: bool, keep: bool, x: Tensor, *layers: Tensor) -> Tensor:
        inputs, arrays = x.detach().contiguous().numpy(), tuple(layer.detach().numpy() for layer in layers)
        count, rows, _ = inputs.shape
        kept = count if keep else 1
        hidden = tuple(np.empty((kept, rows, bias.shape[2]), np.float32) for bias in arrays[1:-2:2])
        gains = np.empty((kept, len(hidden), rows), np.float32)
        out = np.empty((count, rows, arrays[-1].shape[2]), np.float32)
        _forward(inputs, arrays, normalise, hidden, gains, out)
        ctx.state, ctx.reference = (inputs, arrays, normalise, hidden, gains), reference
        ctx.save_for_backward(x, *layers)
        return torch.from_numpy(out)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        needed, (inputs, arrays, *_) = ctx.needs_input_grad[3:], ctx.state
        if torch.is_grad_enabled():
            x, *layers = saved = ctx.saved_tensors
            wanted = [tensor for tensor, need in zip(saved, needed, strict=True) if need]
            found = iter(torch.autograd.grad(ctx.reference(layers, x), wanted, slope, create_graph=True))
            return None, None, None, *(next(found) if need else None for need in needed)
        by_input, by_layer = np.empty_like(inputs), tuple(map(np.empty_like, arrays))
        _backward(*ctx.state, slope.contiguous().numpy(), by_input, by_layer, needed[0], any(needed[1:]))
        slopes = zip((by_input, *by_layer), needed, strict=True)
        return None, None, None, *(torch.from_numpy(array) if need else None for array, need in slopes)


@compiled
def _normalise(rows: np.ndarray, gains: np.ndarray) -> None:
    share = np.float32(1 / rows.shape[1])
    for row in range(len(rows)):
        mean = variance = ZERO
        for column in range(rows.shape[1]):
            mean += rows[row, column]
        mean *= share
        for column in range(rows.shape[1]):
            variance += (rows[row, column] - mean) * (rows[row, column] - mean)
        gains[row] = gain = np.float32(1) / np.sqrt(variance * share + EPSILON)
        for column in range(rows.shape[1]):
            rows[row, column] = (rows[row, column] - mean) * gain


@compiled
def _pull_back(slopes: np.ndarray, rows: np.ndarray, gains: np.ndarray, normalise: bool) -> None:
    """From the slopes after the activation to those before the layer norm, in place."""
    share = np.float32(1 / rows.shape[1])
    for row in range(len(rows)):
        mean = along = ZERO
        for column in range(rows.shape[1]):
            slope = slopes[row, column]
            slopes[row, column] = slope = slope if rows[row, column] > ZERO else ZERO
            mean += slope
            along += slope * rows[row, column]
        if normalise:
            mean, along, gain = mean * share, along * share, gains[row]
            for column in range(rows.shape[1]):
                slopes[row, column] = (slopes[row, column] - mean - along * rows[row, column]) * gain


@compiled
def _rectified(rows: np.ndarray) -> np.ndarray:
    out = np.empty_like(rows)
    source, target = rows.reshape(-1), out.reshape(-1)
    for index in range(len(source)):
        target[index] = ZERO if source[index] < ZERO else source[index]  # NaN passes, to be noticed
    return out


@compiled
def _forward(
    inputs: np.ndarray, layers: Arrays, normalise: bool, hidden: Arrays, gains: np.ndarray, out: np.ndarray
) -> None:
    """`hidden` gets each layer's outputs before the activation, for every member if it has room."""
    for member in range(len(inputs)):
        x, slot = inputs[member], member % len(gains)
        for depth in range(len(hidden)):
            rows = hidden[depth][slot]
            multiply(x, layers[2 * depth][member], layers[2 * depth + 1][member, 0], rows)
            if normalise:
                _normalise(rows, gains[slot, depth])
            x = _rectified(rows)
        multiply(x, layers[-2][member], layers[-1][member, 0], out[member])


@compiled
def _backward(
    inputs: np.ndarray,
    layers: Arrays,
    normalise: bool,
    hidden: Arrays,
    gains: np.ndarray,
    by_output: np.ndarray,
    by_input: np.ndarray,
    by_layer: Arrays,
    wants_input: bool,
    wants_layers: bool,
) -> None:
    ones = np.ones((1, inputs.shape[1]), np.float32)
    for member in range(len(inputs)):
        slopes = by_output[member]
        for depth in range(len(hidden), -1, -1):
            weights = layers[2 * depth][member]
            zeros = np.zeros(max(weights.shape), np.float32)
            if wants_layers:
                x = _rectified(hidden[depth - 1][member]) if depth else inputs[member]
                multiply(x.T, slopes, zeros, by_layer[2 * depth][member])
                multiply(ones, slopes, zeros, by_layer[2 * depth + 1][member])
            if depth:
                earlier = np.empty_like(hidden[depth - 1][member])
                multiply(slopes, weights.T, zeros, earlier)
                _pull_back(earlier, hidden[depth - 1][member], gains[member, depth - 1], normalise)
                slopes = earlier
            elif wants_input:
                multiply(slopes, weights.T, zeros, by_input[member])
