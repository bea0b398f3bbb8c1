"""What `solve` returns."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Solution:
    values: np.ndarray
    policy: np.ndarray
    occupancy: np.ndarray
    objective: float
    gap: float
