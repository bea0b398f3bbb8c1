"""Checks a divergence's `f` against its contract, and everything else against `f`."""

import math
from typing import Any

import torch
from torch import Tensor

from dualrl_plugins.divergences.base import Divergence
from dualrl_plugins.tabular.mdp import TabularMDP
from dualrl_plugins.tabular.solve import solve
from dualrl_plugins.testing.faults import CheckError, during, instance_of, require
from dualrl_plugins.testing.problems import GAMMA, lake

RATIOS = torch.logspace(-3, 2, 500, dtype=torch.float64)
TOLERANCE = 1e-6


def check_divergence(divergence: Any) -> None:
    """Check that `f` is a generator, that `ratio`, `upper_bound` and `conjugate` are its, and `solve`."""
    divergence = instance_of("divergence", divergence, Divergence)
    for name in ("f", "ratio", "conjugate"):
        _check_elementwise(name, getattr(divergence, name))
    _check_generator(divergence)
    with during("Differentiating f twice, which needs it written in torch,"):
        slopes, curvatures = divergence.derivatives(RATIOS)
    _require_everywhere(
        curvatures > 0, "f must be strictly convex, but f''({:.4g}) = {:.4g}.", RATIOS, curvatures
    )
    _check_ratio(divergence, slopes)
    _check_upper_bound(divergence)
    _check_conjugate(divergence, slopes)
    with during("solve"):
        gap = solve(TabularMDP.from_env(lake()), GAMMA, divergence, alpha=0.1).gap
    require(gap < TOLERANCE, f"solve stops at a primal-dual gap of {gap:.3g} with this divergence.")


def _check_elementwise(name: str, function: Any) -> None:
    for dtype in (torch.float32, torch.float64):
        inputs = torch.linspace(0.01, 0.06, 6, dtype=dtype).view(2, 3)
        with during(f"{name}, given a tensor,"):
            outputs, first = function(given := inputs.clone()), function(inputs[:1, :1].clone())
        require(torch.equal(given, inputs), f"{name} changes its argument in place.")
        require(
            torch.is_tensor(outputs) and (outputs.shape, outputs.dtype) == (inputs.shape, dtype),
            f"{name} must return a tensor with its argument's shape and dtype, not {outputs!r}.",
        )
        require(
            torch.allclose(outputs[0, 0], first, equal_nan=True),
            f"{name} must be elementwise, but its value at one entry depends on the others.",
        )


def _check_generator(divergence: Divergence) -> None:
    def f(x: float) -> float:
        return divergence.penalty(torch.tensor([x], dtype=torch.float64)).item()

    values = divergence.f(RATIOS)
    _require_everywhere(values.isfinite(), "f must be finite, but f({:.4g}) = {}.", RATIOS, values)
    require(abs(f(1)) < TOLERANCE, f"f(1) must be 0, not {f(1):.4g}.")
    chords = values.diff() / RATIOS.diff()
    _require_everywhere(
        chords.diff() > -TOLERANCE, "f is not convex: it bends down near {:.4g}.", RATIOS[1:-1]
    )
    slope = (f(1 + 1e-6) - f(1 - 1e-6)) / 2e-6
    require(abs(slope) < 1e-4, f"f'(1) must be 0, not {slope:.4g}. Subtract f'(1)·(x - 1) from f.")
    require(abs(f(0) - f(1e-100)) < 1e-3, f"f(0) must be finite, but f(x) goes to {f(0):.4g} and beyond.")


def _check_ratio(divergence: Divergence, slopes: Tensor) -> None:
    ratios = divergence.ratio(slopes.clone())
    _require_everywhere(
        torch.isclose(ratios, RATIOS, rtol=1e-4),
        "ratio is not the inverse of f': f'({0:.4g}) = {1:.4g}, but ratio({1:.4g}) = {2:.4g}.",
        *(RATIOS, slopes, ratios),
    )
    lower = slopes[0] - 10 * RATIOS
    ratios = divergence.ratio(lower.clone())
    _require_everywhere(
        (ratios >= 0) & (ratios <= RATIOS[0]),
        "ratio must fall to 0 and stay there, but ratio({:.4g}) = {:.4g}. Clamp it: max(0, f'⁻¹(y)).",
        *(lower, ratios),
    )


def _check_upper_bound(divergence: Divergence) -> None:
    slopes = divergence.derivatives(torch.tensor([1e10, 1e20, 1e30], dtype=torch.float64))[0]
    (rise, next_rise), limit = slopes.diff().tolist(), slopes[-1].item()
    if not abs(next_rise) < TOLERANCE:  # rises that shrink add up as a geometric series
        limit += next_rise**2 / (rise - next_rise) if next_rise < 0.99 * rise else math.inf
    require(
        math.isclose(divergence.upper_bound, limit, rel_tol=1e-4),
        f"upper_bound must be the limit of f', which is {limit:.6g}, not {divergence.upper_bound:.6g}.",
    )


def _check_conjugate(divergence: Divergence, slopes: Tensor) -> None:
    conjugates, tangents = divergence.conjugate(slopes.clone()), slopes * RATIOS - divergence.f(RATIOS)
    _require_everywhere(
        torch.isclose(conjugates, tangents, rtol=1e-4, atol=TOLERANCE),
        "conjugate is not f's: conjugate({:.4g}) = {:.4g}, but the maximum of x·y - f(x) is {:.4g}.",
        *(slopes, conjugates, tangents),
    )


def _require_everywhere(holds: Tensor, fault: str, *columns: Tensor) -> None:
    """`fault` is a format string, which gets the entries of `columns` in the middle of the failures."""
    failures = (~holds).nonzero().flatten()
    if len(failures):
        raise CheckError(fault.format(*(column[failures[len(failures) // 2]].item() for column in columns)))
