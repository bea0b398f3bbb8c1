import gymnasium as gym
import numpy as np
import pytest
from scipy.optimize import brentq

from dualrl_agents import ILQ, DualQ, DualV
from dualrl_plugins import CoverageWarning, Dataset, Divergence, TabularMDP, solve

GAMMA, ALPHA, S, A = 0.8, 0.5, 4, 3
CAR = "dualrl_envs:dualrl/DiscreteMountainCar-v0"
RATIOS = {"chi2": lambda y: np.maximum(1 + y / 2, 0), "kl": np.exp}


class Cubic(Divergence):
    def f(self, x):
        return x**3 / 3 - x + 2 / 3

    def ratio(self, y):
        return (1 + y).clamp(min=0).sqrt()


@pytest.fixture(scope="module")
def small():
    """Random transitions with their MDP and frequencies, counted here by hand."""
    rng = np.random.default_rng(0)
    states, actions, following = rng.integers([S, A, S], size=(300, 3)).T
    rewards, ends = rng.normal(size=(S, A)), rng.random(300) < 0.1
    counts = np.zeros((S, A, S + 1))
    np.add.at(counts, (states, actions, np.where(ends, S, following)), 1)
    chances = counts / counts.sum(2, keepdims=True)
    costs = (rewards > 0)[states, actions] * 1.0
    data = Dataset(states, actions, rewards[states, actions], following, ends, None, costs, np.array([0, 1]))
    mdp = TabularMDP(chances[..., :S], rewards, [0.5, 0.5, 0, 0], chances[..., S])
    return data, mdp, counts.sum(2) / 300


def greedy_return(agent, mdp):
    actions = agent.predict(np.arange(mdp.n_states), deterministic=True)[0]
    return mdp.expected_return(np.eye(mdp.n_actions)[actions])


@pytest.mark.parametrize("cls", [DualV, DualQ])
@pytest.mark.parametrize(
    ("solver", "divergence"),
    [("exact", "js"), *(("full_gradient", one) for one in ("chi2", "kl", "hellinger", Cubic()))],
)
def test_both_agents_reach_the_optimum_of_the_program(small, cls, solver, divergence):
    data, mdp, frequencies = small
    best = solve(mdp, GAMMA, divergence, ALPHA, frequencies)
    settings = {"gamma": GAMMA, "alpha": ALPHA, "solver": solver, "divergence": divergence}
    agent = cls("TabularPolicy", dataset=data, telescope=False, **settings).learn(800)
    np.testing.assert_allclose(agent.action_probabilities(np.arange(S)), best.policy, atol=5e-3)
    np.testing.assert_allclose(agent.values(np.arange(S)), best.values, atol=1e-2)


@pytest.mark.parametrize("divergence", RATIOS)
def test_the_semi_gradient_reaches_regularised_value_iteration(small, divergence):
    data, mdp, frequencies = small
    behaviour, ratio = frequencies / frequencies.sum(1, keepdims=True), RATIOS[divergence]

    def excess(value, shares, backups):
        return shares @ ratio((backups - value) / ALPHA) - 1

    values = np.zeros(S)
    for _ in range(60):
        backups = mdp.action_values(values, GAMMA)
        values = np.array([brentq(excess, -20, 20, row) for row in zip(behaviour, backups, strict=True)])
    settings = {"gamma": GAMMA, "alpha": ALPHA, "solver": "semi_gradient", "divergence": divergence}
    agent = DualV("TabularPolicy", dataset=data, **settings).learn(1000)
    policy = behaviour * ratio((backups - values[:, None]) / ALPHA)
    np.testing.assert_allclose(agent.values(np.arange(S)), values, atol=1e-3)
    np.testing.assert_allclose(agent.action_probabilities(np.arange(S)), policy, atol=1e-3)


