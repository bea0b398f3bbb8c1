"""Finite problems, where Q and the occupancy ratios solve linear systems exactly.

The ratio w = d/d^D is DualDICE's optimum (arXiv 1906.04733) over all tables. The Bellman errors δ of
the matching Q average to 0 in each pair, so the doubly robust estimate E[V(s₀)] + E_D[w·δ]/(1 - γ)
equals its first term, and the spread of w·δ gives the interval.
"""

from typing import Any

import numpy as np
from gymnasium import spaces

from dualrl_plugins.core.spaces import Indexer
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.data.replay import Transitions
from dualrl_plugins.evaluation.interval import Bounds, ReturnEstimate, margin, variance_of_mean
from dualrl_plugins.evaluation.targets import Target
from dualrl_plugins.nn.tabular_policy import TabularPolicy
from dualrl_plugins.tabular.empirical import Counts
from dualrl_plugins.tabular.linalg.linear import discounted_sum, policy_chain

FEW_TRIES = 8  # fewer can easily miss a common outcome, which may be unlike any in the data


def estimate_on_table(
    target: Target, dataset: Any, starts: Any, gamma: float, bounds: Bounds
) -> ReturnEstimate:
    chain = LoggedChain(target, dataset, starts, gamma)
    value = chain.values(float(np.clip(chain.typical_value(), *bounds)))[chain.starts].mean()
    low, high = chain.limit(bounds.floor, -1), chain.limit(bounds.ceiling, 1)
    return bounds.estimate(value, low, high, 1 - chain.leaving[chain.starts].mean())


class LoggedChain:
    """The policy's chain in the counted MDP, on the states in the data. It stops at any untried pair."""

    def __init__(self, target: Target, dataset: Dataset, starts: np.ndarray, gamma: float) -> None:
        seen = np.concatenate([dataset.observations, dataset.next_observations, starts])
        index = Indexer(dataset.observation_space)  # type: ignore[arg-type]
        _, first, numbers = np.unique(index(seen), return_index=True, return_inverse=True)
        states, following, self.starts = np.split(numbers, [len(dataset), 2 * len(dataset)])
        self.rows = Transitions.of(dataset)._replace(observations=states, next_observations=following)
        layout = TabularPolicy(spaces.Discrete(len(first)), dataset.action_space)
        counts = Counts.empty(layout.n_states, layout.n_actions)
        counts.add(
            states, self.rows.actions - layout.first_action, dataset.rewards, following, dataset.terminations
        )
        counts.add_starts(self.starts)
        chances, rewards = counts.means()
        policy = target.probabilities(seen[first])
        chain = policy_chain(chances, policy)

        self.gamma, self.mean_reward = gamma, counts.rewards.sum() / len(dataset)
        self.earned = discounted_sum(chain, (policy * rewards).sum(axis=1), gamma)  # until it stops
        self.leaving = discounted_sum(chain, (policy * (counts.visits == 0)).sum(axis=1), gamma)  # E[γ^stop]
        visits = discounted_sum(chain.T, counts.starts / len(starts), gamma).clip(min=0)
        self.pairs = states * layout.n_actions + (dataset.actions - layout.first_action)
        self.tries = counts.visits.ravel()[self.pairs]
        self.weights = (visits[:, None] * policy).ravel()[self.pairs] / self.tries  # w / (rows·(1 - γ))

    def values(self, beyond: float) -> np.ndarray:
        """V, if every untried pair is worth `beyond`."""
        return self.earned + beyond * self.leaving

    def typical_value(self) -> float:
        """The worth of an untried pair that makes it equal to the mean V of the logged states."""
        states = self.rows.observations
        staying = 1 - self.leaving[states].mean()
        return self.earned[states].mean() / staying if staying > 1e-9 else self.mean_reward / (1 - self.gamma)

    def limit(self, bound: float, side: int) -> float:
        """The interval's lower (`side` -1) or upper (1) end, with every untried pair worth `bound`."""
        rows, values = self.rows, side * self.values(bound)
        outcomes = side * rows.rewards + self.gamma * np.where(
            rows.terminations, 0, values[rows.next_observations]
        )
        action_values = np.bincount(self.pairs, outcomes)[self.pairs] / self.tries
        squares = (outcomes - action_values) ** 2 * self.tries / (self.tries - 1).clip(min=1)
        if (repeated := self.tries > 1).any():  # one try shows no spread of its own
            squares[~repeated] = squares[repeated].mean()
        at_start = values[self.starts]
        variance = self.weights**2 @ squares + variance_of_mean(at_start)

        # One more try might go like the furthest outcome in the log, or end the episode.
        extremes = np.where(self.tries < FEW_TRIES, side * bound, outcomes.max(initial=0))
        odd_step = (self.weights * (extremes - action_values)).max()
        odd_start = (values[rows.observations].max() - at_start.mean()) / len(at_start)
        return side * (at_start.mean() + margin(variance, max(odd_step, odd_start)))
