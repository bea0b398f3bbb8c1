"""Running statistics of the columns of a growing table."""

import numpy as np


class Columns:
    """Each column's count, mean, summed squared deviation, least and greatest value."""

    def __init__(self, size: int) -> None:
        self.count, self.mean, self.squares = 0, np.zeros(size), np.zeros(size)
        self.low, self.high = np.full(size, np.inf), np.full(size, -np.inf)

    def add(self, rows: np.ndarray) -> None:
        """Merge in a batch, by the pairwise update of Chan, Golub and LeVeque."""
        mean, total = rows.mean(0), self.count + len(rows)
        shift = mean - self.mean
        self.squares += np.square(rows - mean).sum(0) + shift**2 * (self.count * len(rows) / total)
        self.mean += shift * (len(rows) / total)
        self.low, self.high = np.minimum(self.low, rows.min(0)), np.maximum(self.high, rows.max(0))
        self.count = total

    def spread(self, widest_range: float) -> np.ndarray:
        """The standard deviation, raised until the range is at most so many. 0 for a constant column."""
        width = self.high - self.low
        return np.clip(np.sqrt(self.squares / self.count), width / widest_range, width)
