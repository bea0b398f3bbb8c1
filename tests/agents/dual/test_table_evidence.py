"""Where a log has no evidence, a table does what the log did."""

import gymnasium as gym
import numpy as np
import pytest

from dualrl_agents import CDPO, PSRL, DualQ, DualV
from dualrl_plugins import Dataset, Dirichlet, TabularMDP, solve

HABITS = np.array([0.6, 0.3, 0.08, 0.02])
SOLVERS = ["exact", "semi_gradient", "full_gradient", "orthogonal"]


def wandering(pay, seed=0, n_states=12, rows=4000):
    """Actions change nothing but the mean reward `pay`."""
    rng = np.random.default_rng(seed)
    states, following = rng.integers(n_states, size=(2, rows))
    actions = rng.choice(4, rows, p=HABITS)
    rewards = np.take(pay, actions) + rng.normal(size=rows)
    log = Dataset(states, actions, rewards, following, rng.random(rows) < 0.2, initial_observations=[0])
    counts = np.bincount(4 * states + actions, minlength=4 * n_states).reshape(-1, 4)
    return log, counts / counts.sum(axis=1, keepdims=True)


@pytest.mark.parametrize("cls", [DualV, DualQ])
@pytest.mark.parametrize("solver", SOLVERS)
def test_pure_noise_leaves_the_logs_policy_and_a_real_gain_is_taken(cls, solver):
    (noise, behaviour), (signal, _) = wandering([0, 0, 0, 0]), wandering([0, 1, 0, 0])
    still, moved = (cls("TabularPolicy", dataset=log, gamma=0.9, solver=solver) for log in (noise, signal))
    np.testing.assert_allclose(still.learn(20).policy.table, behaviour, atol=1e-9)
    assert moved.learn(300).policy.table[:, 1].mean() > 0.9


@pytest.mark.parametrize("divergence", ["chi2", "kl", "soft_chi2", "hellinger", "js"])
def test_rare_actions_are_not_trusted_for_their_luck(divergence):
    rng, chances = np.random.default_rng(0), np.r_[0.7, 0.8, np.full(18, 0.7)]
    states, actions = rng.integers(30, size=30_000), rng.choice(20, 30_000, p=[0.6, 0.328, *[0.004] * 18])
    log = Dataset(
        states, actions, 1.0 * (rng.random(30_000) < chances[actions]), states, np.ones(30_000, bool)
    )
    agent = DualV("TabularPolicy", dataset=log, divergence=divergence).learn(1)
    assert (agent.policy.table @ chances).mean() > 0.79


@pytest.mark.parametrize("cls", [CDPO, PSRL])
def test_model_based_agents_leave_the_logs_favourite_only_on_evidence(cls, tmp_path):
    noise, signal = wandering([0, 0, 0, 0])[0], wandering([0, 1, 0, 0])[0]
    cls("TabularPolicy", dataset=noise, seed=0).save(path := tmp_path / "model.zip")
    assert cls.load(path, dataset=noise).learn(1).policy.table[:, 0].min() > 0.99
    assert cls("TabularPolicy", dataset=signal, seed=0).learn(1).policy.table[:, 1].min() > 0.99
    trusting = cls("TabularPolicy", dataset=noise, model=Dirichlet(pessimism=0), seed=0)
    assert trusting.learn(1).policy.table[:, 0].mean() < 0.6


def test_the_rewards_unit_changes_nothing():
    log, _ = wandering([0, 0.2, 0, 0])
    tables = []
    for unit in (1e-6, 1e6):
        scaled = Dataset(
            log.observations, log.actions, unit * log.rewards, log.next_observations, log.terminations
        )
        tables.append(DualV("TabularPolicy", dataset=scaled).learn(1).policy.table)
    np.testing.assert_allclose(*tables, atol=1e-3)


@pytest.mark.parametrize(
    ("cls", "solver", "divergence"),
    [
        *((DualV, "exact", name) for name in ("chi2", "kl", "hellinger")),
        *((cls, solver, "chi2") for cls in (DualV, DualQ) for solver in ("semi_gradient", "full_gradient")),
    ],
)
def test_a_large_alpha_gives_the_logs_policy_though_episodes_end(cls, solver, divergence):
    rng = np.random.default_rng(0)
    states, actions = rng.integers([3, 2], size=(3000, 2)).T
    log = Dataset(states, actions, 1.0 * actions, (states + 1) % 3, actions == 1, initial_observations=[0])
    shares = np.bincount(states, actions) / np.bincount(states)
    agent = cls("TabularPolicy", dataset=log, gamma=0.9, alpha=100, solver=solver, divergence=divergence)
    np.testing.assert_allclose(agent.learn(600).policy.table[:, 1], shares, atol=0.01)


