"""How much each collected row counts in the discounted occupancy."""

from array import array

import numpy as np

LEAST_WEIGHT = 0.02  # the policy must still act well late in a long episode


class Visits:
    """Keeps, for each collected row, the number of steps since its episode began."""

    def __init__(self) -> None:
        self._elapsed, self._clocks = array("i"), np.zeros(0, int)

    def restart(self, n_envs: int) -> None:
        self._clocks = np.zeros(n_envs, int)

    def add(self, ended: np.ndarray) -> None:
        """Take one step of each env."""
        self._elapsed.extend(self._clocks.tolist())
        self._clocks = (self._clocks + 1) * ~ended

    def weights(self, ages: np.ndarray, n_collected: int, gamma: float) -> np.ndarray:
        """γ^t for rows that are `ages` older than the newest. Older ones, a dataset's, get the mean."""
        elapsed = np.asarray(self._elapsed)
        known = ages < min(n_collected, len(elapsed))
        steps, weights = elapsed[-1 - ages[known]], np.ones(len(ages))
        # While no env has been seen to start again, its start is no place to prepare for.
        if len(steps) and self._clocks.sum() < len(elapsed):
            weights[known] = np.maximum(gamma**steps, LEAST_WEIGHT)
            weights[~known] = weights[known].mean()
        return weights

    def state_dict(self) -> dict[str, np.ndarray]:
        return {"elapsed": np.array(self._elapsed), "clocks": self._clocks}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        self._elapsed, self._clocks = array("i", state["elapsed"].tolist()), state["clocks"]
