"""Torch's common operations as kernels. Each formula takes the arguments of the operation that it names."""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dualrl_plugins.nn.native.kernels import STORED
from dualrl_plugins.nn.native.lanes import Lanes
from dualrl_plugins.nn.native.loops import MAX, MIN, SUM, Formula, Reduction, apply, gather, reduce, same
from dualrl_plugins.nn.native.program import NUMBER_TYPES, Program
from dualrl_plugins.nn.native.views import View

TINY = 2.0**-110
# These only describe the output, which has been recorded.
DESCRIPTIONS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


def _scaled(x: Lanes, factor: Lanes | None) -> Lanes:
    return x if factor is None else factor * x


def _clamp(x: Lanes, min: Lanes | None = None, max: Lanes | None = None) -> Lanes:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


def _lerp(x: Lanes, end: Lanes, weight: Lanes) -> Lanes:
    """An average that decays would otherwise stay among the subnormal numbers, which are very slow."""
    found = (abs(weight) < 0.5).choose(weight.times_plus(end - x, x), (weight - 1).times_plus(end - x, end))
    return (abs(found) < TINY).choose(found.constant(0), found)


def _square(x: Lanes) -> Lanes:
    return x * x


FORMULAS: dict[str, Formula] = {
    **{name: getattr(Lanes, f"__{name}__") for name in ("neg", "abs")},
    **{name: getattr(Lanes, name) for name in ("maximum", "minimum", "sqrt", "exp", "expm1", "tanh")},
    **{name: getattr(operator, name) for name in ("mul", "lt", "le", "gt", "ge", "eq", "ne")},
    **dict.fromkeys(("clone", "_to_copy", "lift_fresh", "scalar_tensor"), same),
    "add": lambda x, other, alpha=None: x + _scaled(other, alpha),
    "sub": lambda x, other, alpha=None: x - _scaled(other, alpha),
    "rsub": lambda x, other, alpha=None: other - _scaled(x, alpha),
    "div": operator.truediv,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "addcmul": lambda x, first, second, value=None: x + _scaled(first, value) * second,
    "addcdiv": lambda x, first, second, value=None: x + _scaled(first, value) / second,
    "lerp": _lerp,
    "clamp": _clamp,
    "clamp_min": Lanes.maximum,
    "clamp_max": Lanes.minimum,
    "where": Lanes.choose,
    "masked_fill": lambda x, mask, value: mask.choose(value.to(x.kind), x),
    "logical_and": lambda x, other: (x != 0) & (other != 0),
    "logical_or": lambda x, other: (x != 0) | (other != 0),
    "logical_not": lambda x: x == 0,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_not": operator.invert,
    "sgn": lambda x: (x > 0) - (x < 0),
    "relu": Lanes.rectified,
    "threshold_backward": lambda slope, x, threshold: (~(x <= threshold)).choose(slope, 0),
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "sigmoid_backward": lambda slope, y: slope * (1 - y) * y,
    "tanh_backward": lambda slope, y: slope * (1 - y * y),
    "softshrink": lambda x, size=None: x - _clamp(x, *_shrunk(size)),
    "softshrink_backward": lambda slope, x, size: (abs(x) > size).choose(slope, 0),
}
POWERS: dict[float, Formula] = {1: same, 2: _square, 3: lambda x: x * x * x, 0.5: Lanes.sqrt}
FILLS = {"zero": 0.0, "zeros": 0.0, "zeros_like": 0.0, "new_zeros": 0.0, "ones": 1.0, "ones_like": 1.0}


def _shrunk(size: Any) -> tuple[Any, Any]:
    return (-0.5, 0.5) if size is None else (-size, size)


class UnsupportedError(Exception):
    """Torch must do this one."""


def plan(program: Program, name: str, out: View, arguments: Sequence[Any], options: dict[str, Any]) -> bool:
    """Add the operation to `program`, if there are kernels for it."""
    options = {key: value for key, value in options.items() if key not in DESCRIPTIONS}
    planner = _planner(name)
    views = [out, *views_in([arguments, list(options.values())])]
    if planner is None or any(view.dtype not in STORED or 0 in view.shape for view in views):
        return False
    try:
        planner(program, out, *arguments, **options)
    except UnsupportedError:
        return False
    return True


def views_in(tree: Any) -> list[View]:
    if isinstance(tree, list | tuple):
        return [view for branch in tree for view in views_in(branch)]
    return [tree] if isinstance(tree, View) else []


