"""The exact solution of a finite MDP: plain, regularised, or within budgets."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from dualrl_plugins.core import registry
from dualrl_plugins.core.checks import check_gamma, check_number
from dualrl_plugins.tabular.iteration import optimise, optimise_undiscounted
from dualrl_plugins.tabular.mdp import TabularMDP
from dualrl_plugins.tabular.solution import Solution
from dualrl_plugins.tabular.support import usable_pairs
from dualrl_plugins.tabular.validation import check_table

if TYPE_CHECKING:
    from dualrl_plugins.divergences.base import Divergence


def solve(
    mdp: TabularMDP,
    gamma: float = 0.99,
    divergence: str | Divergence | None = None,
    alpha: float | None = None,
    reference: ArrayLike | None = None,
    *,
    entropy: float = 0.0,
    costs: ArrayLike | None = None,
    budget: ArrayLike | None = None,
) -> Solution:
    """Maximise Σ d·R - α Σ d^O f(d/d^O) over the occupancies d ≥ 0 that obey the flow equation

        Σ_a d(s, a) = (1 - γ) d0(s) + γ Σ P(s | s', a') d(s', a').

    At γ = 1 the factor 1 - γ is left out, so that d counts an episode's visits. The plain program then gives
    the best policy that ends, and the others need every policy to end.

    Args:
        divergence: f, as a registered name or an instance. With only `alpha` given, it is "chi2".
        alpha: α, in the rewards' units: by default 0.01 with a divergence, and 0 without.
        reference: (S, A) d^O, used as given and uniform by default. Where it is 0, so is d.
        entropy: λ, which adds λ·E_d[-log π(a|s)] to the objective.
        costs: (S, A) costs of a step, or (K, S, A) for several kinds.
        budget: for each kind, the most that its expected discounted total may be.
    """
    if not isinstance(mdp, TabularMDP):
        raise ValueError(f"mdp must be a TabularMDP, not a {type(mdp).__name__}. See TabularMDP.from_env.")
    gamma, shape = check_gamma(gamma, allow_one=True), mdp.rewards.shape
    if alpha is None:
        alpha = 0.0 if divergence is None else 0.01
    alpha, entropy = check_number("alpha", alpha), check_number("entropy", entropy)
    generator = _resolve(divergence) if divergence is not None or alpha > 0 else None
    costs, budget = _check_budgets(costs, budget, shape)
    if reference is None:
        weights, usable = np.broadcast_to(1 / mdp.rewards.size, shape), np.ones(shape, dtype=bool)
    else:
        weights = check_table("reference", reference, shape)
        usable = usable_pairs(mdp, weights > 0, gamma)

    if alpha > 0 or entropy > 0 or len(costs):
        from dualrl_plugins.tabular.program import Program  # the plain solve starts sooner without it

        return Program(mdp, gamma, usable, costs, budget).solve(generator, alpha, weights, entropy)
    rewards = mdp.rewards if reference is None else np.where(usable, mdp.rewards, -np.inf)
    if gamma == 1:
        ends = mdp.terminations > 0
        values, policy = optimise_undiscounted(mdp.transitions, rewards, ends, "the best policy")
        gap = float((np.where(usable, mdp.action_values(values, 1), -np.inf).max(axis=1) - values).max())
        return Solution(
            values, policy, float(mdp.initial @ values), abs(gap), partial(mdp.occupancy, policy, 1)
        )
    values, policy, error = optimise(mdp.transitions, rewards, gamma, ends=mdp.terminations.any())
    objective, gap = (1 - gamma) * float(mdp.initial @ values), 2 * (1 - gamma) * float(error)
    return Solution(values, policy, objective, gap, partial(mdp.occupancy, policy, gamma))


def _resolve(divergence: str | Divergence | None) -> Divergence:
    from dualrl_plugins.divergences.base import Divergence  # loads torch

    name = "chi2" if divergence is None else divergence
    return registry.resolve("divergence", name, Divergence)  # type: ignore[type-abstract]


def _check_budgets(
    costs: ArrayLike | None, budget: ArrayLike | None, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """(K, S, A) costs and their (K,) budgets."""
    if costs is None and budget is None:
        return np.zeros((0, *shape)), np.zeros(0)
    if costs is None or budget is None:
        raise ValueError("costs and budget go together: pass both or neither.")
    costs = check_table("costs", costs, ("K", *shape) if np.ndim(costs) > 2 else shape, signed=True)
    costs = costs.reshape(-1, *shape)
    budgets = budget if np.ndim(budget) else np.full(len(costs), budget)
    return costs, check_table("budget", budgets, costs.shape[:1], signed=True)
