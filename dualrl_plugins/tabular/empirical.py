"""Transition counts, and the MDP that they describe."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse

from dualrl_plugins.tabular.mdp import TabularMDP


@dataclass
class Counts:
    """Sums over the transitions seen. Averaging over s' first is what keeps luck from passing as skill."""

    visits: np.ndarray  # (S, A)
    rewards: np.ndarray  # (S, A)
    costs: np.ndarray  # (K, S, A)
    successors: sparse.csr_array  # (S·A, S), of the steps that did not terminate
    starts: np.ndarray  # (S,)

    @classmethod
    def empty(cls, n_states: int, n_actions: int, n_costs: int = 0) -> Self:
        shape = (n_states, n_actions)
        successors = sparse.csr_array((n_states * n_actions, n_states))
        return cls(
            np.zeros(shape), np.zeros(shape), np.zeros((n_costs, *shape)), successors, np.zeros(n_states)
        )

    def add(
        self,
        states: np.ndarray,
        actions: np.ndarray,
        rewards: np.ndarray | None,
        next_states: np.ndarray | None,
        terminations: np.ndarray,
        costs: np.ndarray | None = None,
    ) -> None:
        """Count steps whose states and actions are numbered from 0. Without `next_states`, each one ends."""
        pairs = states * self.visits.shape[1] + actions

        def total(values: np.ndarray | None) -> np.ndarray:
            return np.bincount(pairs, values, self.visits.size).reshape(self.visits.shape)

        self.visits += total(None)
        if rewards is not None:
            self.rewards += total(rewards)
        if costs is not None:
            for sums, column in zip(self.costs, costs.reshape(len(pairs), -1).T, strict=False):
                sums += total(column)
        if next_states is not None:
            going_on = ~terminations
            steps = (pairs[going_on], next_states[going_on])
            self.successors += sparse.csr_array((np.ones(going_on.sum()), steps), self.successors.shape)

    def add_starts(self, states: np.ndarray) -> None:
        np.add.at(self.starts, states, 1)

    def __add__(self, other: Self) -> Self:
        return type(self)(
            *(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def means(self) -> tuple[sparse.csr_array, np.ndarray]:
        """The (S·A, S) transition chances and (S, A) mean rewards, which are 0 where there is no data."""
        per_visit = 1 / self.visits.clip(min=1)
        chances = sparse.csr_array(sparse.diags_array(per_visit.ravel()) @ self.successors)
        return chances, self.rewards * per_visit

    def same_steps(self, other: Self) -> bool:
        sums = (
            np.array_equal(getattr(self, name), getattr(other, name))
            for name in ("visits", "rewards", "costs")
        )
        return all(sums) and not (self.successors != other.successors).nnz

    def state_dict(self) -> dict[str, Any]:
        matrix = self.successors
        return vars(self) | {"successors": [matrix.data, matrix.indices, matrix.indptr]}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        shape = (state["visits"].size, len(state["visits"]))
        successors = sparse.csr_array(tuple(state["successors"]), shape)
        successors.check_format()
        return cls(**state | {"successors": successors})


class EmpiricalModel:
    """The maximum-likelihood MDP on the states that the data leaves from, which are `states`.

    Any other state is a dead end. Reaching one ends the episode at `dead_end_value`, the worst return
    that the rewards seen allow, so that missing data never looks attractive.
    """

    def __init__(self, counts: Counts, gamma: float) -> None:
        known = counts.visits.any(axis=1)
        self.states = np.flatnonzero(known)
        self.visits = visits = counts.visits[known]
        self.seen = visits > 0
        self.frequencies = visits / visits.sum()

        chances, mean_rewards = counts.means()
        chances, mean_rewards = chances[known.repeat(visits.shape[1])], mean_rewards[known]
        transitions = chances[:, self.states]
        self.leaks = (chances @ ~known).reshape(visits.shape)  # the chance of reaching a dead end

        self.reward_scale = float(np.abs(mean_rewards[self.seen]).mean()) or 1.0
        self.dead_end_value = min(mean_rewards.min(), 0.0) / (1 - gamma)
        rewards = np.where(
            self.seen, mean_rewards + gamma * self.leaks * self.dead_end_value, self.dead_end_value
        )
        costs = counts.costs[:, known] / visits.clip(min=1)
        worst_costs = costs.max(axis=(1, 2), keepdims=True, initial=0) / (1 - gamma)
        self.costs = np.where(self.seen, costs + gamma * self.leaks * worst_costs, worst_costs)

        starts = counts.starts[known] if counts.starts[known].any() else visits.sum(axis=1)
        terminations = (1 - transitions.sum(axis=1)).clip(min=0).reshape(visits.shape)
        self.mdp = TabularMDP(transitions, rewards, starts / starts.sum(), terminations)

        self.coverage = {
            "states": float(known.mean()),
            "state_actions": float(self.seen.sum() / counts.visits.size),
            "dead_end_steps": float((self.frequencies * self.leaks).sum()),
            "start_states": 1 - float(counts.starts[~known].sum() / max(counts.starts.sum(), 1)),
        }

    def make_flow_consistent(self, gamma: float) -> None:
        """Replace `frequencies` by the data's policy's discounted occupancy, restarting anywhere in the data.

        Frequencies sum to 1, but an occupancy loses mass when episodes end. Matching the one to the other
        would pay for staying alive, whether or not the data does.
        """
        mdp, in_state = self.mdp, self.frequencies.sum(axis=1)
        self.mdp = TabularMDP(mdp.transitions, mdp.rewards, in_state, mdp.terminations)
        self.frequencies = self.mdp.occupancy(self.frequencies / in_state[:, None], gamma)
