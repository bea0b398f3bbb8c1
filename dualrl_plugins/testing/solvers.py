"""Checks that a dual solver or a planner finds good policies, and keeps its promises."""

import copy
from typing import Any

import numpy as np
import torch

from dualrl_plugins.interfaces.model import Model
from dualrl_plugins.interfaces.planner import Planner
from dualrl_plugins.interfaces.solver import DualSolver
from dualrl_plugins.tabular.mdp import TabularMDP
from dualrl_plugins.tabular.solve import solve
from dualrl_plugins.testing.faults import during, instance_of, require
from dualrl_plugins.testing.problems import GAMMA, SliderDynamics, lake
from dualrl_plugins.testing.trials import (
    Trial,
    accepted,
    check_repeats,
    check_slides_home,
    offline_trials,
    require_same,
)

FEW_UPDATES = 20
NEAR_OPTIMAL = 0.9
ETA = 0.02
GENERATORS = "context.rng and context.generator"


def check_solver(solver: Any, *, timesteps: int = 200) -> None:
    """Check a `DualSolver` under `DualV`, on tables and networks, or a `Planner` under `CDPO`.

    It gets `timesteps` to learn an easy task.
    """
    solver = instance_of("solver", solver, DualSolver, Planner)
    if isinstance(solver, DualSolver):
        for trial in accepted(
            *(offline_trials("dual-v", tabular, solver=solver) for tabular in (True, False))
        ):
            _check_dual_solver(trial, timesteps)
        return
    model = "dirichlet" if solver.tabular else _KnownSlider()
    (trial,) = accepted(offline_trials("cdpo", solver.tabular, solver=solver, model=model))
    if solver.tabular:
        _check_table_updates(trial)
    else:
        _check_network_updates(trial, timesteps)
    _check_resumes(trial)


def _check_dual_solver(trial: Trial, timesteps: int) -> None:
    check_repeats(trial, FEW_UPDATES, "a generator of your own with a fixed seed")
    if trial.policy != "TabularPolicy":
        advice = "The step must descend losses.auxiliary too, which trains the policy."
        check_slides_home(trial.learned(timesteps), trial, advice)
        return
    _require_near_optimal(trial.learned(timesteps).policy.table, "The step must descend losses.current.")
    if trial.settings["solver"].follows_flow:
        found, exact = (
            trial.learned(timesteps, alpha=0.1, **choice).policy for choice in ({}, {"solver": "exact"})
        )
        error = np.abs(found.state_values - exact.state_values)[0] / abs(exact.state_values[0])
        require(
            error < 0.05,
            f"follows_flow is True, but the start state's value is {error:.0%} off the exact solver's. "
            "Descend losses.current and losses.successor in full, or leave follows_flow False.",
        )


def _require_near_optimal(table: np.ndarray, advice: str) -> None:
    _require_policy(table)
    mdp = TabularMDP.from_env(lake())
    share = mdp.expected_return(table, GAMMA) / mdp.expected_return(solve(mdp, GAMMA).policy, GAMMA)
    require(
        share > NEAR_OPTIMAL, f"On a small table, its policy gets {share:.0%} of the best return. {advice}"
    )


def _require_policy(table: np.ndarray) -> None:
    require(
        (table > -1e-9).all() and np.allclose(table.sum(axis=1), 1),
        "Each row of policy.table must be a probability distribution.",
    )


def _check_table_updates(trial: Trial) -> None:
    agent, mdp = trial.build(), TabularMDP.from_env(lake())
    planner, table = agent.planner, agent.policy.table
    q = table.copy()
    with during("referential_update, given a TabularMDP (which MDPBatch.of converts),"):
        planner.referential_update(mdp)
    _require_near_optimal(table, "referential_update must write the best policy into policy.table, in place.")
    table[:] = q
    with during("conservative_update, given a list of TabularMDPs (which MDPBatch.of converts),"):
        planner.conservative_update([mdp, mdp], mdp, ETA)
    _require_policy(table)
    visits = mdp.occupancy(q, GAMMA).sum(axis=1)
    _require_within_bound(np.average(np.abs(table - q).sum(axis=1) / 2, weights=visits), 1.001)
    require(
        mdp.expected_return(table.clip(min=0), GAMMA) > mdp.expected_return(q, GAMMA),
        "conservative_update does not improve on a uniform policy.",
    )


def _require_within_bound(distance: float, slack: float) -> None:
    require(
        distance <= slack * ETA,
        f"conservative_update moves the policy by {distance:.3g} in total variation, past eta = {ETA}.",
    )


class _KnownSlider(Model):
    """Hands out the true dynamics, so that any fault is the planner's."""

    def reference(self, optimistic: bool) -> SliderDynamics:
        return SliderDynamics()

    def sample(self, count: int | None, rng: np.random.Generator) -> SliderDynamics:
        return SliderDynamics()


def _check_network_updates(trial: Trial, timesteps: int) -> None:
    advice = "referential_update must make about context.period updates of context.policy."
    check_slides_home(trial.learned(timesteps, conservative=False), trial, advice)

    cautious = {"referential": False, "eta": ETA, "replan_every": timesteps // 4 + 1}
    # Some planners fit the policy's input scaling, so q is the policy after a first update.
    agent = trial.learned(1, **cautious)
    observations = agent.replay.data.observations

    @torch.no_grad()
    def distribution() -> Any:
        return copy.deepcopy(agent.policy.actor(agent.policy.features(observations)).detach())

    q = distribution()
    with during("conservative_update"):
        agent.planner.conservative_update(SliderDynamics(), SliderDynamics(), ETA)
    policy, actions = distribution(), q.sample(agent.generator)
    distance = (1 - (policy.log_prob(actions) - q.log_prob(actions)).exp()).relu().mean().item()
    require(distance > 0 or agent.planner.acts_with_model, "conservative_update leaves the policy as it was.")
    _require_within_bound(distance, slack=2)  # the data's states stand in for q's


def _check_resumes(trial: Trial) -> None:
    agent = check_repeats(trial, 1, GENERATORS)
    loaded = trial.reloaded(agent)
    with during("Learning on after loading"):
        for each in (agent, loaded):
            each.learn(each.planner.replan_every + 1, reset_num_timesteps=False)
    require_same(
        agent, loaded, "A run that is saved and loaded goes on differently, in {}. Keep more in state_dict."
    )
