"""Everything that can follow each state and action of a tabular environment."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from dualrl_plugins.tabular.mdp import TabularMDP


@dataclass(frozen=True)
class Outcomes:
    """One entry per outcome, ordered by `pairs`, which holds `state * n_actions + action`.

    Unlike a `TabularMDP`, it keeps each outcome's own reward and the state in which an episode ends.
    """

    pairs: np.ndarray
    probabilities: np.ndarray
    next_states: np.ndarray
    rewards: np.ndarray
    terminations: np.ndarray
    reward_noise: float = 0.0  # the standard deviation of Gaussian noise on every reward

    @classmethod
    def from_rows(cls, rows: ArrayLike, noise: float = 0.0) -> Outcomes:
        """From (pair, probability, next state, reward, terminated) rows in any order."""
        table = np.array(rows, dtype=float)
        pairs, chances, next_states, rewards, ends = table[np.argsort(table[:, 0], kind="stable")].T
        return cls(pairs.astype(int), chances, next_states.astype(int), rewards, ends.astype(bool), noise)

    @classmethod
    def from_toy_text(cls, table: Any) -> Outcomes:
        """From Gymnasium's `P[state][action]`, which lists (probability, next state, reward, terminated)."""
        n_states, n_actions = len(table), len(table[0])
        listed = (table[state][action] for state in range(n_states) for action in range(n_actions))
        return cls.from_rows([(pair, *outcome) for pair, row in enumerate(listed) for outcome in row])

    @classmethod
    def from_env(cls, env: Any, mdp: TabularMDP) -> Outcomes:
        """The env's own outcomes, or its toy-text `P`, or failing those what its model `mdp` tells."""
        env = getattr(env, "unwrapped", env)
        if isinstance(getattr(env, "outcomes", None), cls):
            return env.outcomes
        if hasattr(env, "P"):
            return cls.from_toy_text(env.P)
        moves, ending = mdp.transitions.tocoo(), np.flatnonzero(mdp.terminations)
        rewards, chances = mdp.rewards.ravel(), mdp.terminations.ravel()
        going_on = [moves.row, moves.data, moves.col, rewards[moves.row], np.zeros(moves.nnz)]
        ended = [ending, chances[ending], ending // mdp.n_actions, rewards[ending], np.ones(len(ending))]
        return cls.from_rows(np.hstack([going_on, ended]).T)

    @cached_property
    def offsets(self) -> np.ndarray:
        """The outcomes of pair i are entries `offsets[i]` up to `offsets[i + 1]`."""
        return np.concatenate([[0], np.cumsum(np.bincount(self.pairs))])

    @cached_property
    def thresholds(self) -> np.ndarray:
        """Each entry's pair plus its cumulative probability, which keeps rising from one pair to the next."""
        total = np.concatenate([[0], np.cumsum(self.probabilities)])
        before, after = total[self.offsets[self.pairs]], total[self.offsets[self.pairs + 1]]
        return self.pairs + (total[1:] - before) / (after - before)

    @cached_property
    def _strides(self) -> list[int]:
        most_outcomes = int(np.diff(self.offsets).max())
        return [2**power for power in reversed(range((most_outcomes - 1).bit_length()))]

    def sample(self, pairs: np.ndarray, rng: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A next state, a reward and a termination flag for each of `pairs`."""
        draws = pairs + rng.random(len(pairs), dtype=np.float32)  # a float64 could round up to the next pair
        entries = self.offsets[pairs]
        for stride in self._strides:  # every draw's bisection at once
            entries += stride * (self.thresholds[stride - 1 :].take(entries, mode="clip") <= draws)
        rewards = self.rewards[entries]
        if self.reward_noise:
            rewards += self.reward_noise * rng.standard_normal(len(pairs))
        return self.next_states[entries], rewards, self.terminations[entries]
