"""Formulas applied entry by entry, and reductions of them, over views of any shape and strides."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from dualrl_plugins.nn.native.kernels import LANES, Frame, Operand
from dualrl_plugins.nn.native.lanes import FLOAT, Lanes
from dualrl_plugins.nn.native.program import Program, Walk
from dualrl_plugins.nn.native.views import View

type Formula = Callable[..., Lanes]
type Input = View | float | None
type Kinds = tuple[tuple[torch.dtype, bool] | None, ...]  # each one's type, and whether its lanes differ

WIDEST_SUM = 4 * LANES  # several registers, so that no addition waits for the one before


class Reduction(NamedTuple):
    start: float
    join: Formula
    instruction: str


SUM = Reduction(0.0, operator.add, "fadd")
MAX = Reduction(-math.inf, Lanes.maximum, "fmaximum")
MIN = Reduction(math.inf, Lanes.minimum, "fminimum")


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # the output's, and then each input's

    @property
    def fits_lanes(self) -> bool:
        return max(self.strides) <= 1


def same(x: Lanes) -> Lanes:
    return x


def apply(program: Program, formula: Formula, out: View, *inputs: Input) -> None:
    """out = formula(*inputs), which are broadcast."""
    views = _views(program, out, inputs)
    axes = _axes(out.shape, views) or [_lone(views)]
    if axes[-1].fits_lanes:
        pieces = _pieces(views, axes.pop(), LANES)
    else:
        pieces = iter([(views, _lone(views), _lone(views), 1)])
    for piece, lanes, blocks, width in pieces:
        *others, outer, inner = [_lone(views), *sorted([*axes, blocks], key=_size)]
        kernel = _write_map, formula, out.dtype, _kinds(inputs, piece, lanes), width
        _add(program, kernel, piece, others, outer, inner)


def reduce(program: Program, how: Reduction, formula: Formula, out: View, *inputs: Input) -> None:
    """formula(*inputs), reduced along the axes where `out` has one entry. The first input has the shape."""
    views = _views(program, out, inputs)
    axes = _axes(views[1].shape, views)
    kept, reduced = ([axis for axis in axes if bool(axis.strides[0]) == keep] for keep in (True, False))
    if len(reduced) > 1:  # one axis at a time
        shape = list(views[1].shape)
        shape[next(i for i, size in enumerate(shape) if size > out.shape[i])] = 1
        reduce(program, how, formula, partial := View.empty(*shape), *inputs)
        return reduce(program, how, same, out, partial)
    inner = reduced[0] if reduced else _lone(views)
    if along := inner.size > 1 and inner.fits_lanes:
        width = max(size for size in range(1, WIDEST_SUM + 1) if inner.size % size == 0)
        piece, lanes, inner, _ = next(_pieces(views, inner, width))
        pieces = iter([(piece, lanes, _lone(views), width)])
    elif kept and kept[-1].fits_lanes:
        pieces = _pieces(views, kept.pop(), WIDEST_SUM)
    else:
        pieces = iter([(views, _lone(views), _lone(views), 1)])
    for piece, lanes, blocks, width in pieces:
        *others, outer = sorted([*kept, blocks], key=_size)
        kernel = _write_reduction, formula, _kinds(inputs, piece, lanes), width, how, along
        _add(program, kernel, piece, others, outer, inner)


_size = operator.attrgetter("size")


def _views(program: Program, out: View, inputs: Sequence[Input]) -> list[View]:
    given = (one for one in inputs if one is not None)
    return [out, *(one if isinstance(one, View) else program.constant(one) for one in given)]


def _lone(views: Sequence[View]) -> Axis:
    return Axis(1, (0,) * len(views))


def _axes(shape: Sequence[int], views: Sequence[View]) -> list[Axis]:
    """As few as can be, in the order of the output's memory."""
    every = map(Axis, shape, zip(*(view.spread(shape) for view in views), strict=True), strict=True)
    axes: list[Axis] = []
    for size, strides in sorted(every, key=lambda axis: axis.strides, reverse=True):
        if axes and axes[-1].strides == tuple(size * stride for stride in strides):
            size *= axes.pop().size
        if size > 1:
            axes.append(Axis(size, strides))
    return axes


def _pieces(views: Sequence[View], lanes: Axis, widest: int) -> Iterator[tuple[list[View], Axis, Axis, int]]:
    """An axis as whole vectors, then the rest. Of each: the start, the axis, the steps and the width."""
    count, rest = divmod(lanes.size, widest)
    if count:
        yield list(views), lanes, Axis(count, tuple(widest * stride for stride in lanes.strides)), widest
    if rest:
        yield _moved(views, [lanes], [count * widest]), lanes, _lone(views), rest


def _moved(views: Sequence[View], axes: Sequence[Axis], indices: Sequence[int]) -> list[View]:
    moves = [(axis.strides, index) for axis, index in zip(axes, indices, strict=True) if index]
    if not moves:
        return list(views)
    return [
        replace(view, offset=view.offset + sum(strides[place] * index for strides, index in moves))
        for place, view in enumerate(views)
    ]


def _kinds(inputs: Sequence[Input], views: Sequence[View], lanes: Axis) -> Kinds:
    found = ((view.dtype, bool(stride)) for view, stride in zip(views[1:], lanes.strides[1:], strict=True))
    return tuple(None if one is None else next(found) for one in inputs)


def _add(
    program: Program, kernel: Any, views: Sequence[View], others: Sequence[Axis], outer: Axis, inner: Axis
) -> None:
    for indices in itertools.product(*(range(axis.size) for axis in others)):
        walks = map(Walk, _moved(views, others, indices), outer.strides, inner.strides, strict=True)
        program.add(kernel, (outer.size, inner.size), *walks)


def _read(frame: Frame, dtype: torch.dtype, kinds: Kinds, width: int) -> tuple[Operand, Callable[..., list]]:
    """The output, and a function from the loops' indices to the inputs."""
    out, *operands = frame.operands([dtype, *(kind[0] for kind in kinds if kind)])

    def inputs(*indices: Any) -> list[Lanes | None]:
        places = (operand.at(*indices) for operand in operands)
        return [
            kind and (next(places).load(width) if kind[1] else next(places).load(1).repeated(width))
            for kind in kinds
        ]

    return out, inputs


def _write_map(frame: Frame, formula: Formula, dtype: torch.dtype, kinds: Kinds, width: int) -> None:
    out, inputs = _read(frame, dtype, kinds, width)

    def write_row(row: Any) -> None:
        frame.loop(frame.inner, lambda column: out.at(row, column).store(formula(*inputs(row, column))))

    frame.loop(frame.outer, write_row)


def _write_reduction(
    frame: Frame, formula: Formula, kinds: Kinds, width: int, how: Reduction, along_lanes: bool
) -> None:
    out, inputs = _read(frame, torch.float32, kinds, width)

    def write_row(row: Any) -> None:
        (found,) = frame.loop(
            frame.inner,
            lambda column, so_far: [how.join(so_far, formula(*inputs(row, column)).to(FLOAT))],
            [frame.filled(width, how.start)],
        )
        out.at(row).store(found.across(how.instruction) if along_lanes else found)

    frame.loop(frame.outer, write_row)
