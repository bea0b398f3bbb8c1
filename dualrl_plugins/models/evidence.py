"""The sufficient statistics of transitions between finitely many states."""

from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(kw_only=True)
class Evidence:
    """The pair (s, a) is numbered s·A + a. An outcome is a next state, or S for the end of an episode."""

    visits: np.ndarray  # (S·A,)
    means: np.ndarray  # (S·A,) mean rewards
    squares: np.ndarray  # (S·A,) sums of squared deviations from those
    keys: np.ndarray  # pair·(S + 1) + outcome for each one that has occurred, sorted
    tallies: np.ndarray  # how often each has
    starts: np.ndarray  # (S,) episodes begun in each state
    seen: np.ndarray  # (S,) whether each state has been observed at all
    lowest: float = np.inf
    highest: float = -np.inf
    quiet: int = 0  # transitions since the last batch that showed a new state

    @classmethod
    def empty(cls, n_states: int, n_actions: int) -> Self:
        n_pairs = n_states * n_actions
        return cls(
            visits=np.zeros(n_pairs),
            means=np.zeros(n_pairs),
            squares=np.zeros(n_pairs),
            keys=np.zeros(0, np.int64),
            tallies=np.zeros(0),
            starts=np.zeros(n_states),
            seen=np.zeros(n_states, bool),
        )

    def add(self, pairs: np.ndarray, rewards: np.ndarray, next_states: np.ndarray, ended: np.ndarray) -> None:
        n_states, n_pairs = len(self.seen), len(self.visits)
        n_seen = np.count_nonzero(self.seen)
        self.seen[pairs // (n_pairs // n_states)] = self.seen[next_states] = True
        self.quiet = 0 if np.count_nonzero(self.seen) > n_seen else self.quiet + len(pairs)
        self.lowest = min(self.lowest, float(rewards.min()))
        self.highest = max(self.highest, float(rewards.max()))

        # Welford's update, a batch at a time.
        self.visits += np.bincount(pairs, minlength=n_pairs)
        surprises = rewards - self.means[pairs]
        self.means += np.bincount(pairs, surprises, n_pairs) / np.maximum(self.visits, 1)
        self.squares += np.bincount(pairs, surprises * (rewards - self.means[pairs]), n_pairs)

        keys = pairs * (n_states + 1) + np.where(ended, n_states, next_states)
        merged = np.sort(np.append(self.keys, keys))
        merged = merged[np.append(True, merged[1:] > merged[:-1])]  # `np.union1d` hashes, which is slower
        tallies = np.bincount(merged.searchsorted(keys), minlength=len(merged)).astype(float)
        tallies[merged.searchsorted(self.keys)] += self.tallies
        self.keys, self.tallies = merged, tallies

    def outcomes(self) -> tuple[np.ndarray, np.ndarray]:
        """The pair and the outcome of each tally."""
        return np.divmod(self.keys, len(self.seen) + 1)
