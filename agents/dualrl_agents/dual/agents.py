"""Dual-V* and Dual-Q*."""

import dataclasses
from typing import Any, ClassVar

import numpy as np
from gymnasium.spaces import Box, flatdim

from dualrl_agents.dual.options import TUNING, DualOptions
from dualrl_agents.dual.table_learner import TableLearner
from dualrl_agents.networks.agent import LearnerAgent
from dualrl_agents.networks.learner import LIVE_SETTINGS, NetworkLearner
from dualrl_plugins.core import registry
from dualrl_plugins.divergences.base import Divergence
from dualrl_plugins.interfaces.dual_settings import DualSettings
from dualrl_plugins.interfaces.objective import Objective
from dualrl_plugins.interfaces.solver import DualSolver
from dualrl_plugins.objectives import dual_q, dual_v
from dualrl_plugins.objectives.free_dual_v import FreeDualV
from dualrl_plugins.objectives.recovered import ImitationRule
from dualrl_plugins.objectives.saddle import ContinuousSaddle, DiscreteSaddle
from dualrl_plugins.objectives.tied import TiedToLog
from dualrl_plugins.solvers.log_traits import exploring_share, hidden_steps
from dualrl_plugins.solvers.table_problem import DualQTables, DualVTables, TableProblem
from dualrl_plugins.tabular.ties import EvidenceRule

MIN_EXPLORING_SHARE = 0.25
EVIDENCE = tuple(field.name for field in dataclasses.fields(EvidenceRule))
IMITATION = tuple(field.name for field in dataclasses.fields(ImitationRule))
FOR_NETWORKS = (
    *(name for name in TUNING if name not in EVIDENCE),
    "extraction",
    "tied",
    "implicit_reward",
    "learning_rate",
    "batch_size",
    "learning_starts",
    "train_freq",
    "random_share",
    *LIVE_SETTINGS,
    *IMITATION,
)


