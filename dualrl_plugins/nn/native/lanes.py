"""Vectors in LLVM's language, with Python's operators. Using one writes an instruction."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

BOOL, INT, FLOAT = KINDS = ir.IntType(1), ir.IntType(64), ir.FloatType()  # each promotes to the next
INT32 = ir.IntType(32)

LOG_TWO_PARTS = 0.693359375, -2.12194440e-4  # the first times a small whole number is exact
ROUNDER = 1.5 * 2**23  # adding it leaves a float's whole part in its lowest bits
EXP_RANGE = -86.0, 89.0  # beyond which the result is 0, or infinite


def _literal(kind: Any, width: int, text: str) -> Any:
    """Far quicker to write than a constant for each lane."""
    value = ir.Constant(ir.VectorType(kind, width), None)
    value.get_reference = lambda: text
    return value


def _arithmetic(on_floats: str, on_integers: str | None, *, reflected: bool = False) -> Callable[..., Lanes]:
    def apply(self: Lanes, other: Any) -> Lanes:
        left, right = self.promoted(other, INT if on_integers else FLOAT)[:: -1 if reflected else 1]
        name = on_integers if on_integers and left.kind != FLOAT else on_floats
        return self.wrap(getattr(self.builder, name)(left.value, right.value))

    return apply


def _comparison(symbol: str) -> Callable[..., Any]:
    def apply(self: Lanes, other: Any) -> Lanes:
        (left, right), builder = self.promoted(other, INT), self.builder
        on_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        compare = on_floats if left.kind == FLOAT else builder.icmp_signed
        return self.wrap(compare(symbol, left.value, right.value))

    return apply


class Lanes:
    """A vector of floats, integers or booleans. It mixes with numbers, and with vectors of its width."""

    def __init__(self, builder: ir.IRBuilder, value: Any) -> None:
        self.builder, self.value = builder, value
        self.kind, self.width = value.type.element, value.type.count

    def wrap(self, value: Any) -> Lanes:
        return Lanes(self.builder, value)

    def constant(self, number: float, kind: Any = FLOAT) -> Lanes:
        one = ir.Constant(kind, float(number) if kind == FLOAT else int(number))
        return self.wrap(_literal(kind, self.width, f"splat ({one})"))

    def to(self, kind: Any) -> Lanes:
        if kind == self.kind:
            return self
        if kind == BOOL:
            return self != 0
        builder = self.builder
        casts = {(BOOL, INT): builder.zext, (BOOL, FLOAT): builder.uitofp, (INT, FLOAT): builder.sitofp}
        cast = casts.get((self.kind, kind), builder.fptosi)
        return self.wrap(cast(self.value, ir.VectorType(kind, self.width)))

    def promoted(self, other: Any, least: Any) -> tuple[Lanes, Lanes]:
        own = other.kind if isinstance(other, Lanes) else FLOAT if isinstance(other, float) else INT
        kind = max(self.kind, own, least, key=KINDS.index)
        return self.to(kind), other.to(kind) if isinstance(other, Lanes) else self.constant(other, kind)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", None), _arithmetic("fdiv", None, reflected=True)
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_comparison, ("<", "<=", ">", ">=", "==", "!="))

    def __and__(self, other: Lanes) -> Lanes:
        return self.wrap(self.builder.and_(*(one.value for one in self.promoted(other, BOOL))))

    def __or__(self, other: Lanes) -> Lanes:
        return self.wrap(self.builder.or_(*(one.value for one in self.promoted(other, BOOL))))

    def __invert__(self) -> Lanes:
        return self.wrap(self.builder.xor(self.value, self.constant(-1, self.kind).value))

    def __neg__(self) -> Lanes:
        return self * -1

    def __abs__(self) -> Lanes:
        return self.wrap(self._call("fabs", self)) if self.kind == FLOAT else self.maximum(-self)

    def choose(self, chosen: Lanes, other: Any) -> Lanes:
        """`chosen` where this is true, and `other` elsewhere."""
        values = (one.value for one in chosen.promoted(other, BOOL))
        return self.wrap(self.builder.select(self.to(BOOL).value, *values))

    def maximum(self, other: Any) -> Lanes:
        return ((self > other) | (self != self)).choose(self, other)  # as in torch, NaN passes

    def minimum(self, other: Any) -> Lanes:
        return ((self < other) | (self != self)).choose(self, other)

    def rectified(self) -> Lanes:
        return (self < 0).choose(self.constant(0, self.kind), self)

    def times_plus(self, factor: Any, addend: Any) -> Lanes:
        """In one instruction, where the processor has it."""
        own, factor = self.promoted(factor, FLOAT)
        return self.wrap(own._call("fmuladd", own, factor, own.promoted(addend, FLOAT)[1]))

    def sqrt(self) -> Lanes:
        own = self.to(FLOAT)
        return self.wrap(own._call("sqrt", own))

    def exp(self) -> Lanes:
        half, growth = self._exponential()
        return (self < EXP_RANGE[0]).choose(self.constant(0), (growth + 1) * half * 2)

    def expm1(self) -> Lanes:
        half, growth = self._exponential()
        return growth.times_plus(half, half - 0.5) * 2

    def tanh(self) -> Lanes:
        growth = (2 * self.minimum(10.0)).expm1()
        return growth / (growth + 2)

    def _exponential(self) -> tuple[Lanes, Lanes]:
        """2^(n - 1) and e^r - 1, where this is n·log 2 + r. Finite, which 2^n need not be."""
        builder, rest = self.builder, self.maximum(EXP_RANGE[0]).minimum(EXP_RANGE[1])
        rounded = rest.times_plus(1 / math.log(2), ROUNDER)
        whole = rounded - ROUNDER
        for part in LOG_TWO_PARTS:
            rest = whole.times_plus(-part, rest)
        series = self.constant(1 / math.factorial(7))
        for order in range(6, 0, -1):
            series = series.times_plus(rest, 1 / math.factorial(order))
        bits = builder.bitcast(rounded.value, ir.VectorType(INT32, self.width))
        bits = builder.shl(builder.add(bits, self.constant(126, INT32).value), self.constant(23, INT32).value)
        return self.wrap(builder.bitcast(bits, rounded.value.type)), series * rest

    def shuffled(self, picks: Sequence[int], other: Lanes | None = None) -> Lanes:
        """The lanes that `picks` names, those of `other` counting on from these."""
        if list(picks) == list(range(self.width)):
            return self
        mask = _literal(INT32, len(picks), f"<{', '.join(f'i32 {pick}' for pick in picks)}>")
        return self.wrap(self.builder.shuffle_vector(self.value, (other or self).value, mask))

    def repeated(self, width: int) -> Lanes:
        """The first lane, in each of `width`."""
        return self.shuffled([0] * width)

    def across(self, reduction: str) -> Lanes:
        """One lane, with the "fadd", "fmaximum" or "fminimum" of them all."""
        start = [FLOAT(-0.0)] * (reduction == "fadd")
        number = self._call(f"vector.reduce.{reduction}", *start, self, gives=FLOAT, fastmath=["reassoc"])
        return self.wrap(self.builder.bitcast(number, ir.VectorType(FLOAT, 1)))

    def _call(self, name: str, *arguments: Any, gives: Any = None, **flags: Any) -> Any:
        values = [one.value if isinstance(one, Lanes) else one for one in arguments]
        module, name = self.builder.module, f"llvm.{name}.v{self.width}f32"
        kind = ir.FunctionType(gives or self.value.type, [value.type for value in values])
        return self.builder.call(module.globals.get(name) or ir.Function(module, kind, name), values, **flags)


def total(pieces: Sequence[Lanes]) -> Lanes:
    """The sum of every lane of `pieces`, in one lane."""
    widths = dict.fromkeys(piece.width for piece in pieces)
    alike = ([piece for piece in pieces if piece.width == width] for width in widths)
    return functools.reduce(
        operator.add, (functools.reduce(operator.add, group).across("fadd") for group in alike)
    )
