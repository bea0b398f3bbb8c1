"""A primal-dual interior-point method for a separable concave objective under linear equations."""

from collections.abc import Callable

import numpy as np

from dualrl_plugins.tabular.normal import NormalEquations

Derivatives = Callable[[np.ndarray], np.ndarray]

MAX_STEPS = 300
TOLERANCE = 1e-14  # tight, because a state's value is only as exact as this share of its occupancy
TO_BOUNDARY = 0.99


def maximise(
    equations: NormalEquations,
    rhs: np.ndarray,
    gains: np.ndarray,
    derivatives: Derivatives | None,
    gamma: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The x ≥ 0 that maximises gains·x - penalty(x) subject to M x = rhs, and the multipliers y.

    Mehrotra's predictor-corrector steps, with z the multipliers of x ≥ 0. `derivatives` gives the
    penalty's gradient and diagonal Hessian. Gains and x should be at most about 1.
    """
    matrix, magnitudes = equations.matrix, abs(equations.matrix)
    x, y, z = np.ones(len(gains)), np.zeros(len(rhs)), np.ones(len(gains))

    def direction(push: np.ndarray | float, repair: np.ndarray, error: float) -> tuple[np.ndarray, ...]:
        """Newton's step towards x·z = x·push and M·dx = repair, and 1 over the longest feasible step."""
        pull = advantage + push
        dy, image = equations.solve(
            matrix @ (weights * pull) - repair, flow * max(error * (1 - gamma), 1e-13)
        )
        dx = weights * (pull - image)
        growth = dx / x
        dz = push - z - z * growth
        return dx, dy, dz, max(-growth.min(), -(dz / z).min(), TO_BOUNDARY)

    for _ in range(MAX_STEPS):
        slope, curvature = derivatives(x) if derivatives else (0.0, 0.0)
        advantage = gains - slope - equations.transposed @ y
        shortfall, flow, gap = rhs - matrix @ x, magnitudes @ x, x @ z
        residual = x @ np.abs(advantage + z) + (1 + np.abs(y)) @ np.abs(shortfall)
        if gap <= TOLERANCE * min(x.sum(), 1) and residual <= 1e-11 + 1e-14 * (flow @ np.abs(y)):
            break
        weights = x / (curvature * x + z)
        equations.set_weights(weights)

        dx, _, dz, overshoot = direction(0.0, shortfall, 1e-2)
        reach = 1 / max(overshoot, 1)
        centring = min(max(((x + reach * dx) @ (z + reach * dz) / gap) ** 3, 1e-3), 1)
        # The shortfall shrinks no faster than the gap. What is left of it trickles into every state,
        # so no occupancy underflows however remote the state is.
        push = (centring * gap / len(x) - dx * dz) / x
        dx, dy, dz, overshoot = direction(push, (1 - centring) * shortfall, 1e-2 * min(gap, 1))
        step = TO_BOUNDARY / overshoot
        x, y, z = x + step * dx, y + step * dy, z + step * dz
    return x, y
