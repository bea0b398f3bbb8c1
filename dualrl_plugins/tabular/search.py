"""Three ways to search for a finite MDP's optimal values, each quick on its own kind of MDP."""

import itertools

import numpy as np
from scipy import sparse

from dualrl_plugins.tabular.linalg import passes
from dualrl_plugins.tabular.linalg.linear import ROUNDOFF, SMALL, discounted_sum

# A large MDP's values get within both of these of V*. A small one's get to rounding error.
ABSOLUTE_ERROR, RELATIVE_ERROR = 5e-7, 5e-8
EVALUATION_GAIN = 0.03  # evaluating a policy stops when the changes have shrunk by this factor
MIXING_GAIN = 0.15  # the same where few rows are read in an improvement, which makes it cheap
TURNS_PER_ORDER = 3  # improvements after which the states are sorted anew


class Search:
    """The current values, the greedy rows `pairs`, and the size of the last backup's `change`."""

    def __init__(self, transitions: sparse.csr_array, rewards: np.ndarray, gamma: float) -> None:
        self.transitions, self.rewards, self.gamma = transitions, np.ascontiguousarray(rewards), gamma
        size, n_actions = rewards.shape
        self.states = np.arange(size, dtype=np.uint32)
        self.pairs = (self.states * n_actions + rewards.argmax(axis=1)).astype(np.uint32)
        self.values = self.rewards.ravel()[self.pairs]
        self.change = np.inf
        self._floor = min(self.values.min(), 0) / (1 - gamma)
        self._rows, entries = passes.compressed(transitions), transitions.nnz
        starts, ends, self._held = np.empty((3, size), np.uint32)
        self._chain = starts, ends, np.empty(entries, np.uint32), np.empty(entries)
        self._payoff = np.empty(size)

    def mix(self) -> bool:
        """Simultaneous backups. Where the chain mixes fast, the error left is soon a known constant."""
        spare, enough = np.empty_like(self.values), 0.0
        first = span = np.ptp(self.values) or 1.0
        # Since a row was last read, its backup has risen by no more than γ times the most that a value has.
        rewards = self.rewards.ravel()
        ceilings, rise, challenged = rewards.copy(), 0.0, np.zeros_like(spare)
        self._arrange(self.states)
        for _ in range(30):
            self._select(fold_loops=False)
            # Policy iteration ends superlinearly, so later policies deserve closer evaluation.
            target = max(span * min(MIXING_GAIN, span / first), enough)
            for count in itertools.count(-1):
                low, high = passes.follow(self._chain, self._payoff, self.states, self.values, spare)
                if high - low <= target:
                    break
                self.values, spare = spare, self.values
                if not high - low <= span * 0.9**count:
                    return False
            rise, challenged = rise + self.gamma * (self.values - challenged).max(), self.values.copy()
            passes.challenge(self._rows, rewards, self.gamma, ceilings, rise, self.values, spare, self.pairs)
            changes = spare - self.values
            low, high = changes.min(), changes.max()
            self.values, spare, span = spare, self.values, high - low
            estimate = self.values + (low + high) / 2 * self.gamma / (1 - self.gamma)
            enough = self._enough(estimate)
            if span / 2 <= enough:
                self.values, self.change = estimate, span / 2
                return True
        return False

    def sweep_in_place(self) -> bool:
        """Gauss-Seidel, in which news crosses many states in a pass.

        Improvements alternate in direction. Evaluations start from the best states, where policies lead.
        """
        self.values.fill(self._floor)
        order, reverse = self.states, self.states[::-1].copy()
        for way in (order, reverse):
            passes.spread(self._rows, self.rewards, self.gamma, way, self._floor * (1 - 1e-9), self.values)
        for turn in range(20 + int(len(order) ** 0.5) // 5):  # then exact evaluations would be cheaper
            self.change = np.abs(self._improve(order, self.values)).max()
            enough = self._enough(self.values)
            if self.change <= enough:
                return True
            order, reverse = reverse, order
            if turn % TURNS_PER_ORDER == 0:
                self._arrange(np.argsort(-self.values).astype(np.uint32))
            self._select(fold_loops=True)
            self._evaluate_roughly(max(self.change * EVALUATION_GAIN, enough / 2), stride=2 + turn // 2)
        return False

    def evaluate_exactly(self) -> None:
        """Howard's iteration, with a pass in each direction to carry every improvement further."""
        for turn in itertools.count(1):
            payoff = self.rewards.ravel()[self.pairs]
            self.values = discounted_sum(self.transitions[self.pairs], payoff, self.gamma)
            self.change = np.abs(self._improve(self.states, np.empty_like(self.values))).max()
            # Rounding can make tied actions trade places for ever, so the allowance for it grows.
            if not self.change > self._enough(self.values, ROUNDOFF * turn**2):
                return
            for order in (self.states, self.states[::-1].copy()):
                self._improve(order, self.values)

    def _evaluate_roughly(self, target: float, stride: int) -> None:
        """A few passes. If they settle into slow geometric decay, jump to its limit (Aitken)."""
        history = []
        for count in range(3 * stride):
            if count % stride == 0:
                history.append(self.values.copy())
            low, high = passes.follow(self._chain, self._payoff, self._order, self.values, self.values)
            if max(high, -low) <= target:
                return
        last = (self.values - history[2]) / self.change
        slowing = (history[2] - history[1]) / self.change - last
        if size := slowing @ slowing:
            jump = min(max(last @ slowing / size, 0), 1 / (1 - self.gamma**stride))
            self.values += jump * self.change * last

    def _enough(self, values: np.ndarray, rounding: float = ROUNDOFF) -> float:
        """The change at which to stop."""
        largest = np.abs(values).max()
        error = min(ABSOLUTE_ERROR, RELATIVE_ERROR * largest) if len(values) > SMALL else 0.0
        return max(error * (1 - self.gamma), rounding * largest)

    def _improve(self, order: np.ndarray, out: np.ndarray) -> tuple[float, float]:
        rows, in_place = self._rows, out is self.values
        return passes.improve(rows, self.rewards, self.gamma, order, in_place, self.values, out, self.pairs)

    def _arrange(self, order: np.ndarray) -> None:
        """Empty the policy's chain, and have it hold the states in this order."""
        self._order, self._held[:] = order, self.rewards.size
        passes.lay_out(self._rows[0], self.rewards.shape[1], order, self._chain[0])

    def _select(self, fold_loops: bool) -> None:
        rewards, order, held = self.rewards.ravel(), self._order, self._held
        passes.select(
            self._rows, rewards, self.gamma, order, self.pairs, fold_loops, held, self._chain, self._payoff
        )