class DualAgent(LearnerAgent):
    """A dual objective, on tables or on networks. The settings are `DualOptions`."""

    options_class = DualOptions
    on_tables: ClassVar[type[TableProblem]]

    def _make_learner(self, tabular: bool) -> Any:
        self.divergence = registry.resolve("divergence", self.options.divergence, Divergence)  # type: ignore[type-abstract]
        self._check_fit(tabular)
        return self._table_learner() if tabular else self._network_learner()

    def _check_fit(self, tabular: bool) -> None:
        """Refuse settings that do not go together."""
        options = self.options
        if options.alpha == 0 and not self.solver.exact:
            raise ValueError('alpha=0 needs solver="exact": gradient solvers divide by alpha.')
        if options.telescope is False and not self.solver.follows_flow:
            raise ValueError(
                'telescope=False needs solver="full_gradient" or "exact": no other sees the flow.'
            )
        if tabular:
            options.refuse(*FOR_NETWORKS, because="with TabularPolicy, which has no network")
            if options.budgets and not self.solver.exact:
                raise ValueError('With TabularPolicy, a budget needs solver="exact".')
        else:
            options.refuse("tilt", "pooled_tries", because="without TabularPolicy")

    def _table_learner(self) -> TableLearner:
        needed = ["rewards", "next_observations"] + ["costs"] * bool(self.options.budgets)
        self.require_fields(needed, self.dataset)
        return TableLearner(self, self.on_tables(self._table_settings(), self.policy), self._evidence_rule())

    def _evidence_rule(self) -> EvidenceRule | None:
        options = self.options
        if options.alpha != "auto":
            options.refuse(
                *EVIDENCE, because="on a table with a numeric alpha, which sets its distance from the log"
            )
        elif options.standard_errors == 0:
            options.refuse("tilt", "pooled_tries", because="with standard_errors=0")
        else:
            given = options.given(*EVIDENCE)
            if given or self.dataset is not None:  # an agent that only explores has no log to keep to
                rule = EvidenceRule(**given)
                self.settle(**dataclasses.asdict(rule))
                return rule
        return None

    def _table_settings(self) -> DualSettings:
        options = self.options
        return DualSettings(
            divergence=self.divergence,
            gamma=self.gamma,
            alpha=None if options.alpha == "auto" else options.alpha,
            entropy=None if options.entropy == "auto" else options.entropy,
            telescope=options.telescope,
            follows_flow=self.solver.follows_flow,
            budgets=options.budgets,
        )

    def _network_learner(self) -> NetworkLearner:
        raise NotImplementedError

    def _objective(self, cls: type[Objective], **defaults: Any) -> Any:
        """With the settings that it has. One that it lacks is refused."""
        options = self.options
        given = {
            name: getattr(options, name) for name in (*TUNING, "alpha", "entropy", "telescope", "extraction")
        }
        chosen = {name: value for name, value in given.items() if value not in (None, "auto")}
        continuous = isinstance(self.action_space, Box)
        # Only a Gaussian averages good episodes with bad, and under a budget returns do not rank them.
        if options.budgets or not continuous:
            defaults["reference_share"] = 1.0
        if options.learning_rate is not None:
            options.refuse("final_share", because="with a learning_rate of your own")
        if options.budgets:  # prices reach the policy through the critics, which must learn to the end
            defaults["final_share"] = 0.0
        if continuous:
            defaults["standard_errors"] = 0.5
        if self.dataset is not None and options.n_steps is None and self._may_span_steps:
            # A backup must outlast whatever the observations miss, or it takes that as forgotten.
            defaults["n_steps"] = 1 + hidden_steps(self.dataset, self.observation_space, self.action_space)
        chosen = defaults | chosen | {"divergence": self.divergence}
        names = {field.name for field in dataclasses.fields(cls.Settings)} & chosen.keys()
        settings = cls.Settings(**{name: chosen[name] for name in names})
        objective = cls(settings, self.policy.actor, self.new_progress())
        used = {
            name: value for name, value in vars(settings).items() if name not in objective.idle_settings()
        }
        idle = {*TUNING, "extraction", *["telescope"] * (options.telescope is False)} - used.keys()
        options.refuse(*idle, because=f"on {type(self).__name__} with these actions and settings")
        self.settle(**{name: used[name] for name in TUNING if name in used})
        return objective

    @property
    def _may_span_steps(self) -> bool:
        """A numeric α asks for the tutorial's backup, and a budget for the policy's costs, not the log's."""
        return bool(self.options.tied) and self.options.alpha == "auto" and not self.options.budgets

    def _policy_defaults(self) -> dict[str, Any]:
        """Networks as wide as the spaces call for, since narrow ones make several times the updates."""
        size = flatdim(self.observation_space) + flatdim(self.action_space)
        rows = None if self.dataset is None else self.dataset.observations
        if isinstance(self.observation_space, Box) and isinstance(rows, np.ndarray):
            sample = rows[:: len(rows) // 1000 + 1]
            size -= int((sample == sample[0]).all(0).sum())  # constant columns call for nothing
        return {"net_arch": [64, 64] if size <= 8 else [128, 128] if size <= 32 else [256, 256]}

    @property
    def alpha(self) -> float:
        """α as it stands, in the env's reward units."""
        if isinstance(self.learner, TableLearner):
            return self.learner.problem.alpha
        if self.options.alpha != "auto":
            return self.options.alpha
        return float(self.learner.objective.current_alpha()) * self.learner.scales.units.unit

    @property
    def reliability(self) -> float | None:
        """For tied networks, a lower bound on the share of a claimed advantage that comes true."""
        objective = getattr(self.learner, "objective", None)
        own = getattr(objective, "inner", objective)
        return float(own.reliability) if isinstance(own, TiedToLog) and own.is_tested else None

    @property
    def coverage(self) -> dict[str, float]:
        """For tables, the shares of states, pairs and start states with data, and of steps into dead ends."""
        if not isinstance(self.learner, TableLearner):
            raise ValueError(
                "Coverage is counted for TabularPolicy. For networks, see estimate_return().coverage."
            )
        return self.learner.coverage


class DualV(DualAgent):
    """Dual-V*: min_V (1 - γ)·E_d0[V] + α·E_dO[f*_p((r + γV(s') - V(s)) / α)], then π from its weights."""

    on_tables = DualVTables

    def _check_fit(self, tabular: bool) -> None:
        super()._check_fit(tabular)
        self.options.refuse("implicit_reward", *IMITATION, because="on DualV")
        if self.options.entropy not in ("auto", 0):
            raise ValueError("Dual-V* has no policy in its objective, so no entropy. Use DualQ.")

    def _network_learner(self) -> NetworkLearner:
        if self.options.tied is None:
            self.settle(tied=not self._budget_needs_freedom())
        objective = self._objective(dual_v.DualV if self.options.tied else FreeDualV)
        return NetworkLearner(self, objective, self.replay)

    def _budget_needs_freedom(self) -> bool:
        """A tied Gaussian spends a budget poorly, but only a log that explores can check a free one."""
        options, spaces = self.options, (self.observation_space, self.action_space)
        if (
            not options.budgets
            or not isinstance(self.action_space, Box)
            or options.extraction == "reverse_kl"
        ):
            return False
        return self.dataset is None or exploring_share(self.dataset, *spaces) > MIN_EXPLORING_SHARE


class DualQ(DualAgent):
    """Dual-Q*: max_π min_Q (1 - γ)·E_d0[V] + α·E_dO[f*((r + γV(s') - Q(s, a)) / α)], V = E_π[Q - λ log π]."""

    on_tables = DualQTables

    def _check_fit(self, tabular: bool) -> None:
        super()._check_fit(tabular)
        self.options.refuse("implicit_reward", *IMITATION, because="on DualQ")

    def _is_tied(self) -> bool:
        if self.options.tied is not None:
            return self.options.tied
        solver = "semi_gradient" if self.options.solver == "auto" else self.options.solver
        return self.dataset is not None and not registry.resolve("solver", solver, DualSolver).follows_flow  # type: ignore[type-abstract]

    def _network_learner(self) -> NetworkLearner:
        self.settle(tied=self._is_tied())
        free = ContinuousSaddle if isinstance(self.action_space, Box) else DiscreteSaddle
        return NetworkLearner(self, self._objective(dual_q.DualQ if self.options.tied else free), self.replay)
