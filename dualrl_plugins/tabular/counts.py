"""What a table needs to know of a log."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse


@dataclass
class Counts:
    """Sums over the transitions seen. Averaging over s' first is what keeps luck from passing as skill."""

    visits: np.ndarray  # (S, A)
    rewards: np.ndarray  # (S, A)
    costs: np.ndarray  # (K, S, A)
    successors: sparse.csr_array  # (S·A, S), of the steps that did not terminate
    starts: np.ndarray  # (S,)
    squares: np.ndarray  # (1 + K, S, A), of the rewards and of each cost
    arrivals: sparse.csr_array  # ((1 + K)·S·A, S), their sums by next state

    @classmethod
    def empty(cls, n_states: int, n_actions: int, n_costs: int = 0) -> Self:
        shape = (n_states, n_actions)
        successors = sparse.csr_array((n_states * n_actions, n_states))
        sums = np.zeros(shape), np.zeros(shape), np.zeros((n_costs, *shape)), successors, np.zeros(n_states)
        arrivals = sparse.csr_array(((1 + n_costs) * n_states * n_actions, n_states))
        return cls(*sums, np.zeros((1 + n_costs, *shape)), arrivals)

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

        def by_next_state(values: np.ndarray) -> sparse.csr_array:
            if next_states is None:
                return sparse.csr_array(self.successors.shape)
            steps = pairs[~terminations], next_states[~terminations]
            return sparse.csr_array((values[~terminations], steps), self.successors.shape)

        signals = np.zeros((len(self.squares), len(pairs)))
        if rewards is not None:
            signals[0] = rewards
        if costs is not None and len(self.costs):
            signals[1:] = costs.reshape(len(pairs), -1).T[: len(self.costs)]
        self.visits += total(None)
        self.successors += by_next_state(np.ones(len(pairs)))
        for sums, squares, signal in zip([self.rewards, *self.costs], self.squares, signals, strict=True):
            sums += total(signal)
            squares += total(signal**2)
        self.arrivals += sparse.vstack([by_next_state(signal) for signal in signals], format="csr")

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
            for name in ("visits", "rewards", "costs", "squares")
        )
        return all(sums) and not (self.successors != other.successors).nnz

    def state_dict(self) -> dict[str, Any]:
        return {
            name: [table.data, table.indices, table.indptr] if sparse.issparse(table) else table
            for name, table in vars(self).items()
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        def matrix(name: str) -> sparse.csr_array:
            table = sparse.csr_array(tuple(state[name]), (len(state[name][2]) - 1, len(state["visits"])))
            table.check_format()
            return table

        successors = matrix("successors")
        if "squares" in state:
            return cls(**state | {"successors": successors, "arrivals": matrix("arrivals")})
        # A file of format 1 has sums alone, so each pair's rewards and costs count as steady.
        sums = np.concatenate([state["rewards"][None], state["costs"]])
        means = sums / state["visits"].clip(min=1)
        arrivals = sparse.vstack([successors * mean.reshape(-1, 1) for mean in means], format="csr")
        return cls(**state | {"successors": successors}, squares=sums * means, arrivals=arrivals)
