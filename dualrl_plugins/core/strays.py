"""Values that are no readings at all, such as a sensor's -9999."""

import numpy as np

MAX_SHARE = 0.01  # of the rows, at each end
GAP = 30  # widths of the rest
MAX_STRAY_REWARDS = 3
SENTINELS = [10**digits - 1 for digits in range(3, 10)]


def usual_range(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's least and greatest value, leaving out the few that lie far beyond all the rest.

    A column that is constant but for rare events keeps them.
    """
    low, high = np.quantile(values, [MAX_SHARE, 1 - MAX_SHARE], axis=0, method="nearest")
    reach = np.where(high > low, GAP * (high - low), np.inf)
    usual = (values >= low - reach) & (values <= high + reach)
    return values.min(0, where=usual, initial=np.inf), values.max(0, where=usual, initial=-np.inf)


def reward_range(rewards: np.ndarray) -> tuple[float, float]:
    """As `usual_range`, but a rare prize or penalty is real if it recurs and is not written 999…"""
    low, high = usual_range(rewards)
    far = rewards[(rewards < low) | (rewards > high)]
    far = far[~np.isin(np.abs(far), SENTINELS)]
    real = far if len(far) > MAX_STRAY_REWARDS else far[:0]
    return float(real.min(initial=float(low))), float(real.max(initial=float(high)))
