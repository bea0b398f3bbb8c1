"""Matrix products for small layers, compiled for the processor at hand.

They can be called from compiled code, and unlike a BLAS lose nothing on thin operands.
"""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dualrl_plugins.core.compiling import compiler

compiled = compiler()
# A tile's sums fill half of the vector registers.
ROWS, WIDE, NARROW = 4, 64 if binding.get_host_cpu_features().get("avx512f") else 16, 16


def _tile(width: int) -> Any:
    """out[rows, columns] = bias + left[rows] @ right, for `ROWS` by `width` entries."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kinds, (row, column) = signature.args[:4], arguments[4:]
        given = zip(kinds, arguments[:4], strict=True)
        left, right, bias, out = (context.make_array(kind)(context, builder, one) for kind, one in given)
        vector, lanes = ir.VectorType(ir.FloatType(), width), ir.VectorType(ir.IntType(32), width)
        fused = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{width}f32"
        )

        def address(array: Any, kind: Any, *index: Any) -> Any:
            return cgutils.get_item_pointer(context, builder, kind, array, index)

        def as_vector(pointer: Any) -> Any:
            return builder.bitcast(pointer, vector.as_pointer())

        # Past the edge, the last row is done again.
        last = builder.sub(builder.extract_value(out.shape, 0), row.type(1))
        wanted = [builder.add(row, row.type(offset)) for offset in range(ROWS)]
        rows = [builder.select(builder.icmp_signed("<", one, last), one, last) for one in wanted]
        start = builder.load(as_vector(address(bias, kinds[2], column.type(0))), align=4, typ=vector)
        sums = [cgutils.alloca_once_value(builder, start) for _ in rows]
        with cgutils.for_range(builder, builder.extract_value(right.shape, 0)) as loop:
            across = builder.load(
                as_vector(address(right, kinds[1], loop.index, column.type(0))), align=4, typ=vector
            )
            for one, total in zip(rows, sums, strict=True):
                number = builder.load(address(left, kinds[0], one, loop.index))
                first = builder.insert_element(vector(ir.Undefined), number, ir.IntType(32)(0))
                repeated = builder.shuffle_vector(first, first, lanes(None))
                builder.store(builder.call(fused, [repeated, across, builder.load(total)]), total)
        for one, total in zip(rows, sums, strict=True):
            builder.store(builder.load(total), as_vector(address(out, kinds[3], one, column)), align=4)

    @intrinsic
    def tile(_: Any, left: Any, right: Any, bias: Any, out: Any, row: Any, column: Any) -> Any:
        return types.void(left, right, bias, out, types.intp, types.intp), generate

    return tile


_wide_tile, _narrow_tile = _tile(WIDE), _tile(NARROW)


@compiled
def _panel(right: np.ndarray, first: int, width: int, room: np.ndarray) -> np.ndarray:
    """`width` columns of `right`, padded with zeros, and starting on a cache line: a split load costs two."""
    start, used = -room.ctypes.data % 64 // 4, min(width, right.shape[1] - first)
    panel = room[np.intp(start) : np.intp(start) + len(right) * width].reshape(len(right), width)
    if used < width:
        panel[:] = 0
    for row in range(len(right)):
        source, target = right[row, first:], panel[row]
        for column in range(used):
            target[column] = source[column]
    return panel


@compiled
def multiply(left: np.ndarray, right: np.ndarray, bias: np.ndarray, out: np.ndarray) -> None:
    """out = bias + left @ right, in float32. `bias` and `out` are contiguous, and `bias` may be too long."""
    (rows, columns), room = out.shape, np.empty(len(right) * WIDE + 16, np.float32)
    whole = columns - columns % WIDE
    for first in range(0, whole, WIDE):
        panel, start = _panel(right, first, WIDE, room), bias[first:]
        for row in range(0, rows, ROWS):
            _wide_tile(left, panel, start, out, row, first)
    for first in range(whole, columns, NARROW):
        panel, used = _panel(right, first, NARROW, room), min(NARROW, columns - first)
        start, padded = np.zeros(NARROW, np.float32), np.empty((rows, NARROW), np.float32)
        for column in range(used):
            start[column] = bias[first + column]
        for row in range(0, rows, ROWS):
            _narrow_tile(left, panel, start, padded, row, 0)
        for column in range(used):
            for row in range(rows):
                out[row, first + column] = padded[row, column]
