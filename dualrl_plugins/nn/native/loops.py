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
    for piece, lanes, width, loops in _cover(views):
        _add(program, (_write_map, formula, out.dtype, _kinds(inputs, piece, lanes), width), piece, loops)


def gather(program: Program, out: View, source: View, axis: int, index: View, *, wraps: bool = False) -> None:
    """As `torch.gather`, with `index` broadcast. If it `wraps`, a negative one counts from the end."""
    first = replace(source, shape=out.shape).narrow(axis, 0, 1)
    fixed = out.dtype, source.shape[axis], source.strides[axis], wraps
    views = [out, first, index, program.fault]
    for piece, _, width, loops in _cover(views, lambda lanes: lanes.strides == (1, 1, 0, 0)):
        _add(program, (_write_gathering, width, *fixed), piece, loops)


def _cover(
    views: Sequence[View], suits: Callable[[Axis], bool] = lambda axis: axis.fits_lanes
) -> Iterator[tuple[list[View], Axis, int, list[Axis]]]:
    """Parts of the output. Of each: the start, the axis of the lanes, their number, and the loops."""
    axes = _axes(views[0].shape, views) or [_lone(views)]
    if suits(axes[-1]):
        pieces = _pieces(views, axes.pop(), LANES)
    else:
        pieces = iter([(list(views), _lone(views), _lone(views), 1)])
    for piece, lanes, blocks, width in pieces:
        # The two longest axes become the kernel's loops, and it goes through memory in order.
        *others, second, longest = [_lone(views), *sorted([*axes, blocks], key=_size)]
        in_order = second.size == 1 or second.strides > longest.strides or width == 1
        yield piece, lanes, width, [*others, *((second, longest) if in_order else (longest, second))]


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
        kernel = _write_reduction, formula, _kinds(inputs, piece, lanes), width, how, along
        _add(program, kernel, piece, [*sorted([*kept, blocks], key=_size), inner])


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


def _add(program: Program, kernel: Any, views: Sequence[View], loops: Sequence[Axis]) -> None:
    *others, outer, inner = loops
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

    frame.loops(lambda *indices: out.at(*indices).store(formula(*inputs(*indices))))


def _write_gathering(
    frame: Frame, width: int, dtype: torch.dtype, size: int, stride: int, wraps: bool
) -> None:
    out, source, indices, fault = frame.operands([dtype, dtype, torch.int64, torch.int64])

    def write_entry(*turn: Any) -> None:
        index = indices.at(*turn).load(1)
        index = (index < 0).choose(index + size, index) if wraps else index
        strays = (index < 0) | (index >= size)
        with frame.only_if(strays):
            fault.at().store(strays)
        out.at(*turn).store(source.at(*turn).moved((~strays).choose(index, 0) * stride).load(width))

    frame.loops(write_entry)


def _write_reduction(
    frame: Frame, formula: Formula, kinds: Kinds, width: int, how: Reduction, along_lanes: bool
) -> None:
    out, inputs = _read(frame, torch.float32, kinds, width)

    # LLVM keeps a vector whole from one turn to the next only if its width is a power of two.
    picks = [min(lane, width) for lane in range(1 << (width - 1).bit_length())]

    def write_row(row: Any) -> None:
        def join(column: Any, so_far: Lanes) -> list[Lanes]:
            terms = formula(*inputs(row, column)).to(FLOAT)
            return [how.join(so_far, terms.shuffled(picks, frame.filled(width, how.start)))]

        (found,) = frame.loop(frame.inner, join, [frame.filled(len(picks), how.start)])
        out.at(row).store(found.across(how.instruction) if along_lanes else found.shuffled(range(width)))

    frame.loop(frame.outer, write_row)
