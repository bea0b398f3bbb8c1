"""Dual-V* and Dual-Q*."""

import copy
from typing import Any, ClassVar

import numpy as np
from gymnasium.spaces import flatdim

from dualrl_agents.base import Agent
from dualrl_agents.dual.network_learner import NetworkLearner
from dualrl_agents.dual.options import DualOptions
from dualrl_agents.dual.table_learner import TableLearner
from dualrl_plugins.core import registry
from dualrl_plugins.data.replay import Transitions
from dualrl_plugins.divergences.base import Divergence
from dualrl_plugins.interfaces.dual_settings import DualSettings
from dualrl_plugins.interfaces.solver import DualSolver
from dualrl_plugins.nn.policies import TabularPolicy
from dualrl_plugins.objectives.constrained import ConstrainedDualV
from dualrl_plugins.objectives.dual_q import DualQNetworks
from dualrl_plugins.objectives.dual_v import PlainDualV
from dualrl_plugins.solvers.batches import Batches
from dualrl_plugins.solvers.exact import Exact
from dualrl_plugins.solvers.network_problem import NetworkProblem
from dualrl_plugins.solvers.table_problem import DualQTables, DualVTables, TableProblem


class DualAgent(Agent):
    """Has `solver` optimise an objective on tables or on networks. The settings are `DualOptions`."""

    options_class = DualOptions
    on_tables: ClassVar[type[TableProblem]]
    on_networks: ClassVar[type[NetworkProblem]]
    on_networks_within_budgets: ClassVar[type[NetworkProblem] | None] = None
    learner: TableLearner | NetworkLearner

    def _policy_defaults(self) -> dict[str, Any]:
        """Networks as wide as the spaces call for, since narrow ones make several times the updates."""
        size = flatdim(self.observation_space) + flatdim(self.action_space)
        return {"net_arch": [64, 64] if size <= 8 else [128, 128] if size <= 32 else [256, 256]}

    def _setup_model(self) -> None:
        tabular = isinstance(self.policy, TabularPolicy)
        solver = self.options.solver
        if solver == "auto":
            solver = "exact" if tabular else "semi_gradient"
        # A copy, since the user's instance may go to other agents too.
        self.solver = copy.deepcopy(registry.resolve("solver", solver, DualSolver))  # type: ignore[type-abstract]
        self.divergence = registry.resolve("divergence", self.options.divergence, Divergence)  # type: ignore[type-abstract]
        self._check_fit(tabular)
        self.learner = self._table_learner() if tabular else NetworkLearner(self, self._network_problem())

    def _table_learner(self) -> TableLearner:
        return TableLearner(self, self.on_tables(self._objective(), self.policy))

    def _network_problem(self) -> NetworkProblem:
        batches = Batches(self.replay, self.policy, self.batch_size, self.gamma)
        problem = self.on_networks_within_budgets if self.options.budgets else self.on_networks
        if problem is None:
            raise ValueError("With networks, a budget needs DualV.")
        return problem(self._objective(), self.policy, batches, self.generator)

    def _objective(self) -> DualSettings:
        options = self.options
        return DualSettings(
            divergence=self.divergence,
            gamma=self.gamma,
            alpha=None if options.alpha == "auto" else options.alpha,
            entropy=None if options.entropy == "auto" else options.entropy,
            telescope=options.telescope,
            follows_flow=self.solver.follows_flow,
            extraction=options.extraction,
            budgets=options.budgets,
        )

    def _check_fit(self, tabular: bool) -> None:
        """Refuse settings and data that do not go together."""
        options, exact = self.options, isinstance(self.solver, Exact)
        if exact and not tabular:
            raise ValueError('solver="exact" needs TabularPolicy. Use "semi_gradient" with networks.')
        if options.alpha == 0 and not exact:
            raise ValueError('alpha=0 needs solver="exact": gradient solvers divide by alpha.')
        if options.telescope is False and not self.solver.follows_flow:
            raise ValueError(
                'telescope=False needs solver="full_gradient" or "exact": no other sees the flow.'
            )
        if options.budgets:
            if tabular and not exact:
                raise ValueError('With TabularPolicy, a budget needs solver="exact".')
            costs = None if self.dataset is None else self.dataset.costs
            if costs is not None and costs[0].size != len(options.budgets):
                raise ValueError(f"There are {len(options.budgets)} budgets for {costs[0].size} costs.")
        if self.dataset is not None:
            for field in self._needed_fields():
                if getattr(self.dataset, field) is None:
                    raise ValueError(f"{type(self).__name__} needs a dataset with {field} here.")

    def _needed_fields(self) -> list[str]:
        return ["rewards", "next_observations"] + ["costs"] * bool(self.options.budgets)

    @property
    def alpha(self) -> float:
        """α as it stands, in the env's reward units."""
        return self.learner.problem.alpha

    @property
    def coverage(self) -> dict[str, float]:
        """For tables, the shares of states, pairs and start states with data, and of steps into dead ends."""
        return self.learner.coverage

    @property
    def shadow_prices(self) -> np.ndarray:
        """The return that one more unit of each budget would gain."""
        return self._per_budget("shadow_prices")

    @property
    def expected_costs(self) -> np.ndarray:
        """The discounted total of each budgeted cost, as the data predicts it."""
        return self._per_budget("expected_costs")

    def _per_budget(self, name: str) -> np.ndarray:
        return np.array(getattr(self.learner.problem, name).tolist() if self.options.budgets else [])

    def _explore(self, observations: Any) -> np.ndarray:
        return self.learner.explore(observations)

    def _observe(self, transitions: Transitions) -> None:
        if self.options.budgets and transitions.costs is None:
            raise ValueError('A budget needs the env to give each step\'s cost as info["cost"].')
        super()._observe(transitions)
        self.learner.observe(transitions)

    def _observe_starts(self, observations: Any) -> None:
        self.learner.observe_starts(observations)

    def _train(self) -> bool:
        return self.learner.train()

    def _publish(self) -> None:
        self.learner.publish()

    def _finish(self) -> None:
        self.learner.finish()

    def _values(self, observations: Any) -> np.ndarray:
        return self.learner.values(observations)

    def _metrics(self) -> dict[str, float]:
        return self.learner.metrics()

    def _state(self) -> dict[str, Any]:
        carried = self.solver.state_dict()
        return self.learner.state_dict() | ({self._solver_key: carried} if carried else {})

    @property
    def _solver_key(self) -> str:
        """Named by class, since `load` can swap the solver for one that the saved state does not fit."""
        return f"solver {type(self.solver).__name__}"

    def _restore(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state)
        if self._solver_key in state:
            self.solver.load_state_dict(state[self._solver_key])


class DualV(DualAgent):
    """Dual-V*: min_V (1 - γ)·E_d0[V] + α·E_dO[f*_p((r + γV(s') - V(s)) / α)], then π from its weights."""

    on_tables, on_networks, on_networks_within_budgets = DualVTables, PlainDualV, ConstrainedDualV

    def _check_fit(self, tabular: bool) -> None:
        super()._check_fit(tabular)
        if self.options.entropy not in ("auto", 0):
            raise ValueError("Dual-V* has no policy in its objective, so no entropy. Use DualQ.")


class DualQ(DualAgent):
    """Dual-Q*: max_π min_Q (1 - γ)·E_d0[V] + α·E_dO[f*((r + γV(s') - Q(s, a)) / α)], V = E_π[Q - λ log π]."""

    on_tables, on_networks = DualQTables, DualQNetworks
