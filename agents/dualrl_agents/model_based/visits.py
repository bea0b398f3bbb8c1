"""How much each collected row counts in the discounted occupancy."""

from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from dualrl_plugins.interfaces.model import Context

CANDIDATES_PER_START = 10


class Visits:
    """Keeps, for each collected row, the number of steps since its episode began."""

    def __init__(self, min_weight: float, min_weight_with_ends: float) -> None:
        self._min_weights = min_weight, min_weight_with_ends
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

        All rows count alike in an env that never starts again. Where failing ends the episode, late rows
        count for more: nothing is then stuck for long, and they are the ones that show a drift to failure.
        """
        known, weights = ages < min(n_collected, len(self._elapsed)), np.ones(len(ages))
        if (self._truncates or self._terminates) and known.any():
            least = self._min_weights[self._terminates]
            weights[known] = np.maximum(gamma ** np.take(self._elapsed, -1 - ages[known]), least)
            weights[~known] = weights[known].mean()
        return weights

    def state_dict(self) -> dict[str, Any]:
        endings = [self._truncates, self._terminates]
        return {"elapsed": np.array(self._elapsed), "clocks": self._clocks, "endings": endings}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._elapsed, self._clocks = array("i", state["elapsed"].tolist()), state["clocks"]
        self._truncates, self._terminates = state["endings"]


@dataclass(kw_only=True)
class WeightedContext(Context):
    """Starts rollouts from the discounted occupancy.

    Otherwise a state that cannot be left, such as lying on one's back, fills the data. The policy then
    becomes best at that, and heads for it.
    """

    _visits: Visits

    def draw_start_slots(self, count: int) -> Tensor:
        if not self.online:
            return self.draw_slots(count)
        ages, replay = self._draw_ages(CANDIDATES_PER_START * count), self.replay
        weights = self._visits.weights(ages.cpu().numpy(), len(replay) - replay.n_offline, self.gamma)
        marks = (np.arange(count) + 0.5) / count * weights.sum()  # the candidates come in random order
        return replay.slots_by_age(ages[weights.cumsum().searchsorted(marks).clip(max=len(ages) - 1)])
