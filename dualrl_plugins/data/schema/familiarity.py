"""Whether a row is unlike anything in a log, from a sketch that holds none of the log's rows."""

from dataclasses import dataclass

import numpy as np

from dualrl_plugins.core.strays import usual_range

SAMPLE, MAX_CLUSTERS, ROWS_PER_CLUSTER, MIN_ROWS, ROUNDS = 10_000, 64, 50, 3, 5
MAX_WIDTH = 2048
MARGIN = 0.25  # of a column's range, and of a cluster's radius


@dataclass(frozen=True)
class Familiarity:
    """A row is familiar if it is near every column's range, and near one of the log's clusters."""

    low: list[float]
    high: list[float]
    scale: list[float]
    centres: list[list[float]]
    radii: list[float]

    @classmethod
    def fit(cls, observations: np.ndarray) -> Familiarity | None:
        if isinstance(observations, dict) or observations[0].size > MAX_WIDTH:
            return None
        rng, flat = np.random.default_rng(0), observations.reshape(len(observations), -1)
        rows = flat[np.sort(rng.choice(len(flat), min(SAMPLE, len(flat)), replace=False))].astype(float)
        if abs(rows).max() > np.finfo(np.float32).max:  # its square would overflow
            return None
        low, high = usual_range(rows)
        indicators = np.isin(rows, (0, 1)).all(axis=0)
        for place in np.flatnonzero(low == high):  # the sample may have missed a rare event
            low[place], high[place] = flat[:, place].min(), flat[:, place].max()
        rows = rows.clip(low, high)
        scale = np.where(indicators | (rows.std(axis=0) == 0), np.maximum(high - low, 1), rows.std(axis=0))
        points = (rows - low) / scale
        centres = points[rng.choice(len(points), min(MAX_CLUSTERS, len(points) // ROWS_PER_CLUSTER + 1))]
        for _ in range(ROUNDS):
            nearest = _squared_distances(points, centres).argmin(axis=1)
            kept = np.flatnonzero(np.bincount(nearest) >= min(MIN_ROWS, len(points)))
            centres = np.array([points[nearest == cluster].mean(axis=0) for cluster in kept])
        distances, radii = _squared_distances(points, centres), np.zeros(len(centres))
        np.maximum.at(radii, distances.argmin(axis=1), distances.min(axis=1))
        return cls(*(array.tolist() for array in (low, high, scale, centres, np.sqrt(radii))))

    def unfamiliar(self, observations: np.ndarray) -> np.ndarray:
        rows = observations.reshape(len(observations), -1)
        low, high = np.array(self.low), np.array(self.high)
        margin = MARGIN * (high - low) + 1e-6 * abs(low)
        beyond = ((rows < low - margin) | (rows > high + margin)).any(axis=1)
        reach = (1 + MARGIN) * np.array(self.radii) + 0.05
        points = ((rows - low) / self.scale).clip(-1e6, 1e6).astype(np.float32)
        distances = _squared_distances(points, np.array(self.centres, np.float32))
        return beyond | (distances > np.square(reach, dtype=np.float32)).all(axis=1)


def _squared_distances(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    distances = points @ (-2 * centres.T)
    distances += np.square(points).sum(axis=1, keepdims=True)
    distances += np.square(centres).sum(axis=1)
    return distances
