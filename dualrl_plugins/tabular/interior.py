"""A primal-dual interior-point method for a concave objective over occupancies."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from dualrl_plugins.tabular.linalg.normal import NormalEquations
from dualrl_plugins.tabular.objective import ProgramObjective

MAX_STEPS = 400
PATIENCE = 15  # steps without a better point after which rounding error has won
COMPLEMENTARITY = 1e-14  # tight, because a state's value is only as exact as this over its occupancy
TOLERANCE = 1e-11
TO_BOUNDARY = 0.99
MAX_CORRECTORS, SOLVES_PER_CORRECTOR = 6, 4  # one is tried for each so many solves that a factor costs
AMBITION, NEARLY_WHOLE = 1.5, 0.95  # a corrector aims at so many times the step, unless that is long already
CENTRALITY = 10  # the factor by which a product x·z may miss its target


class Point(NamedTuple):
    x: np.ndarray
    y: np.ndarray  # the multipliers of M x = rhs
    value: float
    gap: float


def maximise(objective: ProgramObjective, matrix: sparse.csr_array, rhs: np.ndarray, inflow: float) -> Point:
    """The x ≥ 0 that maximises the objective subject to M x = rhs, by Mehrotra's predictor-corrector.

    z holds the multipliers of x ≥ 0. The objective's gains should be at most about 1. `inflow` is 1 over
    the horizon, by which an error in the flow is magnified.
    """
    transposed, magnitudes, size = matrix.T, abs(matrix), matrix.shape[1]
    equations = NormalEquations(matrix)
    # A start far below the solution can diverge, and one far above it is slow. Likewise for z, which a
    # steep penalty makes large.
    x, y = np.full(size, size**-0.5), np.zeros(len(rhs))
    z = np.full(size, max(-(x * objective.derivatives(x)[0]).min(), 1))
    best, least_error, deadline = None, np.inf, MAX_STEPS

    def certify() -> Point:
        """The current point. By weak duality its gap holds however the point was found."""
        value, bound = objective.value(x), rhs @ y + objective.bound(x, transposed @ y)
        return Point(x, y, value, abs(bound - value) + (1 + np.abs(y)) @ np.abs(rhs - matrix @ x))

    def direction(
        push: np.ndarray | float, repair: np.ndarray, error: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
        """Newton's step towards x·z = x·push and M·dx = repair, and 1 over its longest feasible length."""
        dx, dy = equations.solve(advantage + push, repair, flow * max(error * inflow, 1e-13))
        growth = dx / x
        dz = push - z - z * growth
        return dx, dy, dz, max(-growth.min(), -(dz / z).min(), TO_BOUNDARY)

    for count in range(MAX_STEPS):
        gradient, curvature = objective.derivatives(x)
        advantage = gradient - transposed @ y
        shortfall, flow, slackness = rhs - matrix @ x, magnitudes @ x, float(x @ z)
        if slackness <= COMPLEMENTARITY * min(x.sum(), 1):
            point = certify()
            error = point.gap + x @ np.abs(advantage + z)  # the gap is second-order in the values' error
            if error <= TOLERANCE + COMPLEMENTARITY * (flow @ np.abs(y)):
                return point
            if error < least_error:
                best, least_error, deadline = point, error, count + PATIENCE
        if count >= deadline:
            break
        equations.set_inverse_hessian(*objective.invert(x, curvature + z / x))

        dx, _, dz, overshoot = direction(0.0, shortfall, 1e-2)
        reach = 1 / max(overshoot, 1)
        centring = min(max(float((x + reach * dx) @ (z + reach * dz) / slackness) ** 3, 1e-3), 1)
        # The shortfall shrinks no faster than the slackness. What is left of it trickles into every
        # state, so no occupancy underflows however remote the state is.
        push = (centring * slackness / size - dx * dz) / x
        aims = (1 - centring) * shortfall, 1e-2 * min(slackness, 1)
        dx, dy, dz, overshoot = direction(push, *aims)
        # Gondzio's correctors move the products that block a longer step towards the others.
        for _ in range(min(int(equations.solves_per_factor / SOLVES_PER_CORRECTOR), MAX_CORRECTORS)):
            if overshoot <= 1 / NEARLY_WHOLE:
                break
            reach, target = min(AMBITION / overshoot + 0.1, 1), centring * slackness / size
            products = (x + reach * dx) * (z + reach * dz)
            wanted = products.clip(target / CENTRALITY, target * CENTRALITY)
            push = push + (wanted - products).clip(min=-target * CENTRALITY) / (reach * x)
            corrected = direction(push, *aims)
            if not corrected[-1] < overshoot:
                break
            dx, dy, dz, overshoot = corrected
        step = TO_BOUNDARY / overshoot
        x, y, z = x + step * dx, y + step * dy, z + step * dz
    return best or certify()
