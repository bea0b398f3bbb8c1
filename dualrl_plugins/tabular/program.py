"""The program over occupancies, with a regulariser or budgets, put in the interior-point method's terms."""

import warnings
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from dualrl_plugins.tabular.interior import maximise
from dualrl_plugins.tabular.iteration import optimise, optimise_softly, optimise_undiscounted
from dualrl_plugins.tabular.mdp import TabularMDP
from dualrl_plugins.tabular.objective import ProgramObjective
from dualrl_plugins.tabular.solution import Solution
from dualrl_plugins.tabular.support import reachable

if TYPE_CHECKING:
    from dualrl_plugins.divergences.base import Divergence

NEGLIGIBLE = 1e-9  # a state with less than this share of the occupancy gets its value from backups
BUDGET_ROUNDING = 1e-9


class Program:
    """The constraints M x = rhs: a flow equation for each reachable state, then one for each budget.

    x holds the occupancy of the pairs that can have any, then each budget's unspent part.
    """

    def __init__(
        self, mdp: TabularMDP, gamma: float, usable: np.ndarray, costs: np.ndarray, budgets: np.ndarray
    ) -> None:
        self.mdp, self.gamma, self.usable, self.costs = mdp, gamma, usable, costs
        starts = mdp.initial > 0
        live = reachable(mdp, usable, np.flatnonzero(starts)) if gamma > 0 else starts
        self.states, self.pairs = np.flatnonzero(live), np.flatnonzero(usable & live[:, None])
        size = len(self.pairs)
        self.sources = np.searchsorted(self.states, self.pairs // mdp.n_actions)
        leaving = sparse.csr_array(
            (np.ones(size), self.pairs // mdp.n_actions, np.arange(size + 1)), shape=(size, mdp.n_states)
        )
        self.matrix = (leaving - gamma * mdp.transitions[self.pairs]).T.tocsr()[self.states]
        # x counts discounted visits in units of 1/inflow, which keeps its sum at most 1.
        self.inflow = 1 - gamma or 1 / self._longest_episode()
        self.rhs = self.inflow * mdp.initial[self.states]
        self.cost_scales = np.ones(len(costs))
        if len(costs):
            self._add_budgets(budgets)

    def solve(
        self, divergence: Divergence | None, alpha: float, reference: np.ndarray, entropy: float
    ) -> Solution:
        unit = 1.0 if self.gamma < 1 else 1 / self.inflow  # of d, which at γ = 1 is in visits
        rewards = self.mdp.rewards.ravel()[self.pairs]
        scale = float(max(np.abs(rewards).max(), alpha, entropy) or 1)
        gains = np.append(rewards / scale, np.zeros(len(self.costs)))
        regulariser = None
        if divergence and alpha > 0:
            from dualrl_plugins.tabular.regulariser import Regulariser  # loads torch

            regulariser = Regulariser(divergence, alpha / scale, reference.ravel() / unit, self.pairs)
        objective = ProgramObjective(gains, self.sources, regulariser, entropy / scale)
        x, y, value, gap = maximise(objective, self.matrix, self.rhs, self.inflow)
        if not np.isfinite(gap):
            raise ValueError(
                "The objective is not finite. Is the divergence's f convex and finite for x > 0?"
            )
        if gap > 1e-6 * max(abs(value), 1):
            warnings.warn(f"solve stopped with a gap of {scale * gap:.3g}.", RuntimeWarning, stacklevel=3)

        occupancy = np.zeros(self.usable.shape)
        occupancy.flat[self.pairs] = x[: len(self.pairs)]
        values, prices = np.split(scale * y, [len(self.states)])
        prices = prices.clip(min=0) / self.cost_scales
        values, policy = self._complete(occupancy, values, prices, entropy)
        spent = np.tensordot(self.costs, occupancy) / self.inflow
        value, gap = unit * scale * value, unit * scale * float(gap)
        return Solution(values, policy, value, gap, unit * occupancy, spent, prices)

    def _longest_episode(self) -> float:
        """The greatest expected length, which must be finite for the program to be bounded."""
        steps, ends = np.where(self.usable, 1, -np.inf), self.mdp.terminations > 0
        whose = "some policy (with a regulariser or a budget, all must end)"
        return float(self.mdp.initial @ optimise_undiscounted(self.mdp.transitions, steps, ends, whose)[0])

    def _complete(
        self, occupancy: np.ndarray, dual_values: np.ndarray, prices: np.ndarray, entropy: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Values and a policy for every state. The program fixes neither where there is no occupancy."""
        mdp, mass = self.mdp, occupancy.sum(axis=1)
        visited = mass > NEGLIGIBLE * mass.sum()
        values = np.zeros(mdp.n_states)
        values[self.states] = dual_values
        values[~visited] = 0
        policy = occupancy / np.where(visited, mass, 1)[:, None]
        if not visited.all():
            # An MDP on the other states, which ends on reaching a visited one and pays its value.
            rest = np.flatnonzero(~visited)
            rewards = mdp.action_values(values, self.gamma) - np.tensordot(prices, self.costs, 1)
            transitions = mdp.transitions[np.repeat(~visited, mdp.n_actions)][:, rest]
            rewards = np.where(self.usable, rewards, -np.inf)[rest]
            if entropy:
                values[rest], policy[rest] = optimise_softly(transitions, rewards, self.gamma, entropy)
            else:
                values[rest], policy[rest], _ = optimise(transitions, rewards, self.gamma, ends=True)
        return values, policy

    def _add_budgets(self, budgets: np.ndarray) -> None:
        rows = self.costs.reshape(len(budgets), -1)[:, self.pairs]
        self.cost_scales = np.where(rows.any(axis=1), np.abs(rows).max(axis=1), 1)
        rounding = BUDGET_ROUNDING * np.maximum(np.abs(budgets), self.cost_scales)
        least, error = np.array([self._least_total(cost) for cost in self.costs]).T
        if (short := np.flatnonzero(budgets < least - error - rounding)).size:
            k = short[0]
            raise ValueError(
                f"budget{f'[{k}]' if len(budgets) > 1 else ''} = {budgets[k]:.10g} is impossible: "
                f"the smallest possible budget is {least[k]:.10g}."
            )
        to_rhs = self.inflow / self.cost_scales
        limits = np.minimum(np.maximum(budgets, least + error) * to_rhs, 2)  # no policy spends more than 1
        self.rhs = np.append(self.rhs, limits)
        blocks = [[self.matrix, None], [rows / self.cost_scales[:, None], sparse.eye_array(len(budgets))]]
        self.matrix = sparse.block_array(blocks, format="csr")
        if len(budgets) > 1:
            excess = self._least_excess()
            if (excess / to_rhs > rounding).any():
                raised = ", ".join(f"{budget:.10g}" for budget in budgets + excess / to_rhs)
                raise ValueError(
                    f"The budgets {budgets.tolist()} are impossible together. Raising each in proportion "
                    f"to its largest cost, the smallest possible ones are [{raised}]."
                )
            self.rhs[len(self.states) :] += excess

    def _least_total(self, cost: np.ndarray) -> tuple[float, float]:
        """The least expected discounted total of one cost, and a bound on that figure's error."""
        rewards = np.where(self.usable, -cost, -np.inf)
        optimum = optimise(self.mdp.transitions, rewards, self.gamma, ends=self.mdp.terminations.any())
        return 0.0 - self.mdp.initial @ optimum.values, optimum.error

    def _least_excess(self) -> float:
        """The least amount that, added to every scaled budget, makes them possible together."""
        relief = -1.0 * (np.arange(len(self.rhs)) >= len(self.states))
        matrix = sparse.hstack([self.matrix, sparse.csr_array(relief[:, None])], format="csr")
        gains = np.append(np.zeros(self.matrix.shape[1]), -1.0)
        return maximise(ProgramObjective(gains, self.sources), matrix, self.rhs, self.inflow).x[-1]
