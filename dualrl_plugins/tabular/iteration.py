"""The plain program, by policy iteration with as little evaluation as the MDP needs."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from dualrl_plugins.tabular import sweeps
from dualrl_plugins.tabular.linear import ROUNDOFF, SMALL, discounted_sum, policy_chain

# A large MDP's values get within both of these of V*. A small one's get to rounding error.
ABSOLUTE_ERROR, RELATIVE_ERROR = 5e-7, 5e-8
EVALUATION_GAIN = 0.03  # evaluating a policy stops when the changes have shrunk by this factor


class Optimum(NamedTuple):
    values: np.ndarray
    policy: np.ndarray  # (S, A), deterministic
    error: float  # `values` is within this of both V* and the policy's own values


def optimise(transitions: sparse.csr_array, rewards: np.ndarray, gamma: float, *, ends: bool) -> Optimum:
    """Maximise the return from every state. A reward of -inf forbids its action.

    `ends` says whether some row of `transitions` sums to less than 1. Three methods are tried in
    order of cost, and each gives up when the MDP does not suit it.
    """
    search = _Search(transitions, rewards, gamma)
    if len(rewards) <= SMALL:
        search.sweep_in_place()
        search.evaluate_exactly()
    elif (ends or not search.mix()) and not search.sweep_in_place():
        search.evaluate_exactly()
    policy = np.zeros(rewards.size)
    policy[search.pairs] = 1
    return Optimum(search.values, policy.reshape(rewards.shape), search.change * gamma / (1 - gamma))


def optimise_softly(
    transitions: sparse.csr_array, rewards: np.ndarray, gamma: float, temperature: float
) -> tuple[np.ndarray, np.ndarray]:
    """The values and policy with V = λ log Σ_a exp(Q/λ), by soft policy iteration from the hard optimum."""
    values = optimise(transitions, rewards, gamma, ends=True).values
    for turn in itertools.count(1):
        backups = rewards + gamma * (transitions @ values).reshape(rewards.shape)
        best = backups.max(axis=1)
        logits = (backups - best[:, None]) / temperature
        policy = special.softmax(logits, axis=1)
        residual = best + temperature * special.logsumexp(logits, axis=1) - values
        if not np.abs(residual).max() > ROUNDOFF * turn**2 * (np.abs(values).max() + temperature):
            break
        values = values + discounted_sum(policy_chain(transitions, policy), residual, gamma)
    return values, policy


class _Search:
    """The current values, the greedy rows `pairs`, and the size of the last backup's `change`."""

    def __init__(self, transitions: sparse.csr_array, rewards: np.ndarray, gamma: float) -> None:
        self.transitions, self.rewards, self.gamma = transitions, np.ascontiguousarray(rewards), gamma
        size, n_actions = rewards.shape
        self.states = np.arange(size, dtype=np.uint32)
        self.pairs = (self.states * n_actions + rewards.argmax(axis=1)).astype(np.uint32)
        self.values = self.rewards.ravel()[self.pairs]
        self.change = np.inf
        self._floor = min(self.values.min(), 0) / (1 - gamma)
        self._rows, entries = sweeps.compressed(transitions), transitions.nnz
        self._chain = np.zeros(size + 1, np.uint32), np.empty(entries, np.uint32), np.empty(entries)
        self._payoff = np.empty(size)

    def mix(self) -> bool:
        """Simultaneous backups. Where the chain mixes fast, the error left is soon a known constant."""
        spare, enough = np.empty_like(self.values), 0.0
        first = span = np.ptp(self.values) or 1.0
        for _ in range(30):
            self._select(self.states, fold_loops=False)
            # Policy iteration ends superlinearly, so later policies deserve closer evaluation.
            target = max(span * min(EVALUATION_GAIN, span / first), enough / 2)
            for count in itertools.count(-1):
                low, high = sweeps.follow(self._chain, self._payoff, self.states, self.values, spare)
                self.values, spare = spare, self.values
                if high - low <= target:
                    break
                if not high - low <= span * 0.9**count:
                    return False
            low, high = self._improve(self.states, spare)
            self.values, spare, span = spare, self.values, high - low
            estimate = self.values + (low + high) / 2 * self.gamma / (1 - self.gamma)
            enough = self._enough(estimate)
            if span / 2 <= enough:
                self.values, self.change = estimate, span / 2
                return True
        return False

    def sweep_in_place(self) -> bool:
        """Gauss-Seidel from below, in alternate directions: news crosses many states in a pass."""
        self.values.fill(self._floor)
        order, reverse = self.states, self.states[::-1].copy()
        for turn in range(20 + int(len(order) ** 0.5) // 5):  # then exact evaluations would be cheaper
            self.change = np.abs(self._improve(order, self.values)).max()
            enough = self._enough(self.values)
            if self.change <= enough:
                return True
            order, reverse = reverse, order
            self._select(order, fold_loops=True)
            self._evaluate_roughly(
                order, max(self.change * EVALUATION_GAIN, enough / 2), passes=2 + turn // 2
            )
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

    def _evaluate_roughly(self, order: np.ndarray, target: float, passes: int) -> None:
        """A few passes. If they settle into slow geometric decay, jump to its limit (Aitken)."""
        history = []
        for count in range(3 * passes):
            if count % passes == 0:
                history.append(self.values.copy())
            low, high = sweeps.follow(self._chain, self._payoff, order, self.values, self.values)
            if max(high, -low) <= target:
                return
        last = (self.values - history[2]) / self.change
        slowing = (history[2] - history[1]) / self.change - last
        if size := slowing @ slowing:
            jump = min(max(last @ slowing / size, 0), 1 / (1 - self.gamma**passes))
            self.values += jump * self.change * last

    def _enough(self, values: np.ndarray, rounding: float = ROUNDOFF) -> float:
        """The change at which to stop."""
        largest = np.abs(values).max()
        error = min(ABSOLUTE_ERROR, RELATIVE_ERROR * largest) if len(values) > SMALL else 0.0
        return max(error * (1 - self.gamma), rounding * largest)

    def _improve(self, order: np.ndarray, out: np.ndarray) -> tuple[float, float]:
        rows, in_place = self._rows, out is self.values
        return sweeps.improve(rows, self.rewards, self.gamma, order, in_place, self.values, out, self.pairs)

    def _select(self, order: np.ndarray, fold_loops: bool) -> None:
        rewards = self.rewards.ravel()
        sweeps.select(
            self._rows, rewards, self.gamma, order, self.pairs, fold_loops, self._chain, self._payoff
        )
