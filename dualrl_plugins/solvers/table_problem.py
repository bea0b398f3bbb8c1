"""The dual objectives on tables. Every update uses all the data, through its counts."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dualrl_plugins.interfaces.dual_settings import DualSettings
from dualrl_plugins.interfaces.solver import DualProblem, Losses
from dualrl_plugins.losses import (
    Estimates,
    Weighting,
    budget_metrics,
    dual_losses,
    soft_value,
    weights_spread,
)
from dualrl_plugins.nn.tabular_policy import TabularPolicy
from dualrl_plugins.tabular.empirical import EmpiricalModel
from dualrl_plugins.tabular.iteration import optimise
from dualrl_plugins.tabular.mdp import TabularMDP
from dualrl_plugins.tabular.solution import Solution
from dualrl_plugins.tabular.solve import solve

# alpha="auto", in units of the best policy's mean absolute reward: small enough to leave it in place.
ALPHA_FOR_POLICY_RATIOS = 1e-4
ALPHA_FOR_OCCUPANCY_RATIOS = 1e-2  # divided by the number of pairs, which is how these ratios grow
TOLERANCE = 1e-6  # a step of this many α no longer moves the weights
POLICY_RATE = 0.1  # π moves slower than Q, which has to answer it
NEGLIGIBLE_RATIO = 1e-6
LOWEST_LOG_PROBABILITY = -20.0  # so that a dropped action can come back
SOLUTION_FIELDS = ("values", "policy", "objective", "gap", "occupancy", "costs", "shadow_prices")


class TableProblem(DualProblem):
    """Variables on the states that the data leaves from, optimised by Rprop.

    Rprop gives each entry its own step, which grows while the gradient keeps its sign. That suits
    exact gradients whose sizes differ by many orders, and it needs no learning rate.
    """

    def __init__(self, objective: DualSettings, policy: TabularPolicy) -> None:
        self.objective, self.policy = objective, policy
        self.model: EmpiricalModel
        self.alpha = self.entropy = 0.0
        self.solution: Solution | None = None
        self.finished = self._fresh = False
        self.forget()

    def forget(self) -> None:
        """Drop the variables, so that `fit` can take data that does not extend the last."""
        self._states = np.empty(0, np.int64)
        self._tables = {name: torch.zeros(self._shape(0), dtype=torch.float64) for name in self._table_names}

    _table_names: tuple[str, ...] = ("variable", "step", "direction")

    def _shape(self, n_states: int) -> tuple[int, ...]:
        raise NotImplementedError

    def _dual_variables(self) -> tuple[Tensor, Tensor]:
        """V, shape (S,), and X, shape (S, A)."""
        raise NotImplementedError

    def _from_backups(self, backups: np.ndarray) -> np.ndarray:
        """The variable whose greedy policy has the action values `backups`."""
        raise NotImplementedError

    def fit(self, model: EmpiricalModel) -> None:
        """Take up new data. Variables keep their values."""
        self.model = model
        self.alpha = self._automatic_alpha() if self.objective.alpha is None else self.objective.alpha
        self.entropy = self.objective.entropy or 0.0
        self.solution, self.finished = None, False
        self._mdp = self._centred_mdp()
        chances = model.mdp.transitions.tocoo()
        self._pairs, self._successors = (torch.from_numpy(index.astype(np.int64)) for index in chances.coords)
        self._discounts = torch.from_numpy(model.gamma * chances.data)
        self._rewards = torch.from_numpy(self._mdp.rewards).flatten()
        self._mass, self._seen = torch.from_numpy(model.frequencies).flatten(), torch.from_numpy(model.seen)
        telescope = self.objective.telescope or not self.objective.follows_flow
        inflow = (1 - model.gamma) / model.frequencies.sum()  # `dual_losses` multiplies it by the mass
        self._start = None if telescope else torch.from_numpy(inflow * model.mdp.initial)
        # No ratio can exceed 1/d^O, so this cap never binds at the optimum.
        self._weighting = Weighting(self.objective.divergence, 2 / model.frequencies[model.seen].min())

        old_rows = torch.from_numpy(np.searchsorted(model.states, self._states))
        for name, old in self._tables.items():
            self._tables[name] = old.new_zeros(self._shape(len(model.states))).index_copy(
                0, old_rows, old.detach()
            )
        self._states, self._fresh = model.states, True
        self._tables["step"].clamp_(min=self.alpha)
        self._tables["variable"].requires_grad_()

    def _centred_mdp(self) -> TabularMDP:
        """Paying back α·f'(d^μ/d^O) a step makes the penalty least at the log's occupancy d^μ."""
        slopes = self.objective.divergence.derivatives(torch.from_numpy(self.model.log_ratios))[0]
        mdp = copy.copy(self.model.mdp)
        mdp.rewards = mdp.rewards + self.alpha * slopes.numpy()[:, None]
        return mdp

    def _automatic_alpha(self) -> float:
        # Near γ = 1 a detour costs little, and α must be smaller still not to prefer one.
        scale = self.model.reward_scale * min(1, 100 * (1 - self.model.gamma))
        if self.objective.follows_flow:
            return scale * ALPHA_FOR_OCCUPANCY_RATIOS / int(self.model.seen.sum())
        return scale * ALPHA_FOR_POLICY_RATIOS

    def program(self) -> dict[str, Any]:
        """The objective as arguments of `solve`."""
        objective, model = self.objective, self.model
        program = {"mdp": self._mdp, "gamma": model.gamma, "divergence": objective.divergence}
        program |= {"alpha": self.alpha, "reference": model.frequencies}
        if self.entropy:
            program["entropy"] = self.entropy
        if objective.budgets:
            program |= {"costs": model.costs, "budget": objective.budgets}
        return program

    @property
    def expected_costs(self) -> np.ndarray:
        return np.zeros(len(self.objective.budgets)) if self.solution is None else self.solution.costs

    @property
    def shadow_prices(self) -> np.ndarray:
        return np.zeros(len(self.objective.budgets)) if self.solution is None else self.solution.shadow_prices

    def adopt(self, solution: Solution) -> None:
        """Take a solution of `program()` as the result."""
        self.solution, self.finished = solution, True

    def _estimate(self, through_successors: bool = False) -> tuple[Estimates, Tensor]:
        """The estimates on every pair, and their Bellman errors B - X."""
        values, baselines = self._dual_variables()
        reached = (values if through_successors else values.detach()).index_select(0, self._successors)
        successor = torch.zeros_like(self._mass).index_add(0, self._pairs, self._discounts * reached)
        start = None if self._start is None else self._start @ values
        estimates = Estimates(
            values[:, None].expand_as(baselines).flatten(), baselines.flatten(), successor, start
        )
        return estimates, (self._rewards + successor - estimates.anchor).detach()

    def losses(self, *, through_successors: bool = True) -> Losses:
        if self._fresh and (self.objective.follows_flow or self.model.undiscounted):
            self._start_from_plain_optimum()
        self._fresh = False
        estimates, errors = self._estimate(through_successors)
        current, successor = dual_losses(
            estimates,
            self._weighting(errors / self.alpha),
            self._mass,
            follows_flow=self.objective.follows_flow,
        )
        return Losses(current, successor, current.new_zeros(()))

    def _start_from_plain_optimum(self) -> None:
        """The problem is stiff for small α or no discount, and its optimum is close to that of α = 0."""
        mdp, gamma = self._mdp, self.model.gamma
        backups = mdp.action_values(solve(mdp, gamma, reference=self.model.frequencies).values, gamma)
        self._tables["variable"] = torch.from_numpy(self._from_backups(backups)).requires_grad_()

    def gradients(self, loss: Tensor, *, retain_graph: bool = False) -> Sequence[Tensor]:
        variable = self._tables["variable"]
        if not loss.requires_grad:
            return [torch.zeros_like(variable)]
        return torch.autograd.grad(loss, variable, retain_graph=retain_graph)

    @torch.no_grad()
    def apply(self, gradients: Sequence[Tensor]) -> None:
        variable, step, last = (self._tables[name] for name in ("variable", "step", "direction"))
        direction = gradients[0].sign()
        agreement = direction * last
        step.mul_(1 + 0.2 * (agreement > 0) - 0.5 * (agreement < 0))
        step.clamp_(TOLERANCE * self.alpha / 100, max(self.model.reward_scale, self.alpha))
        last.copy_(direction * (agreement >= 0))  # after overshooting, an entry waits one update
        variable.addcmul_(step, last, value=-1)
        self.finished = bool((step * direction.abs()).max() < TOLERANCE * self.alpha)

    @torch.no_grad()
    def _result(self) -> tuple[np.ndarray, np.ndarray]:
        """π ∝ d^O·w, and V."""
        if self.solution is not None:
            return self.solution.policy, self.solution.values
        estimates, errors = self._estimate()
        y = (errors / self.alpha).view_as(self._seen).where(self._seen, -torch.inf)
        y -= (y.amax(1, keepdim=True) - self._weighting.highest).clamp(min=0)  # the cap must not make ties
        occupancy = (self._mass.view_as(y) * self._weighting(y)).numpy()
        values = estimates.value.view_as(y)[:, 0].numpy().copy()
        empty = occupancy.sum(axis=1) < NEGLIGIBLE_RATIO * self.model.frequencies.sum(axis=1)
        if empty.any():
            occupancy[empty], values[empty] = self._backed_up(values, empty)
        return occupancy / occupancy.sum(axis=1, keepdims=True), values

    def _backed_up(self, values: np.ndarray, empty: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The best policy and values on the `empty` states, where the objective leaves V free."""
        mdp, gamma = self._mdp, self.model.gamma
        rewards = np.where(self.model.seen, mdp.action_values(values * ~empty, gamma), -np.inf)[empty]
        within = mdp.transitions[empty.repeat(mdp.n_actions)][:, empty]
        filled, policy, _ = optimise(within, rewards, gamma, ends=True)
        return policy, filled

    def publish(self) -> None:
        """Write the result into the policy. In states without data, it follows the data's overall choices."""
        table, values = self._result()
        table = self.model.untied(table)
        if self.model.undiscounted and not self.objective.budgets:
            table = self.model.leaving_loops(table)
        self.policy.table[:] = self.model.visits.sum(axis=0) / self.model.visits.sum()
        self.policy.table[self._states] = table
        self.policy.state_values[:] = min(self.model.dead_end_value, values.min())
        self.policy.state_values[self._states] = values

    @torch.no_grad()
    def metrics(self) -> dict[str, float]:
        metrics = {"train/alpha": self.alpha} | {
            f"coverage/{name}": share for name, share in self.model.coverage.items()
        }
        if self.solution is None:
            errors = self._estimate()[1]
            weights = self._weighting(errors / self.alpha)
        else:
            backups = self._mdp.action_values(self.solution.values, self.model.gamma)
            errors = torch.from_numpy(backups - self.solution.values[:, None]).flatten()
            weights = torch.from_numpy(self.solution.occupancy).flatten() / self._mass.clamp(min=1e-300)
            metrics["train/gap"] = self.solution.gap
            metrics |= budget_metrics(self.solution.costs.tolist(), self.shadow_prices.tolist())
        mass = self._mass / self._mass.sum()
        metrics["train/bellman_error"] = float((mass @ errors**2).sqrt())
        return metrics | weights_spread(weights, mass, self.objective.divergence)

    def state_dict(self) -> dict[str, Any]:
        solution = self.solution and {name: getattr(self.solution, name) for name in SOLUTION_FIELDS}
        progress = {"fresh": self._fresh, "finished": self.finished, "solution": solution}
        return {"tables": self._tables, "objective": self._fingerprint(), **progress}

    def _fingerprint(self) -> list[Any]:
        """Tells whether a saved result answers this objective, since `load` can replace settings."""
        objective = self.objective
        shape = objective.divergence.penalty(torch.tensor([0.5, 3.0], dtype=torch.float64))
        numbers = [objective.gamma, self.alpha, self.entropy, *objective.budgets, *shape.tolist()]
        if len(self._states):
            numbers += [self.model.frequencies.sum(), np.abs(self._mdp.rewards[self.model.seen]).sum()]
        return [objective.follows_flow, objective.telescope, *(f"{number:.9g}" for number in numbers)]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call it after `fit`, on the model that `state` was learned from."""
        for name, table in self._tables.items():
            table.detach().copy_(state["tables"][name])
        if state["objective"] != self._fingerprint():
            self._tables["step"].clamp_(min=self.alpha)
            return
        self._fresh, self.finished = state["fresh"], state["finished"]
        self.solution = state["solution"] and Solution(*(state["solution"][name] for name in SOLUTION_FIELDS))


class DualVTables(TableProblem):
    def _shape(self, n_states: int) -> tuple[int, ...]:
        return (n_states,)

    def _from_backups(self, backups: np.ndarray) -> np.ndarray:
        return backups.max(axis=1, where=self.model.seen, initial=-np.inf)

    def _dual_variables(self) -> tuple[Tensor, Tensor]:
        values = self._tables["variable"]
        return values, values[:, None].expand_as(self._seen)


class DualQTables(TableProblem):
    """max over π, min over Q. Q answers π's proximal step, which keeps the two from circling."""

    _table_names = (*TableProblem._table_names, "log_policy")

    def _shape(self, n_states: int) -> tuple[int, ...]:
        return (n_states, self.policy.n_actions)

    def _from_backups(self, backups: np.ndarray) -> np.ndarray:
        return backups

    def _improved_log_policy(self) -> Tensor:
        """The π that maximises E_π[Q - λ log π] - α·KL(π ‖ the last π), over the actions seen."""
        logits = (self._tables["variable"].detach() + self.alpha * self._tables["log_policy"]) / (
            self.alpha + self.entropy
        )
        return logits.where(self._seen, -1e300).log_softmax(1)

    def _dual_variables(self) -> tuple[Tensor, Tensor]:
        action_values, self._log_policy = self._tables["variable"], self._improved_log_policy()
        return soft_value(action_values, self._log_policy, self.entropy), action_values

    def apply(self, gradients: Sequence[Tensor]) -> None:
        super().apply(gradients)
        self._tables["log_policy"].lerp_(self._log_policy.clamp(min=LOWEST_LOG_PROBABILITY), POLICY_RATE)