@pytest.mark.parametrize(
    ("env_id", "cls", "solver"),
    [
        (CAR, DualV, "exact"),
        ("Taxi-v4", DualQ, "exact"),
        ("FrozenLake8x8-v1", DualV, "exact"),
        ("CliffWalkingSlippery-v1", DualQ, "exact"),
        ("FrozenLake-v1", DualV, "semi_gradient"),
        ("FrozenLake-v1", DualQ, "semi_gradient"),
    ],
)
@pytest.mark.filterwarnings("ignore::dualrl_plugins.CoverageWarning")
def test_defaults_come_close_to_the_optimum(env_id, cls, solver):
    env = gym.make(env_id)
    mdp = TabularMDP.from_env(env)
    agent = cls("TabularPolicy", env, dataset=Dataset.uniform(env, 300_000), solver=solver).learn(1500)
    best = mdp.initial @ solve(mdp).values
    assert greedy_return(agent, mdp) == pytest.approx(best, rel=0.03 if solver == "exact" else 0.05)


@pytest.mark.filterwarnings("ignore::dualrl_plugins.CoverageWarning")
@pytest.mark.parametrize("cls", [DualV, DualQ, ILQ])
def test_the_policy_drives_the_continuous_mountain_car(cls):
    env, real = gym.make(CAR), gym.make("MountainCar-v0")
    expert = solve(env.unwrapped.mdp).policy.argmax(1)
    if cls is ILQ:
        data = Dataset.collect(env, expert.item, 8000).episodes(slice(50))
    else:
        data = Dataset.uniform(env, 300_000)
    agent, steps = cls("TabularPolicy", env, dataset=data).learn(10), 0
    for seed in range(20):
        (observation, _), over = real.reset(seed=seed), False
        while not over:
            action = agent.predict(env.unwrapped.discretize(observation), deterministic=True)[0]
            observation, _, terminated, truncated, _ = real.step(action)
            over, steps = terminated or truncated, steps + 1
    assert steps / 20 <= 110


@pytest.mark.parametrize("cls", [DualV, DualQ])
@pytest.mark.parametrize("solver", ["exact", "semi_gradient", "full_gradient"])
def test_thin_data_gives_a_valid_policy_and_a_report(cls, solver):
    env = gym.make("Taxi-v4")
    with pytest.warns(CoverageWarning, match="start states"):
        agent = cls("TabularPolicy", env, dataset=Dataset.uniform(env, 50), solver=solver).learn(30)
    table = agent.action_probabilities(np.arange(500))
    assert table.min() >= 0 and np.allclose(table.sum(1), 1)
    assert np.isfinite(agent.values(np.arange(500))).all()
    assert agent.coverage["states"] <= 0.1 and agent.coverage["dead_end_steps"] > 0


def test_a_dead_end_does_not_look_better_than_a_costly_way_out():
    data = Dataset([0, 0], [0, 1], [-1.0, -2.0], [1, 0], [False, True], initial_observations=[0])
    with pytest.warns(CoverageWarning):
        agent = DualV("TabularPolicy", dataset=data).learn(1)
    assert agent.predict(0, deterministic=True)[0] == 1


@pytest.mark.parametrize("cls", [DualV, DualQ])
def test_tables_learn_online(cls):
    env = gym.make("FrozenLake-v1", is_slippery=False)
    agent = cls("TabularPolicy", env, seed=0).learn(500)
    assert greedy_return(agent, TabularMDP.from_env(env)) == pytest.approx(0.99**5)


def test_imitation_reads_no_reward_and_finds_its_way_back_to_the_expert():
    env = gym.make("CliffWalking-v1")
    mdp = TabularMDP.from_env(env)
    expert = solve(mdp).policy.argmax(1)
    data = Dataset.collect(env, expert.item, 13)
    blind = Dataset(data.observations, data.actions, None, data.next_observations, data.terminations)
    others = Dataset.uniform(env, 5000)
    agent, other = (ILQ("TabularPolicy", env, dataset=one, supplementary=others) for one in (data, blind))
    np.testing.assert_equal(agent.learn(1).policy.table, other.learn(1).policy.table)
    np.testing.assert_equal(agent.predict(data.observations, deterministic=True)[0], data.actions)
    assert mdp.evaluate(np.eye(4)[agent.policy.table.argmax(1)])[:37].min() > -20


