"""Both CDPO updates for tables."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from dualrl_plugins.core.checks import check_count, check_number
from dualrl_plugins.interfaces.planner import Planner
from dualrl_plugins.tabular.batch import TIE, MDPBatch


def best_within_tv(
    gradient: np.ndarray, reference_policy: np.ndarray, weights: np.ndarray, eta: float
) -> np.ndarray:
    """The π that maximises Σ gradient·π, subject to Σ_s weights(s)·TV(π(·|s), q(·|s)) ≤ η.

    q is `reference_policy`. Moving probability from an action to its state's best gains their gap and
    costs the state's weight. That is a fractional knapsack: take the best gains per cost until η is spent.
    """
    n_states, n_actions = gradient.shape
    best = gradient.argmax(axis=1)
    highest = gradient[np.arange(n_states), best][:, None]
    gains = (highest - gradient).ravel()
    items = np.flatnonzero((gradient < highest - TIE * np.abs(highest)) & (reference_policy > 0))
    prices = weights[items // n_actions]
    order = (prices / gains[items]).argsort()
    items, prices = items[order], prices[order]
    amounts = reference_policy.take(items)
    overspent = (prices * amounts).cumsum() - eta
    moved = np.maximum(amounts - np.maximum(overspent, 0) / np.maximum(prices, 1e-300), 0)
    policy = reference_policy.copy()
    policy.ravel()[items] -= moved
    policy[np.arange(n_states), best] += np.bincount(items // n_actions, moved, n_states)
    return policy


@dataclass(eq=False)
class PolicyIteration(Planner):
    """Policy iteration for q, then up to `n_steps` Frank-Wolfe steps for π.

    Each step stays inside the total-variation bound, and is taken only if it raises the mean value. By
    default there are up to 8, but online a large table takes fewer: its few samples are mostly noise.
    """

    tabular = True

    n_steps: int | None = None
    _: KW_ONLY
    max_steps: int = 8
    pair_steps: int = 4000
    """Without `n_steps`: the most steps, and online the most steps times state-action pairs."""
    step_sizes: Sequence[float] = (1.0, 0.5, 0.125)
    """Tried in turn, as shares of the way to the best policy within the bound."""
    min_gain: float = 0.05
    """A step that promises less than this share of the improvement so far is not tried."""
    data_per_period: int = 50
    """Between replannings, the data may grow by one part in this many."""

    def __post_init__(self) -> None:
        self.n_steps = None if self.n_steps is None else check_count("n_steps", self.n_steps)
        for name in ("max_steps", "pair_steps", "data_per_period"):
            setattr(self, name, check_count(name, getattr(self, name)))
        check_number("min_gain", self.min_gain)
        sizes = np.asarray(self.step_sizes)
        if (
            sizes.ndim != 1
            or sizes.dtype.kind not in "if"
            or not (sizes.size and 0 < sizes.min() <= sizes.max() <= 1)
        ):
            raise ValueError(f"step_sizes must be one or more numbers in (0, 1], not {self.step_sizes!r}.")
        self.step_sizes = tuple(map(float, sizes))

    def setup(self) -> None:
        self._metrics: dict[str, float] = {}

    @property
    def replan_every(self) -> int:  # type: ignore[override]
        """Long enough to cross the state space, and longer once a few more steps change little."""
        return max(self.context.policy.n_states, self.context.n_observed // self.data_per_period)

    def referential_update(self, dynamics: Any) -> None:
        policy = self.context.policy
        policy.table[:], action_values = MDPBatch.of(dynamics).optimise(policy.table, self.context.gamma)
        policy.state_values[:] = action_values.max(axis=1)
        self._metrics = {"train/tv": 0.0, "train/predicted_improvement": 0.0}

    def conservative_update(self, samples: Any, reference: Any, eta: float) -> None:
        samples, reference, gamma = MDPBatch.of(samples), MDPBatch.of(reference), self.context.gamma
        q = policy = self.context.policy.table.copy()
        start = self.start(reference.initial)
        visits = reference.visits(q, gamma, start)[0]
        visitation = visits / visits.sum()
        values = q_values = samples.evaluate(policy, gamma)
        for _ in range(self.n_steps or self._usual_steps()):
            gradient = np.einsum(
                "ms,msa->sa", samples.visits(policy, gamma, start), samples.action_values(values, gamma)
            )
            direction = best_within_tv(gradient, q, visitation, eta) - policy
            if np.vdot(gradient, direction) <= self.min_gain * (values - q_values).sum(axis=0) @ start:
                break
            for size in self.step_sizes:
                candidate = policy + size * direction
                candidate_values = samples.evaluate(candidate, gamma, values)
                if (candidate_values - values).sum(axis=0) @ start > 0:
                    policy, values = candidate, candidate_values
                    break
            else:
                break
        self.context.policy.table[:], self.context.policy.state_values[:] = policy, values.mean(axis=0)
        self._metrics = {
            "train/tv": float(visitation @ np.abs(policy - q).sum(axis=1) / 2),
            "train/predicted_improvement": float((values - q_values).mean(axis=0) @ start),
        }

    def _usual_steps(self) -> int:
        affordable = (
            self.pair_steps // self.context.policy.table.size if self.context.online else self.max_steps
        )
        return min(max(affordable, 1), self.max_steps)

    def start(self, initial: np.ndarray) -> np.ndarray:
        """Where values and ν_q count from: the policy serves the episodes under way and those to come."""
        if self.context.observations is None:
            return initial
        states = self.context.policy.index(self.context.observations)
        return (initial + np.bincount(states, minlength=len(initial)) / len(states)) / 2

    def metrics(self) -> dict[str, float]:
        return self._metrics

    def state_dict(self) -> dict[str, Any]:
        return {"metrics": self._metrics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._metrics = state["metrics"]
