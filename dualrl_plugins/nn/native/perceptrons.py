"""Plans for a perceptron's passes. Taken a member at a time, its layers stay in cache."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch

from dualrl_plugins.nn.native.kernels import Frame
from dualrl_plugins.nn.native.lanes import Lanes, total
from dualrl_plugins.nn.native.loops import SUM, apply, reduce, same
from dualrl_plugins.nn.native.products import LINE, multiply, padded
from dualrl_plugins.nn.native.program import Program, Walk
from dualrl_plugins.nn.native.views import View

EPSILON = 1e-5  # layer norm's

type Kind = Literal["relu", "normalised relu", "swish"]


class Hidden(NamedTuple):
    """What the backward pass needs of a layer."""

    rows: View
    """The outputs. With a layer norm or swish, those before the activation."""
    gains: View


def kept_size(rows: int, widths: Sequence[int]) -> int:
    """The floats that one member's hidden layers take."""
    return sum(rows * padded(1, width).strides[0] + -(-rows // LINE) * LINE for width in widths)


def _hidden(kept: View, rows: int, layers: Sequence[View]) -> list[Hidden]:
    found, offset = [], kept.offset
    for bias in layers[1:-2:2]:
        outputs = replace(padded(rows, bias.shape[-1]), memory=kept.memory, offset=offset)
        found.append(Hidden(outputs, kept.narrow(0, offset - kept.offset + rows * outputs.strides[0], rows)))
        offset += kept_size(rows, bias.shape[-1:])
    return found


def forward(program: Program, kind: Kind, out: View, kept: View | None, x: View, *layers: View) -> None:
    """`kept` has a row of `kept_size` for each member, if a backward pass may follow."""
    count, rows, _ = x.shape
    for member in range(count):
        hidden = None if kept is None else _hidden(kept[member], rows, layers)
        inputs = x[member]
        for depth in range(len(layers) // 2 - 1):
            weights, bias = layers[2 * depth][member], layers[2 * depth + 1][member]
            outputs, gains = hidden[depth] if hidden else (padded(rows, bias.shape[-1]), View.empty(rows))
            multiply(program, outputs, inputs, weights, _activated if kind == "relu" else operator.add, bias)
            inputs = padded(*outputs.shape) if hidden and kind != "relu" else outputs
            if kind == "swish":
                apply(program, _swish, inputs, outputs)
            elif kind == "normalised relu":
                _by_row(program, _write_normalisation, outputs, inputs, gains)
        multiply(program, out[member], inputs, layers[-2][member], operator.add, layers[-1][member])


def backward(program: Program, kind: Kind, by_output: View, kept: View, *views: Any) -> None:
    """`views` are the inputs and the layers, and then the slopes by each, or None where none is wanted."""
    (x, *layers), (by_input, *by_layer) = views[: len(views) // 2], views[len(views) // 2 :]
    count, rows, _ = x.shape
    for member in range(count):
        slopes, hidden = by_output[member], _hidden(kept[member], rows, layers)
        for depth in range(len(hidden), -1, -1):
            back = layers[2 * depth][member].transposed()
            by_weights, by_bias = by_layer[2 * depth : 2 * depth + 2]
            inputs = hidden[depth - 1].rows if depth else x[member]
            if by_weights is not None:
                activated = inputs
                if depth and kind != "relu":
                    activation = _swish if kind == "swish" else Lanes.rectified
                    apply(program, activation, activated := padded(*inputs.shape), inputs)
                multiply(program, by_weights[member], activated.transposed(), slopes)
            if by_bias is not None:
                reduce(program, SUM, same, by_bias[member], slopes)
            if depth:
                earlier = padded(*inputs.shape)
                if kind == "swish":  # apart from the product, which leaves too few registers for it
                    multiply(program, earlier, slopes, back)
                    apply(program, _through_swish, earlier, earlier, inputs)
                else:
                    multiply(program, earlier, slopes, back, _where_active, inputs)
                if kind == "normalised relu":
                    _by_row(program, _write_pull_back, earlier, *hidden[depth - 1])
                slopes = earlier
            elif by_input is not None:
                multiply(program, by_input[member], slopes, back)


def _activated(products: Lanes, bias: Lanes) -> Lanes:
    return (products + bias).rectified()


def _where_active(slopes: Lanes, outputs: Lanes) -> Lanes:
    return (outputs > 0).choose(slopes, 0)


def _swish(x: Lanes) -> Lanes:
    return x / (1 + (-x).exp())


def _through_swish(slopes: Lanes, x: Lanes) -> Lanes:
    gate = 1 / (1 + (-x).exp())
    return slopes * gate * x.times_plus(1 - gate, 1)


def _by_row(program: Program, writer: Any, *views: View) -> None:
    rows, width = views[0].shape
    program.add((writer, width), (rows, 1), *(Walk(view, view.strides[0]) for view in views))


def _write_normalisation(frame: Frame, width: int) -> None:
    operands = frame.operands([torch.float32] * 3)

    def write_row(row: Any) -> None:
        own, activated, gains = (operand.at(row) for operand in operands)
        pieces = own.row(width)
        mean = total(pieces) * (1 / width)
        pieces = [piece - mean.repeated(piece.width) for piece in pieces]
        gain = 1 / total([piece * piece for piece in pieces]).times_plus(1 / width, EPSILON).sqrt()
        gains.store(gain)
        own.store_row(pieces := [piece * gain.repeated(piece.width) for piece in pieces])
        activated.store_row(piece.rectified() for piece in pieces)

    frame.loop(frame.outer, write_row)


def _write_pull_back(frame: Frame, width: int) -> None:
    """From the slopes after the layer norm to those before it, in place."""
    operands = frame.operands([torch.float32] * 3)

    def write_row(row: Any) -> None:
        own, normalised, gains = (operand.at(row) for operand in operands)
        pairs, gain = list(zip(own.row(width), normalised.row(width), strict=True)), gains.load(1)
        mean = total([slope for slope, _ in pairs]) * (1 / width)
        against = total([slope * output for slope, output in pairs]) * (-1 / width)

        def pulled(slope: Lanes, output: Lanes) -> Lanes:
            shift, tilt, scale = (one.repeated(slope.width) for one in (mean, against, gain))
            return output.times_plus(tilt, slope - shift) * scale

        own.store_row(pulled(*pair) for pair in pairs)

    frame.loop(frame.outer, write_row)