def test_imitations_values_rise_along_the_experts_path_and_its_reward_makes_the_expert_optimal():
    env = gym.make("CliffWalking-v1")
    detour = {36: 0, 24: 0, 12: 0, 11: 2, 23: 2, 35: 2}  # along the top row, and otherwise to the right
    data = Dataset.collect(env, lambda state: detour.get(state, 1), 17)
    agent = ILQ("TabularPolicy", env, dataset=data, supplementary=Dataset.uniform(env, 5000)).learn(1)
    steps_left = (1 - 0.99 ** np.arange(17, 0, -1)) / 0.01
    np.testing.assert_allclose(agent.values(data.observations), -steps_left / 2, atol=1e-3)
    states, actions = np.divmod(np.arange(48 * 4), 4)
    mdp = TabularMDP.from_env(env)
    mdp.rewards = agent.reward(states, actions, states).reshape(48, 4)
    np.testing.assert_equal(solve(mdp).policy.argmax(1)[data.observations], data.actions)


def test_one_unlucky_step_does_not_end_the_search_of_a_chain():
    env = gym.make("dualrl_envs:dualrl/NChain-v0")
    assert DualV("TabularPolicy", env, seed=2).learn(1000).coverage["state_actions"] == 1


def test_a_budget_is_met_at_the_price_that_solve_finds(small, tmp_path):
    data, mdp, frequencies = small
    costs = (mdp.rewards > 0) * 1.0
    best = solve(mdp, GAMMA, "chi2", 0.01, frequencies, costs=costs, budget=2.5)
    settings = {"gamma": GAMMA, "alpha": 0.01, "budget": 2.5, "telescope": False}
    DualV("TabularPolicy", dataset=data, **settings).learn(1).save(tmp_path / "m")
    agent = DualV.load(tmp_path / "m")
    spent = (mdp.occupancy(agent.policy.table, GAMMA) * costs).sum() / (1 - GAMMA)
    assert spent == pytest.approx(2.5, abs=1e-4)
    assert agent.shadow_prices == pytest.approx(best.shadow_prices, rel=1e-3)
    with pytest.raises(ValueError, match="smallest possible budget"):
        DualV("TabularPolicy", dataset=data, gamma=GAMMA, budget=-1).learn(1)


def test_a_budget_that_early_data_cannot_meet_does_not_end_an_online_run():
    class Tolls(gym.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            return *super().step(action)[:4], {"cost": float(self.steps < 60)}

    env = Tolls(gym.make("dualrl_envs:dualrl/NChain-v0", n=3))
    agent = DualV("TabularPolicy", env, gamma=0.9, budget=5, seed=0).learn(300)
    assert agent.expected_costs[0] <= 5 + 1e-6


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"gamma": 1.5}, "gamma"),
        ({"alpha": -1}, "alpha"),
        ({"alpha": 0, "solver": "semi_gradient"}, "exact"),
        ({"solver": "dyna"}, "DualSolver"),
        ({"divergence": "chi"}, "chi2"),
        ({"budget": [1, 2]}, "2 budgets for 1 cost"),
        ({"action_space": gym.spaces.Discrete(2)}, "actions"),
        ({"dataset": None}, "Pass an env"),
        ({"dataset": None, "env": "CartPole-v1"}, "MlpPolicy"),
        ({"dataset": Dataset([0, 1], [0, 1])}, "rewards"),
    ],
)
def test_bad_input_names_its_cause(small, settings, cause):
    with pytest.raises(ValueError, match=cause):
        DualV("TabularPolicy", **{"dataset": small[0]} | settings)


def test_imitation_of_episodes_that_end_has_probabilities_in_unseen_states_too():
    env = gym.make("Taxi-v4")
    best = solve(TabularMDP.from_env(env)).policy.argmax(axis=1)
    expert = Dataset.collect(env, lambda state: best[state], n_steps=40)
    agent = ILQ("TabularPolicy", env, dataset=expert).learn(1)
    np.testing.assert_allclose(agent.action_probabilities(np.arange(500)).sum(axis=1), 1)
