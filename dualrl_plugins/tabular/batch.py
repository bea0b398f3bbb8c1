"""Several finite MDPs at once: the dynamics that tabular models hand to tabular planners."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from dualrl_plugins.tabular.mdp import TabularMDP

TIE = 1e-8  # action values this close, relative to the largest, count as equal
MAX_IMPROVEMENTS = 10_000


def _kernels() -> ModuleType:
    from dualrl_plugins.tabular import kernels  # loads Numba, which agents with networks can do without

    return kernels


@dataclass(frozen=True, kw_only=True)
class MDPBatch:
    """M MDPs over the same S states and A actions, each with E sparse entries.

    In MDP m, the pair s·A + a = `pairs[e]` leads to `successors[m, e]` with `chances[m, e]`. Entries may
    repeat. Each pair also jumps, with the chance `jumps[s, a]`, to a state drawn from `landing`, which
    keeps a dense prior out of the entries. With the chance that is left, the episode ends.
    """

    pairs: np.ndarray  # (E,)
    successors: np.ndarray  # (M, E)
    chances: np.ndarray  # (M, E)
    jumps: np.ndarray  # (S, A)
    landing: np.ndarray  # (S,)
    rewards: np.ndarray  # (M, S, A)
    initial: np.ndarray  # (S,)

    @classmethod
    def of(cls, dynamics: MDPBatch | TabularMDP | Sequence[TabularMDP]) -> MDPBatch:
        """Whatever a tabular model hands out, as a batch."""
        if isinstance(dynamics, MDPBatch):
            return dynamics
        mdps = dynamics if isinstance(dynamics, Sequence) else [dynamics]
        if not mdps or not all(isinstance(mdp, TabularMDP) for mdp in mdps):
            raise ValueError(
                f"A tabular model must return a TabularMDP, a list of them or an MDPBatch, not {dynamics!r}."
            )
        pairs, successors = sum((mdp.transitions for mdp in mdps[1:]), mdps[0].transitions).nonzero()
        return cls(
            pairs=pairs.astype(np.int64),
            successors=np.tile(successors.astype(np.int64), (len(mdps), 1)),
            chances=np.stack([mdp.transitions[pairs, successors] if len(pairs) else [] for mdp in mdps]),
            jumps=np.zeros(mdps[0].rewards.shape),
            landing=np.zeros(mdps[0].n_states),
            rewards=np.stack([mdp.rewards for mdp in mdps]),
            initial=mdps[0].initial,
        )

    def __len__(self) -> int:
        return len(self.rewards)

    def transitions(self) -> np.ndarray:
        """The dense (M, S, A, S) transition probabilities, for a look at a small problem."""
        dense = np.tile(np.outer(self.jumps, self.landing), (len(self), 1, 1))
        np.add.at(dense, (np.arange(len(self))[:, None], self.pairs, self.successors), self.chances)
        return dense.reshape(*self.rewards.shape, -1)

    def action_values(self, values: np.ndarray, gamma: float) -> np.ndarray:
        """The (M, S, A) backups r + γ E[V(s')] of (M, S) values."""
        ahead = gamma * values
        backups = self.rewards + (ahead @ self.landing)[:, None, None] * self.jumps
        _kernels().add_expected(
            self.pairs, self.successors, self.chances, ahead, backups.reshape(len(self), -1)
        )
        return backups

    def evaluate(self, policy: np.ndarray, gamma: float, guess: np.ndarray | None = None) -> np.ndarray:
        """The (M, S) values of one (S, A) policy. A close `guess` saves time."""
        payoffs = np.einsum("msa,sa->ms", self.rewards, policy)
        values = (payoffs if guess is None else guess).copy()
        states, successors, weights, jumps = self._chains(policy, gamma)
        _kernels().discounted_sums(states, successors, weights, jumps, self.landing, payoffs, values)
        return values

    def visits(self, policy: np.ndarray, gamma: float, start: np.ndarray) -> np.ndarray:
        """The (M, S) discounted visit counts Σ_t γ^t Pr(s_t = s), from the (S,) distribution `start`."""
        starts = start[None].repeat(len(self), axis=0)
        visits = starts.copy()
        states, successors, weights, jumps = self._chains(policy, gamma)
        _kernels().discounted_sums(successors, states, weights, self.landing, jumps, starts, visits)
        return np.maximum(visits, 0)

    def optimise(self, policy: np.ndarray, gamma: float) -> tuple[np.ndarray, np.ndarray]:
        """Policy iteration from `policy`, in a batch of one. Returns the best policy and its (S, A) Q.

        Tied actions share the probability, so that their order favours none.
        """
        values = None
        for _ in range(MAX_IMPROVEMENTS):
            values = self.evaluate(policy, gamma, values)
            backups = self.action_values(values, gamma)[0]
            best, tie = backups.max(axis=1, keepdims=True), TIE * np.abs(values).max()
            chosen = backups >= best - tie
            policy = chosen / chosen.sum(axis=1, keepdims=True)
            if (best.T - values).max() <= 2 * tie:
                break
        return policy, backups

    def _chains(self, policy: np.ndarray, gamma: float) -> tuple[np.ndarray, ...]:
        """γ·P_π: the (M, entries) states, successors and weights of its sparse part, and the (S,) jumps."""
        taken = gamma * policy.take(self.pairs)
        used = taken.nonzero()[0]
        states = (self.pairs[used] // policy.shape[1])[None].repeat(len(self), axis=0)
        weights = self.chances.take(used, axis=1) * taken[used]
        jumps = gamma * np.einsum("sa,sa->s", self.jumps, policy)
        return states, self.successors.take(used, axis=1), weights, jumps
