"""Checks on numeric settings, with errors that name the setting."""

import math
from numbers import Integral, Real


class DivergenceError(RuntimeError):
    """Training blew up. The agent holds its last good state."""


class CoverageWarning(UserWarning):
    """The data leaves out states that matter."""


def check_number(
    name: str, value: object, low: float = 0.0, high: float = math.inf, *, open_low: bool = False
) -> float:
    """`value` as a float in [low, high), or in (low, high) with `open_low`."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not low <= number < high or (open_low and number == low):
        interval = f"{'(' if open_low else '['}{low:g}, {high:g})"
        raise ValueError(f"{name} must be a number in {interval}, not {value!r}.")
    return number


def check_gamma(gamma: object, *, allow_one: bool = False) -> float:
    """A caller that allows 1 must see to it that episodes end."""
    if allow_one and isinstance(gamma, Real) and not isinstance(gamma, bool) and float(gamma) >= 1:
        if float(gamma) > 1:
            raise ValueError(f"gamma must be a number in [0, 1], not {gamma!r}.")
        return 1.0
    return check_number("gamma", gamma, 0, 1)


def check_count(name: str, value: object, least: int = 1) -> int:
    """`value` as an int of at least `least`. Whole floats such as 1e5 pass."""
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not whole or isinstance(value, bool) or value < least:  # type: ignore[operator]
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)  # type: ignore[call-overload]