def test_a_numeric_alpha_is_the_weight_of_the_divergence_from_the_log():
    actions = np.repeat([0, 1, 2], [50, 30, 20])
    log = Dataset(0 * actions, actions, 1.0 * actions, 0 * actions, np.ones(100, bool))
    kl, chi2 = (DualV("TabularPolicy", dataset=log, alpha=2, divergence=f).learn(1) for f in ("kl", "chi2"))
    tilted = np.array([0.5, 0.3, 0.2]) * np.exp(np.arange(3) / 2)
    np.testing.assert_allclose(kl.policy.table[0], tilted / tilted.sum(), atol=1e-5)
    np.testing.assert_allclose(
        chi2.policy.table[0], [0.5, 0.3, 0.2] * (1 + (np.arange(3) - 0.7) / 4), atol=1e-5
    )


def test_a_budget_can_choose_between_actions_that_differ_in_cost_alone():
    log, _ = wandering([0, 0, 0, 0])
    costs = 1.0 * (log.actions == 0)
    log = Dataset(
        log.observations, log.actions, log.rewards, log.next_observations, log.terminations, costs=costs
    )
    agent = DualV("TabularPolicy", dataset=log, budget=0.1).learn(1)
    assert agent.expected_costs[0] <= 0.1 + 1e-6 and agent.policy.table[:, 0].mean() < 0.05


@pytest.mark.parametrize("solver", ["exact", "semi_gradient"])
@pytest.mark.parametrize("slippery", [False, True])
def test_a_huge_penalty_on_a_step_that_is_avoided_changes_nothing(solver, slippery):
    env = gym.make("FrozenLake-v1", is_slippery=slippery)
    log, mdp = Dataset.uniform(env, 40_000), TabularMDP.from_env(env)
    rewards = np.where((log.observations == 1) & (log.next_observations == 5), -1e9, log.rewards)
    log = Dataset(log.observations, log.actions, rewards, log.next_observations, log.terminations)
    table = DualV("TabularPolicy", env, dataset=log, solver=solver).learn(600).policy.table
    assert mdp.expected_return(table) > 0.9 * mdp.initial @ solve(mdp).values


def test_a_stray_reward_on_the_best_action_changes_nothing():
    log, _ = wandering([0, 1, 0, 0])
    rewards = log.rewards.copy()
    rewards[(log.actions == 1).argmax()] = -9999
    log = Dataset(log.observations, log.actions, rewards, log.next_observations, log.terminations)
    assert DualV("TabularPolicy", dataset=log).learn(1).policy.table[:, 1].min() > 0.95


def test_the_rule_is_saved_and_can_be_turned_off(tmp_path):
    log, behaviour = wandering([0, 0, 0, 0])
    DualV("TabularPolicy", dataset=log, tilt=3).save(path := tmp_path / "model.zip")
    agent = DualV.load(path, dataset=log).learn(1)
    assert (agent.config["standard_errors"], agent.config["tilt"]) == (2, 3)
    np.testing.assert_allclose(agent.policy.table, behaviour, atol=1e-9)
    assert DualV.load(path, dataset=log, standard_errors=0).learn(1).policy.table.max(axis=1).mean() > 0.95
    for settings in ({"alpha": 1, "tilt": 3}, {"standard_errors": 0, "tilt": 3}, {"tilt": -1}):
        with pytest.raises(ValueError, match="tilt"):
            DualV("TabularPolicy", dataset=log, **settings)


def test_action_values_are_the_backups_of_the_values():
    env = gym.make("CliffWalking-v1")
    mdp, agent = TabularMDP.from_env(env), DualV("TabularPolicy", env, dataset=Dataset.uniform(env, 5000))
    states, actions = np.divmod(np.arange(37 * 4), 4)
    truth = mdp.action_values(solve(mdp).values, 0.99)[states, actions]
    np.testing.assert_allclose(agent.learn(1).values(states, actions), truth, atol=0.05)
