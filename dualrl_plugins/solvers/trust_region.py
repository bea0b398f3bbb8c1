"""The conservative update's bound on KL(π, q), for networks."""

import math
from collections.abc import Callable


def kl_bound(eta: float) -> float:
    """By Pinsker's inequality, a mean KL below this keeps the mean total variation below `eta`."""
    return 2 * eta**2


def retreat(move: Callable[[float], float], bound: float) -> float:
    """Call `move` with ever smaller shares of the way from q to π until the KL it returns is in bounds."""
    share = 1.0
    while not (divergence := move(share)) <= bound and share:
        # KL is about quadratic in the share. Rounding can keep it above a tiny bound, so end at q itself.
        share = share * 0.95 * math.sqrt(bound / divergence) if share > 1e-3 else 0.0
    return divergence
