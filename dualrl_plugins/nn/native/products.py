"""Matrix products for small layers. Unlike a BLAS, they lose nothing on thin operands."""

import operator
from dataclasses import replace
from typing import Any

import torch

from dualrl_plugins.nn.native.kernels import LANES, Frame
from dualrl_plugins.nn.native.lanes import Lanes
from dualrl_plugins.nn.native.loops import SUM, Formula, apply, reduce, same
from dualrl_plugins.nn.native.program import Program, Walk
from dualrl_plugins.nn.native.views import View

# A tile's sums fill three quarters of the vector registers.
ROWS, WIDTH = 6, 64 if LANES == 16 else 16
FEW_COLUMNS = 3
LINE = 16  # floats in a cache line


def padded(*shape: int) -> View:
    """Rows start on a cache line. Long ones take an odd number of lines, or they would evict each other."""
    lines = -(-shape[-1] // LINE)
    return View.empty(*shape[:-1], (lines | (lines > 4)) * LINE).narrow(-1, 0, shape[-1])


def multiply(
    program: Program, out: View, left: View, right: View, finish: Formula = same, extra: View | None = None
) -> None:
    """out = finish(left @ right, extra). `out` and `extra`, which is broadcast, have contiguous rows."""
    (rows, columns), extras = out.shape, [] if extra is None else [extra]
    if columns < LANES < rows and left.strides[0] == 1 and extra is None:
        flipped = out.transposed() if out.strides[0] == 1 else View.empty(columns, rows)
        multiply(program, flipped, right.transposed(), left.transposed(), finish)
        if flipped.memory is not out.memory:
            apply(program, same, out, flipped.transposed())
    elif columns <= FEW_COLUMNS and left.strides[1] == 1:
        for column in range(columns):
            weights = right.select(1, column)
            if weights.strides != (1,):
                apply(program, same, weights := View.empty(*weights.shape), right.select(1, column))
            reduce(program, SUM, operator.mul, out.narrow(1, column, 1), left, weights)
        apply(program, finish, out, out, *extras)
    else:
        for first in range(0, columns, WIDTH):
            width = min(WIDTH, columns - first)
            parts = [view.narrow(-1, first, width) for view in (out, right, *extras)]
            _multiply_panel(program, finish, left, *parts)


def _multiply_panel(
    program: Program, finish: Formula, left: View, out: View, right: View, *extras: View
) -> None:
    (rows, width), depth = out.shape, right.shape[0]
    lanes = -(-width // LANES) * LANES
    # A load that spans two cache lines costs two, and weights lie anywhere.
    aligned = right.strides[1] == 1 and right.strides[0] > right.shape[1] and right.strides[0] // LINE % 2
    if lanes > width or right.strides[1] != 1 or (rows > 4 * ROWS and not aligned):
        panel = View.empty(depth, lanes)
        if lanes > width:
            apply(program, same, panel, 0.0)
        _copy(program, panel.narrow(1, 0, width), right)
        right = panel
    height = min(ROWS if lanes > LANES else 8, rows)
    kernel = _write_tile, height, width, left.strides[0], out.strides[0], finish
    kernel += tuple(extra.spread(out.shape)[0] for extra in extras)  # type: ignore[assignment]
    # Rows that are left over get a tile that overlaps the one before.
    for first, count in (0, rows // height), (rows - height, int(rows % height > 0)):
        moving = []
        for view in (out, left, *extras):
            stride = view.spread(out.shape)[0]
            start = replace(view, offset=view.offset + first * stride)
            moving.append(Walk(start, height * stride, view.strides[-1]))
        program.add(kernel, (count, depth), Walk(right, 0, right.strides[0]), *moving)


def _copy(program: Program, out: View, source: View) -> None:
    """One that transposes is done in squares, as far as they reach."""
    rows, columns = (size - size % LANES if source.strides[0] == 1 else 0 for size in out.shape)
    program.add(
        (_write_transposition, out.strides[0], source.strides[1]),
        (columns // LANES, rows // LANES),
        Walk(out, LANES, LANES * out.strides[0]),
        Walk(source, LANES * source.strides[1], LANES),
    )
    for axis, done in enumerate((rows, columns)):
        if left := out.shape[axis] - done:
            apply(program, same, out.narrow(axis, done, left), source.narrow(axis, done, left))
        if not done:
            return
        out, source = out.narrow(axis, 0, done), source.narrow(axis, 0, done)


def _write_tile(
    frame: Frame, height: int, width: int, left_stride: int, out_stride: int, finish: Formula, *strides: int
) -> None:
    right, out, left, *extras = frame.operands([torch.float32] * (3 + len(strides)))
    widths = [min(LANES, width - first) for first in range(0, width, LANES)]

    def write_tile(tile: Any) -> None:
        def add_products(step: Any, *sums: Lanes) -> list[Lanes]:
            across, down = right.at(tile, step).row(LANES * len(widths)), left.at(tile, step)
            factors = (down.load(1, row * left_stride).repeated(LANES) for row in range(height))
            pairs = ((factor, piece) for factor in factors for piece in across)
            return [
                factor.times_plus(piece, so_far) for (factor, piece), so_far in zip(pairs, sums, strict=True)
            ]

        sums = iter(frame.loop(frame.inner, add_products, [frame.filled(LANES)] * height * len(widths)))
        target, places = out.at(tile), [extra.at(tile) for extra in extras]
        for row in range(height):
            found = [next(sums).shuffled(range(size)) for size in widths]
            others = (place.row(width, row * stride) for place, stride in zip(places, strides, strict=True))
            target.store_row(map(finish, found, *others, strict=True), row * out_stride)

    frame.loop(frame.outer, write_tile)


def _write_transposition(frame: Frame, out_stride: int, source_stride: int) -> None:
    out, source = frame.operands([torch.float32] * 2)
    half = LANES // 2
    zips = [[start + lane // 2 + LANES * (lane % 2) for lane in range(LANES)] for start in (0, half)]

    def write_square(*indices: Any) -> None:
        origin, target = source.at(*indices), out.at(*indices)
        rows = [origin.load(LANES, row * source_stride) for row in range(LANES)]
        for _ in range(half.bit_length()):
            rows = [rows[row].shuffled(picks, rows[row + half]) for row in range(half) for picks in zips]
        for row, lanes in enumerate(rows):
            target.store(lanes, row * out_stride)

    frame.loops(write_square)
