"""Masks, MultiDiscrete actions and γ = 1 on tables."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from dualrl_agents import CDPO, ILQ, DualQ, DualV
from dualrl_plugins import Dataset, TabularMDP, solve


class Dials(gym.Env):
    """Pays 1 for each of two dials that is set to match the state."""

    observation_space, action_space = spaces.Discrete(3), spaces.MultiDiscrete([2, 3], start=[1, -1])
    BEST = np.array([[1, -1], [2, 0], [1, 1]])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(3))
        return self.state, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.state, float((action == self.BEST[self.state]).sum()), True, False, {}


@pytest.mark.parametrize(("cls", "online"), [(DualV, False), (DualQ, True), (CDPO, False)])
def test_each_combination_of_a_multi_discrete_is_a_column(cls, online, tmp_path):
    log = None if online else Dataset.collect(Dials(), n_steps=300)
    cls("TabularPolicy", Dials(), dataset=log, seed=0).learn(150 if online else 1).save(tmp_path / "m")
    agent = cls.load(tmp_path / "m")
    np.testing.assert_equal(agent.predict(np.arange(3), deterministic=True)[0], Dials.BEST)
    np.testing.assert_equal(agent.policy(torch.arange(3)).numpy(), Dials.BEST)


class Locked(gym.Wrapper):
    """The lake, where stepping into a wall or a hole is barred."""

    def action_masks(self):
        state, moves = self.unwrapped.s, self.unwrapped.P[self.unwrapped.s].values()
        return [after != state and paid == ends for ((_, after, paid, ends),) in moves]

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


def test_exploring_keeps_to_the_masks_and_does_not_wait_for_barred_actions():
    env = Locked(gym.make("FrozenLake8x8-v1", is_slippery=False))
    agent = DualV("TabularPolicy", env, seed=0).learn(300)
    steps = [(state, *move[0]) for state, moves in env.unwrapped.P.items() for move in moves.values()]
    n_allowed = sum(after != state and paid == ends for state, _, after, paid, ends in steps)
    assert agent.coverage["state_actions"] == n_allowed / 256
    assert TabularMDP.from_env(env).expected_return(agent.policy.table) == pytest.approx(0.99**13, abs=1e-3)


def test_imitation_takes_multi_discrete_actions():
    agent = ILQ("TabularPolicy", dataset=Dataset.collect(Dials(), lambda state: Dials.BEST[state], 30)).learn(
        1
    )
    np.testing.assert_equal(agent.predict(np.arange(3), deterministic=True)[0], Dials.BEST)


def test_where_the_best_action_is_barred_the_next_best_is_taken(tmp_path):
    agent = DualV("TabularPolicy", dataset=Dataset.collect(Dials(), n_steps=300), alpha=0).learn(1)
    agent.save(tmp_path / "m")
    masks = np.array(
        [[0, 1, 1, 1, 1], [1, 0, 1, 1, 1], [0, 1, 1, 1, 1]], bool
    )  # each state's best first dial
    for policy in (agent.policy, DualV.load(tmp_path / "m").policy):
        chosen = policy.act(np.arange(3), np.random.default_rng(0), masks)
        np.testing.assert_equal(chosen, [[2, -1], [1, 0], [2, 1]])


@pytest.mark.parametrize("solver", ["exact", "semi_gradient"])
@pytest.mark.parametrize(
    ("env_id", "slippery"), [("FrozenLake-v1", False), ("FrozenLake-v1", True), ("CliffWalking-v1", False)]
)
def test_without_a_discount_values_are_totals_and_the_policy_arrives(env_id, slippery, solver):
    env = gym.make(env_id, is_slippery=slippery)
    mdp = TabularMDP.from_env(env)
    agent = DualV("TabularPolicy", env, dataset=Dataset.uniform(env, 100_000), gamma=1, solver=solver).learn(
        1000
    )
    best, start = solve(mdp, gamma=1).objective, mdp.initial.argmax()
    assert mdp.expected_return(np.eye(4)[agent.policy.table.argmax(axis=1)], 1) == pytest.approx(
        best, rel=0.03
    )
    assert agent.values(start) == pytest.approx(best, rel=0.05)


def test_without_a_discount_a_log_must_end_and_so_must_its_best_policy():
    with pytest.raises(ValueError, match="from state 0 the log's policy goes on for ever"):
        DualV("TabularPolicy", dataset=Dataset([0, 1], [0, 0], [1.0, 1.0], [1, 0], [False, False]), gamma=1)
    paying_loop = Dataset([0, 0], [0, 1], [1.0, 1.0], [0, 0], [False, True])
    with pytest.raises(ValueError, match="the best policy in the log's counts goes on"):
        DualV("TabularPolicy", dataset=paying_loop, gamma=1).learn(1)


def test_a_table_learns_online_without_a_discount():
    env = gym.make("CliffWalking-v1")
    agent = DualV("TabularPolicy", env, gamma=1, seed=0).learn(1500)
    assert TabularMDP.from_env(env).expected_return(agent.policy.table, 1) == pytest.approx(-13, abs=0.1)
