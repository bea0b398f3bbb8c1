"""A finite MDP with sparse transitions, and the exact value of a policy in it."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from dualrl_plugins.core.checks import check_gamma
from dualrl_plugins.tabular.endings import check_ending, steps_to
from dualrl_plugins.tabular.linalg.linear import discounted_sum, policy_chain
from dualrl_plugins.tabular.outcomes import Outcomes
from dualrl_plugins.tabular.validation import check_sums, check_table, check_transitions


class TabularMDP:
    """A Markov decision process with S states and A actions.

    Args:
        transitions: an (S, A, S) array, or a SciPy sparse (S·A, S) matrix with row s·A + a.
        rewards: (S, A) expected rewards.
        initial: (S,) start probabilities.
        terminations: (S, A) chances that the step ends the episode. Each adds up to 1 with its row
            of `transitions`. By default no step does.
    """

    def __init__(
        self,
        transitions: ArrayLike | sparse.sparray,
        rewards: ArrayLike,
        initial: ArrayLike,
        terminations: ArrayLike | None = None,
    ) -> None:
        self.rewards = check_table("rewards", rewards, ("S", "A"), signed=True)
        self.n_states, self.n_actions = shape = self.rewards.shape
        self.transitions = check_transitions(transitions, *shape)
        ending = np.zeros(shape) if terminations is None else check_table("terminations", terminations, shape)
        totals = self.transitions.sum(axis=1).reshape(shape) + ending
        check_sums("transitions" if terminations is None else "transitions plus terminations", totals)
        # Rounding in float32 input would otherwise be magnified by 1/(1 - γ).
        self.transitions.data /= np.repeat(totals.ravel(), np.diff(self.transitions.indptr))
        self.terminations = ending / totals
        initial = check_table("initial", initial, shape[:1])
        self.initial = initial / check_sums("initial", initial.sum())

    @classmethod
    def from_env(cls, env: Any) -> TabularMDP:
        """The model of an env that has an `mdp`, or Gymnasium's toy-text `P` and `initial_state_distrib`."""
        env = getattr(env, "unwrapped", env)
        if isinstance(getattr(env, "mdp", None), cls):
            return env.mdp
        if not (hasattr(env, "P") and hasattr(env, "initial_state_distrib")):
            raise ValueError(
                f"{type(env).__name__} has no tabular model: it needs an `mdp` attribute, "
                "or `P` and `initial_state_distrib` as in Gymnasium's toy-text envs."
            )
        if getattr(env, "fickle_passenger", False):
            raise ValueError("Taxi's `P` leaves out the fickle passenger. Use fickle_passenger=False.")
        return cls.from_outcomes(
            Outcomes.from_toy_text(env.P), (len(env.P), len(env.P[0])), env.initial_state_distrib
        )

    @classmethod
    def from_outcomes(cls, outcomes: Outcomes, shape: tuple[int, int], initial: ArrayLike) -> TabularMDP:
        """The model with `shape` (S, A) that averages over each pair's `outcomes`."""
        pairs, chances, goes_on = outcomes.pairs, outcomes.probabilities, ~outcomes.terminations
        n_states, n_pairs = shape[0], shape[0] * shape[1]

        def expected(values: np.ndarray) -> np.ndarray:
            return np.bincount(pairs, chances * values, n_pairs).reshape(shape)

        transitions = sparse.csr_array(
            (chances[goes_on], (pairs[goes_on], outcomes.next_states[goes_on])), shape=(n_pairs, n_states)
        )
        return cls(transitions, expected(outcomes.rewards), initial, expected(outcomes.terminations))

    def __repr__(self) -> str:
        return f"TabularMDP(n_states={self.n_states}, n_actions={self.n_actions})"

    def evaluate(self, policy: ArrayLike, gamma: float = 0.99) -> np.ndarray:
        """The (S,) values of an (S, A) policy: V = r_π + γ P_π V."""
        gamma, policy = check_gamma(gamma, allow_one=True), self._check_policy(policy)
        return discounted_sum(self._ending_chain(policy, gamma), (policy * self.rewards).sum(axis=1), gamma)

    def expected_return(self, policy: ArrayLike, gamma: float = 0.99) -> float:
        """The expected discounted return of an (S, A) policy from the start."""
        if check_gamma(gamma, allow_one=True) == 1:  # it need not end from states that it never reaches
            return float(np.vdot(self.occupancy(policy, gamma), self.rewards))
        return float(self.initial @ self.evaluate(policy, gamma))

    def occupancy(self, policy: ArrayLike, gamma: float = 0.99) -> np.ndarray:
        """d(s, a) = (1 - γ) Σ_t γ^t Pr(s_t = s, a_t = a). Its mass is below 1 when episodes end.

        At γ = 1 it has no factor 1 - γ, and is the expected number of visits in an episode.
        """
        gamma, policy = check_gamma(gamma, allow_one=True), self._check_policy(policy)
        if gamma == 1:
            policy *= np.isfinite(steps_to(self.chain(policy).T, self.initial > 0))[:, None]
        visits = discounted_sum(self._ending_chain(policy, gamma).T, (1 - gamma or 1) * self.initial, gamma)
        return visits.clip(min=0)[:, None] * policy

    def optimal_reward_rate(self) -> float:
        """The best long-run reward per step from the start. An episode that has ended earns 0."""
        from dualrl_plugins.tabular.solve import solve

        # (1 - γ)·V* = rate + (1 - γ)·bias + O((1 - γ)²), so two discounts near 1 cancel the bias.
        near, nearer = (solve(self, gamma=1 - leak).objective for leak in (2.0**-25, 2.0**-26))
        return 2 * nearer - near

    def action_values(self, values: np.ndarray, gamma: float) -> np.ndarray:
        """The (S, A) backup r + γ E[V(s')] of (S,) values."""
        return self.rewards + gamma * (self.transitions @ values).reshape(self.rewards.shape)

    def chain(self, policy: np.ndarray) -> sparse.csr_array:
        """The sparse (S, S) transition matrix under an (S, A) policy."""
        return policy_chain(self.transitions, policy)

    def _ending_chain(self, policy: np.ndarray, gamma: float) -> sparse.csr_array:
        chain = self.chain(policy)
        if gamma == 1:
            check_ending(chain, (policy * self.terminations).any(axis=1) | ~policy.any(axis=1), "the policy")
        return chain

    def _check_policy(self, policy: ArrayLike) -> np.ndarray:
        policy = check_table("policy", policy, self.rewards.shape)
        return policy / check_sums("policy", policy.sum(axis=1))[:, None]
