"""Finite problems, where Q and the occupancy ratios solve linear systems exactly.

The ratio w = d/d^D is DualDICE's optimum (arXiv 1906.04733) over all tables. The Bellman errors δ of
the matching Q average to 0 in each pair, so the doubly robust estimate E[V(s₀)] + E_D[w·δ]/(1 - γ)
equals its first term, and the spread of w·δ gives the interval.
"""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from dualrl_plugins.core.spaces import Indexer
from dualrl_plugins.evaluation.interval import (
    LEAVES_DATA,
    WELL_COVERED,
    Bounds,
    Evidence,
    gain_over,
    margin,
    variance_of_mean,
)
from dualrl_plugins.evaluation.targets import Target, take_masks
from dualrl_plugins.nn.tabular_policy import TabularPolicy
from dualrl_plugins.tabular.empirical import Counts
from dualrl_plugins.tabular.linalg.linear import discounted_sum, policy_chain

FEW_TRIES = 8  # fewer can easily miss a common outcome, which may be unlike any in the data


def judge_on_table(
    target: Target, dataset: Any, rewards: np.ndarray, starts: Any, gamma: float, bounds: Bounds
) -> Evidence:
    table = CountedLog(dataset, rewards, starts)
    visits = table.counts.visits + ~table.counts.visits.any(axis=1, keepdims=True)
    log = LoggedChain(table, visits / visits.sum(axis=1, keepdims=True), gamma, bounds)
    chain = LoggedChain(table, table.policy_of(target), gamma, bounds)
    coverage = 1 - chain.leaving[table.starts].mean()
    worth = bounds.estimate(chain.value, chain.limit(-1), chain.limit(1), coverage)
    # Pairing knows nothing of the bounds, which the two separate intervals obey.
    low = max(chain.limit(-1, log) - log.value, worth.low - min(log.limit(1), bounds.ceiling))
    high = min(chain.limit(1, log) - log.value, worth.high - max(log.limit(-1), bounds.floor))
    gain = gain_over(log.value, worth, low, high)
    caveats = (LEAVES_DATA.format(coverage),) if coverage < WELL_COVERED else ()
    return Evidence(worth, gain, math.sqrt(chain.variance(chain.beyond, log)), caveats)


class CountedLog:
    """The counts, over the states that are in the data, which are numbered from 0."""

    def __init__(self, dataset: Any, rewards: np.ndarray, starts: np.ndarray) -> None:
        size, space = len(dataset), dataset.action_space
        seen = np.concatenate([dataset.observations, dataset.next_observations, starts])
        numbered = Indexer(dataset.observation_space)(seen)
        _, first, numbers = np.unique(numbered, return_index=True, return_inverse=True)
        self.states, self.following, self.starts = np.split(numbers, [size, 2 * size])
        self.rewards, self.terminations, actions = (
            rewards,
            dataset.terminations,
            dataset.actions - space.start,
        )
        layout = TabularPolicy(spaces.Discrete(len(first)), space)  # refuses a table that is too large
        self.counts = Counts.empty(layout.n_states, layout.n_actions)
        self.counts.add(self.states, actions, rewards, self.following, self.terminations)
        self.counts.add_starts(self.starts)
        self.pairs = self.states * layout.n_actions + actions
        self.tries = self.counts.visits.ravel()[self.pairs]
        self._elements, self._masks = seen[first], take_masks(dataset)
        if self._masks is not None:  # a state that no row leaves from allows anything
            self._masks = np.where((first < size)[:, None], self._masks[first.clip(max=size - 1)], True)

    def policy_of(self, target: Target) -> np.ndarray:
        return target.probabilities(self._elements, self._masks)


class LoggedChain:
    """A policy's chain in the counted MDP. It stops at any untried pair."""

    def __init__(self, table: CountedLog, policy: np.ndarray, gamma: float, bounds: Bounds) -> None:
        self.table, self.gamma, self.bounds, counts = table, gamma, bounds, table.counts
        chances, rewards = counts.means()
        chain = policy_chain(chances, policy)
        outside = np.where(policy.sum(axis=1) < 1 - 1e-4, 1 - policy.sum(axis=1), 0)  # of the action space
        self.earned = discounted_sum(chain, (policy * rewards).sum(axis=1), gamma)  # until it stops
        untried = (policy * (counts.visits == 0)).sum(axis=1) + outside
        self.leaving = discounted_sum(chain, untried, gamma)  # E[γ^stop]
        visits = discounted_sum(chain.T, counts.starts / len(table.starts), gamma).clip(min=0)
        self.weights = (visits[:, None] * policy).ravel()[table.pairs] / table.tries  # w / (rows·(1 - γ))
        self.beyond = float(np.clip(self._typical_value(), *bounds))
        self.value = float(self.values(self.beyond)[table.starts].mean())

    def values(self, beyond: float) -> np.ndarray:
        """V, if every untried pair is worth `beyond`."""
        return self.earned + beyond * self.leaving

    def variance(self, beyond: float, against: LoggedChain | None) -> float:
        """That of the value, or of its difference from that of `against`."""
        steps, starts = self._influences(beyond)
        if against is not None:
            theirs = against._influences(against.beyond)
            steps, starts = steps - theirs[0], starts - theirs[1]
        return float(steps @ steps) + variance_of_mean(starts)

    def limit(self, side: int, against: LoggedChain | None = None) -> float:
        """The interval's lower (`side` -1) or upper (1) end, with every untried pair at that bound."""
        table, bound = self.table, self.bounds[side > 0]
        values, (outcomes, action_values) = side * self.values(bound), side * self._outcomes(bound)
        at_start = values[table.starts].mean()
        # One more try might go like the furthest outcome in the log, or end the episode.
        extremes = np.where(table.tries < FEW_TRIES, side * bound, outcomes.max(initial=0))
        weights = self.weights - (0 if against is None else against.weights)
        odd_step = (weights * (extremes - action_values)).max()
        odd_start = (values[table.states].max() - at_start) / len(table.starts)
        return side * (at_start + margin(self.variance(bound, against), max(odd_step, odd_start)))

    def _typical_value(self) -> float:
        """The worth of an untried pair that makes it equal to the mean V of the logged states."""
        states = self.table.states
        staying = 1 - self.leaving[states].mean()
        if staying > 1e-9:
            return self.earned[states].mean() / staying
        return self.table.rewards.mean() / (1 - self.gamma * np.mean(~self.table.terminations))

    def _outcomes(self, beyond: float) -> np.ndarray:
        """Each row's r + γV(s'), and the mean of that over its pair."""
        table = self.table
        outcomes = table.rewards + self.gamma * ~table.terminations * self.values(beyond)[table.following]
        return np.stack([outcomes, np.bincount(table.pairs, outcomes)[table.pairs] / table.tries])

    def _influences(self, beyond: float) -> tuple[np.ndarray, np.ndarray]:
        """How far each row moves the value, and each start's V."""
        tries, (outcomes, action_values) = self.table.tries, self._outcomes(beyond)
        errors = (outcomes - action_values) * np.sqrt(tries / (tries - 1).clip(min=1))
        if (repeated := tries > 1).any():  # one try shows no spread of its own
            errors[~repeated] = np.sqrt(np.square(errors[repeated]).mean())
        return self.weights * errors, self.values(beyond)[self.table.starts]
