"""Runs a dual objective on tables: keeps the counts, explores, and decides when to solve again."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from dualrl_plugins.core.checks import CoverageWarning
from dualrl_plugins.core.strays import reward_range
from dualrl_plugins.data.replay import Transitions, map_leaves
from dualrl_plugins.nn.tabular_policy import draw_rows
from dualrl_plugins.solvers.table_problem import TableProblem
from dualrl_plugins.tabular.counts import Counts
from dualrl_plugins.tabular.empirical import EmpiricalModel
from dualrl_plugins.tabular.exploration import optimistic_policy
from dualrl_plugins.tabular.ties import EvidenceRule

if TYPE_CHECKING:
    from dualrl_agents.dual.agents import DualAgent

REFIT_GROWTH = 1.1  # online, the model is rebuilt each time that the data has grown by this factor
REPLAN_STEPS = 50  # env steps between plans for exploring
RANDOM_ACTIONS = 0.02
MASK_ROWS = 10_000  # at a time, since a MultiDiscrete's masks widen to all its combinations
FINAL_UPDATES = 5000  # the most that a gradient solver gets, to catch up at the end of an online run


class TableLearner:
    def __init__(self, agent: DualAgent, problem: TableProblem, rule: EvidenceRule | None = None) -> None:
        self.agent, self.problem, self.policy, self.rule = agent, problem, problem.policy, rule
        self._collected = self._no_counts()
        self._given = self._no_counts()
        self._fitted: Counts | None = None
        self._pending: list[Transitions] = []
        self._exploring: np.ndarray | None = None
        self._tried = np.zeros(self.policy.table.shape, bool)
        self._unplanned = ~self._tried  # the pairs that the last plan had no data for
        self._offered = self._tried.copy()  # the pairs that a mask has allowed
        self._unpublished = False
        self._rows = self._refit_at = 0
        if agent.dataset is not None:
            rows = Transitions.of(agent.dataset)
            if rows.rewards is not None:
                rows = rows._replace(rewards=rows.rewards.clip(*reward_range(rows.rewards)))
            self._count(rows, self._given)
            if (starts := agent.start_observations()) is not None:
                self._given.add_starts(self.policy.index(starts))
            self._fit(self._given)
            if not agent.online:
                self.problem.model.check_ending(self.problem.model.visits, "the log's policy")
            self._report_gaps()

    def _no_counts(self) -> Counts:
        return Counts.empty(self.policy.n_states, self.policy.n_actions, len(self.problem.objective.budgets))

    def _count(self, rows: Transitions, counts: Counts) -> None:
        policy, following = self.policy, rows.next_observations
        states, next_states = (
            policy.index(rows.observations),
            None if following is None else policy.index(following),
        )
        counts.add(
            states, policy.columns(rows.actions), rows.rewards, next_states, rows.terminations, rows.costs
        )
        if rows.action_masks is not None:
            for start in range(0, len(states), MASK_ROWS):
                part = slice(start, start + MASK_ROWS)
                np.logical_or.at(self._offered, states[part], policy.allowed(rows.action_masks[part]))

    def _model(self, counts: Counts) -> EmpiricalModel:
        model, settings = EmpiricalModel(counts, self.agent.gamma), self.problem.objective
        if self.rule is not None:
            ties = self.rule.ties(model)
            model.tie(ties.shares, ties.luck, settings.entropy or 0.0)
        if settings.follows_flow and settings.telescope is not False:
            model.centre_on_log(restart=not settings.budgets)  # a budget is for the true start
        return model

    def _counts(self) -> Counts:
        if self._pending:
            self._count(map_leaves(lambda *rows: np.concatenate(rows), *self._pending), self._collected)
            self._pending.clear()
        return self._given + self._collected

    def _fit(self, counts: Counts) -> None:
        self.publish()
        self._fitted, self._rows = counts, int(counts.visits.sum())
        self._tried |= counts.visits > 0
        self.problem.fit(self._model(counts))

    def _report_gaps(self) -> None:
        coverage = self.problem.model.coverage
        if coverage["dead_end_steps"] > 0.01 or coverage["start_states"] < 0.99:
            warnings.warn(
                f"The data has steps from {coverage['states']:.1%} of the states and "
                f"{coverage['start_states']:.1%} of the start states, and {coverage['dead_end_steps']:.1%} "
                "of its steps lead to states that it never leaves. The agent assumes the worst of those.",
                CoverageWarning,
                stacklevel=2,
            )

    @property
    def coverage(self) -> dict[str, float]:
        return {} if self._fitted is None else self.problem.model.coverage

    def explore(self, observations: Any) -> np.ndarray:
        rng, states = self.agent.rng, self.policy.index(observations)
        masks = self.agent._last_masks
        allowed = True if masks is None else self.policy.allowed(masks)
        untried, waited = ~self._tried[states] & allowed, len(self._pending)
        # A plan that came here to try something, now tried, would only repeat it.
        spent = (self._unplanned[states].any(axis=1) & ~untried.any(axis=1)).any()
        if self._exploring is None or waited >= max(0 if spent else REPLAN_STEPS, self._tried.size // 100):
            counts = self._counts()
            barred = ~self._offered & self._offered.any(axis=1, keepdims=True)
            self._exploring = optimistic_policy(counts, self.agent.gamma, barred)
            self._unplanned = (counts.visits == 0) & ~barred
        planned = (self._exploring[states] + RANDOM_ACTIONS / self.policy.n_actions) * allowed
        columns = draw_rows(np.where(untried.any(axis=1, keepdims=True), untried, planned), rng)
        self._tried[states, columns] = True
        return self.policy.actions[columns]

    def observe(self, transitions: Transitions) -> None:
        self._pending.append(transitions)
        self._rows += len(transitions.actions)

    def observe_starts(self, observations: Any) -> None:
        self._collected.add_starts(self.policy.index(observations))

    def train(self) -> bool:
        if self.agent.online:
            if self._rows < max(self._refit_at, REPLAN_STEPS):
                return False
            self._fit(self._counts())
            self._refit_at = int(REFIT_GROWTH * self._rows)
            try:
                self._update(self.agent.options.gradient_steps or FINAL_UPDATES // 25)
            except ValueError:
                if not self.problem.objective.budgets:  # early data may meet no budget; `finish` insists
                    raise
        else:
            self._update(1)
        return self.problem.finished

    def _update(self, most: int) -> None:
        for _ in range(most):
            if self.problem.finished:
                return
            self.agent.solver.step(self.problem)
            self.agent._n_updates += 1
            self._unpublished = True

    def finish(self) -> None:
        if self.agent.online and self._rows:
            self._fit(self._counts())
            self._update(FINAL_UPDATES)
        self.publish()

    def publish(self) -> None:
        if self._unpublished:
            self.problem.publish()
            if self.problem.finished and not self.agent.online:
                model = self.problem.model
                model.check_ending(self.policy.table[model.states], "the best policy in the log's counts")
            self._rank_actions()
            self._unpublished = False

    def _rank_actions(self) -> None:
        model = self.problem.model
        self.policy.ranks = np.zeros(self.policy.table.shape, np.int32)
        self.policy.ranks[model.states] = model.ranks(self.policy.state_values[model.states])

    def values(self, observations: Any) -> np.ndarray:
        return self.policy.state_values[self.policy.index(observations)]

    def action_values(self, observations: Any, actions: Any) -> np.ndarray:
        """Q(s, a) = r + γ·E[V(s')] in the counts. A pair with no data gets the value of a dead end."""
        self.publish()
        if self._fitted is None:
            return np.zeros(len(actions))
        counts, values = self._fitted, self.policy.state_values
        pairs = self.policy.index(observations) * self.policy.n_actions + self.policy.columns(actions)
        totals = counts.rewards.take(pairs) + self.agent.gamma * (counts.successors[pairs] @ values)
        visits = counts.visits.take(pairs)
        worst = min(self.problem.model.dead_end_value, values.min())
        return np.where(visits > 0, totals / visits.clip(min=1), worst)

    def metrics(self) -> dict[str, float]:
        self.publish()
        return (
            {}
            if self._fitted is None
            else self.problem.metrics() | {"train/n_updates": self.agent._n_updates}
        )

    def state_dict(self) -> dict[str, Any]:
        self.publish()
        self._counts()
        return {
            "given": self._given.state_dict(),
            "collected": self._collected.state_dict(),
            "fitted": self._fitted and self._fitted.state_dict(),
            "problem": self.problem.state_dict(),
            "offered": self._offered,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A dataset given at load replaces the saved one's counts. What was collected online stays."""
        self._offered |= state.get("offered", False)
        saved = Counts.from_state_dict(state["given"])
        self._collected = Counts.from_state_dict(state["collected"])
        if self.agent.dataset is not None and not saved.same_steps(self._given):
            self._fit(self._counts())
            return
        self._given = saved
        if state["fitted"]:
            self.problem.forget()
            self._fit(Counts.from_state_dict(state["fitted"]))
            self.problem.load_state_dict(state["problem"])
            self._rank_actions()
        self._rows = int(self._counts().visits.sum())
