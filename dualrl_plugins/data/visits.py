"""How much each collected row counts in the discounted occupancy."""

from array import array
from typing import Any

import numpy as np

MIN_WEIGHT = 0.02  # the policy must still act well late in a long episode


class Visits:
    """Keeps, for each collected row, the number of steps since its episode began."""

    def __init__(self) -> None:
        self._elapsed, self._clocks = array("i"), np.zeros(0, int)
        self._truncates = self._terminates = False

    def restart(self, n_envs: int) -> None:
        self._clocks = np.zeros(n_envs, int)

    def add(self, terminations: np.ndarray, truncations: np.ndarray) -> None:
        """Take one step of each env."""
        self._elapsed.extend(self._clocks.tolist())
        self._clocks = (self._clocks + 1) * ~(terminations | truncations)
        self._terminates |= bool(terminations.any())
        self._truncates |= bool(truncations.any())

    def weights(self, ages: np.ndarray, n_collected: int, gamma: float) -> np.ndarray:
        """γ^t for rows that are `ages` older than the newest. Older ones, a dataset's, get the mean.

        All rows count alike in an env that never starts again. So they do where failing ends the episode:
        nothing is then stuck for long, and the late rows are the ones that show a slow drift to failure.
        """
        known, weights = ages < min(n_collected, len(self._elapsed)), np.ones(len(ages))
        if self._truncates and not self._terminates and known.any():
            weights[known] = np.maximum(gamma ** np.take(self._elapsed, -1 - ages[known]), MIN_WEIGHT)
            weights[~known] = weights[known].mean()
        return weights

    def state_dict(self) -> dict[str, Any]:
        endings = [self._truncates, self._terminates]
        return {"elapsed": np.array(self._elapsed), "clocks": self._clocks, "endings": endings}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._elapsed, self._clocks = array("i", state["elapsed"].tolist()), state["clocks"]
        self._truncates, self._terminates = state["endings"]