def _planner(name: str) -> Callable[..., None] | None:
    if name in FORMULAS:
        return functools.partial(_entrywise, FORMULAS[name])
    if name in FILLS:
        return lambda program, out, *_: apply(program, same, out, FILLS[name])
    return PLANNERS.get(name)


def _entrywise(formula: Formula, program: Program, out: View, /, *inputs: Any, **named: Any) -> None:
    if named:
        try:
            bound = inspect.signature(formula).bind(*inputs, **named)
        except TypeError:  # such as a rounding mode
            raise UnsupportedError from None
        bound.apply_defaults()
        inputs = bound.args
    if not all(one is None or type(one) in (View, *NUMBER_TYPES) for one in inputs):
        raise UnsupportedError
    if any(view.dtype == torch.float32 for view in views_in(inputs)):
        inputs = tuple(float(one) if type(one) is int else one for one in inputs)
    apply(program, formula, out, *inputs)


def _power(program: Program, out: View, x: Any, exponent: Any) -> None:
    if exponent not in POWERS:
        raise UnsupportedError
    _entrywise(POWERS[exponent], program, out, x)


def _reduction(
    how: Reduction,
    formula: Formula,
    program: Program,
    out: View,
    x: View,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
) -> None:
    if out.dtype != torch.float32:
        raise UnsupportedError
    for axis in (
        () if keepdim or not x.shape else sorted(axis % len(x.shape) for axis in dim or range(len(x.shape)))
    ):
        out = out.unsqueeze(axis)
    reduce(program, how, formula, out, x)


def _mean(program: Program, out: View, x: View, *axes: Any) -> None:
    _reduction(SUM, same, program, out, x, *axes)
    apply(program, operator.truediv, out, out, math.prod(x.shape) / math.prod(out.shape))


def _norm(program: Program, out: View, x: View, order: float = 2, *axes: Any) -> None:
    if order != 2:
        raise UnsupportedError
    _reduction(SUM, _square, program, out, x, *axes)
    apply(program, Lanes.sqrt, out, out)


def _join(program: Program, out: View, parts: Sequence[View], dim: int = 0) -> None:
    start = 0
    for part in parts:
        apply(program, same, out.narrow(dim, start, part.shape[dim]), part)
        start += part.shape[dim]


def _slice_backward(
    program: Program, out: View, slope: View, _: Any, dim: int, start: int, end: int, step: int
) -> None:
    if step != 1:
        raise UnsupportedError
    apply(program, same, out, 0.0)
    first = slice(start, end).indices(out.shape[dim])[0]
    apply(program, same, out.narrow(dim, first, slope.shape[dim]), slope)


def _select_backward(program: Program, out: View, slope: View, _: Any, dim: int, index: int) -> None:
    apply(program, same, out, 0.0)
    apply(program, same, out.select(dim, index % out.shape[dim]), slope)


def _gather(program: Program, out: View, x: View, dim: int, index: View, sparse_grad: bool = False) -> None:
    if index.dtype != torch.int64 or not (x.shape and index.shape):
        raise UnsupportedError
    gather(program, out, x, dim, index)


def _select_rows(program: Program, out: View, x: View, dim: int, index: View, wraps: bool = False) -> None:
    if index.dtype != torch.int64 or len(index.shape) != 1 or not x.shape:
        raise UnsupportedError
    for _ in x.shape[dim % len(x.shape) + 1 :]:
        index = index.unsqueeze(-1)
    gather(program, out, x, dim, index, wraps=wraps)


def _index(program: Program, out: View, x: View, indices: Sequence[View | None]) -> None:
    *skipped, index = indices
    if index is None or any(one is not None for one in skipped):
        raise UnsupportedError
    _select_rows(program, out, x, len(skipped), index, wraps=True)


def _assign(program: Program, out: View, _: Any, source: Any, *__: Any) -> None:
    _entrywise(same, program, out, source)


PLANNERS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("copy", "fill", "full", "full_like"), _assign),
    "gather": _gather,
    "index_select": _select_rows,
    "index": _index,
    "pow": _power,
    "sum": functools.partial(_reduction, SUM, same),
    "amax": functools.partial(_reduction, MAX, same),
    "amin": functools.partial(_reduction, MIN, same),
    "mean": _mean,
    "linalg_vector_norm": _norm,
    "cat": _join,
    "stack": lambda program, out, parts, dim=0: _join(program, out, [p.unsqueeze(dim) for p in parts], dim),
    "slice_backward": _slice_backward,
    "select_backward": _select_backward,
}
