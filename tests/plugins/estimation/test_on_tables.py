import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from stable_baselines3 import DQN, PPO

from dualrl_agents import DualV
from dualrl_plugins import Dataset, TabularMDP, estimate_return, solve
from dualrl_plugins.evaluation.interval import margin

LAKE = gym.make("FrozenLake-v1")
MDP = TabularMDP.from_env(LAKE)
BEST = solve(MDP, 0.99).policy


@pytest.fixture(scope="module")
def log():
    return Dataset.uniform(LAKE, 50_000)


def rebuilt(data, rows=slice(None), **changes):
    names = ("observations", "actions", "rewards", "next_observations", "terminations")
    fields = {name: getattr(data, name)[rows] for name in names}
    return Dataset(**fields | {"initial_observations": data.initial_observations} | changes)


@given(st.integers(0, 10_000), st.floats(0, 0.99))
def test_data_in_exact_proportions_gives_the_exact_return(seed, gamma):
    rng = np.random.default_rng(seed)
    outcomes, rewards = rng.integers(5, size=(4, 2, 3)), rng.normal(size=(4, 2))  # outcome 4 is an end
    policy, chances = rng.dirichlet([1, 1], 4), np.eye(5)[outcomes].mean(axis=2)[..., :4]
    states, actions, _ = np.indices(outcomes.shape).reshape(3, -1)
    following = outcomes.ravel()
    data = Dataset(states, actions, rewards[states, actions], following % 4, following == 4)
    chain = np.einsum("sa,sat->st", policy, chances)
    values = np.linalg.solve(np.eye(4) - gamma * chain, (policy * rewards).sum(axis=1))

    estimate = estimate_return(policy, data, gamma, initial_observations=[0, 0, 3])
    assert estimate.value == pytest.approx(values[[0, 0, 3]].mean(), abs=1e-9)
    assert estimate.low <= estimate.value <= estimate.high and estimate.coverage == 1


def test_margin_meets_the_poisson_and_normal_limits():
    assert stats.poisson.pmf(0, margin(0, 1)) == pytest.approx(0.025)
    assert stats.poisson.cdf(4, 4 + margin(4 * 3**2, 3) / 3) == pytest.approx(0.025)
    assert margin(4, 0) == pytest.approx(2 * 1.96, rel=1e-3) == margin(4, 1e-4)


@pytest.mark.parametrize(
    "name", ["FrozenLake-v1", "CliffWalkingSlippery-v1", "dualrl_envs:dualrl/RiverSwim-v0"]
)
def test_intervals_hold_the_truth_and_narrow(name):
    env = gym.make(name)
    mdp = TabularMDP.from_env(env)
    policy = solve(mdp, 0.99).policy
    truth, widths = mdp.expected_return(policy, 0.99), []
    for size in (300, 3_000, 30_000):
        estimates = [estimate_return(policy, Dataset.uniform(env, size, seed)) for seed in range(10)]
        assert sum(one.low <= truth <= one.high for one in estimates) >= 9
        widths.append(np.median([one.high - one.low for one in estimates]))
    assert widths[0] >= widths[1] > 2 * widths[2]


def test_the_interval_is_little_wider_than_the_spread_of_estimates():
    estimates = [estimate_return(BEST, Dataset.uniform(LAKE, 30_000, seed)) for seed in range(30)]
    spread = np.std([one.value for one in estimates])
    assert 3 * spread < np.mean([one.high - one.low for one in estimates]) < 6 * spread


def test_a_disaster_too_rare_to_be_logged_has_room():
    zeros = np.zeros(200, int)  # each step may end the episode with chance 0.005, and none of these did
    data = Dataset(zeros, zeros, zeros + 1.0, zeros, initial_observations=zeros)
    estimate = estimate_return([[1.0]], data)
    assert estimate.low < 1 / (1 - 0.99 * 0.995) < estimate.high


def test_a_goal_that_the_log_never_found_has_room():
    river = gym.make("dualrl_envs:dualrl/RiverSwim-v0")
    data, upstream = Dataset.collect(river, n_steps=100, seed=1), np.tile([0.0, 1.0], (6, 1))
    assert data.rewards.max() < 0.01
    assert estimate_return(upstream, data).high > TabularMDP.from_env(river).expected_return(upstream, 0.99)


def test_missing_data_widens_the_interval_to_the_bounds(log):
    full = estimate_return(BEST, log)
    holed = estimate_return(BEST, rebuilt(log, log.observations != 13))
    assert full.coverage == 1 and 0.1 < holed.coverage < 0.9
    assert holed.low < full.low < MDP.expected_return(BEST, 0.99) < full.high < holed.high
    blind = rebuilt(log, log.observations != 0)
    estimate = estimate_return(BEST, blind)
    assert (estimate.low, estimate.high, estimate.coverage) == (0, 1, 0)
    estimate = estimate_return(BEST, blind, reward_range=(-2, 3))
    assert (estimate.low, estimate.high) == pytest.approx((-200, 300))


def test_time_outs_bootstrap():
    states = np.zeros(1000, int)
    data = Dataset(states, states, states + 2.0, states, truncations=np.arange(1000) % 5 == 4)
    assert estimate_return([[1.0]], data, 0.9).value == pytest.approx(20)


def test_stable_baselines_models_are_valued_as_their_tables(log):
    ppo, dqn = PPO("MlpPolicy", LAKE, seed=0), DQN("MlpPolicy", LAKE, seed=0, buffer_size=1)
    ppo.policy.action_net.weight.data *= 300
    dqn.exploration_rate = 0.4
    with torch.no_grad():
        sampled = ppo.policy.get_distribution(torch.arange(16)).distribution.probs.numpy()
    likeliest, greedy = (
        np.eye(4)[model.predict(np.arange(16), deterministic=True)[0]] for model in (ppo, dqn)
    )
    for model, deterministic, table in [
        (ppo, None, likeliest),
        (ppo, False, sampled),
        (dqn, None, greedy),
        (dqn, False, 0.6 * greedy + 0.1),
        (sampled, True, likeliest),
    ]:
        estimate = estimate_return(model, log, deterministic=deterministic)
        assert vars(estimate) == pytest.approx(vars(estimate_return(table, log)), abs=1e-6)


def test_tuple_observations():
    data = Dataset.collect("Blackjack-v1", n_steps=20_000)
    estimate = estimate_return(np.full((32 * 11 * 2, 2), 0.5), data, 0.999)
    assert estimate.value == pytest.approx(data.episode_returns().mean(), abs=0.02)


def test_an_agent_uses_its_own_discount_data_and_starts(log):
    class Unsteppable(gym.Wrapper):
        def step(self, action):
            pytest.fail("The env was stepped.")

    startless = rebuilt(log, initial_observations=None)
    agent = DualV("TabularPolicy", Unsteppable(LAKE), dataset=startless, gamma=0.9, seed=0).learn(1)
    truth = MDP.expected_return(agent.action_probabilities(np.arange(16)), 0.9)
    estimate = agent.estimate_return(deterministic=False)
    assert estimate.low < truth < estimate.high < estimate.low + 0.05
    assert agent.estimate_return(log) == estimate_return(agent, log, 0.9)
    with pytest.raises(ValueError, match="start states"):
        DualV("TabularPolicy", dataset=startless).estimate_return()
    with pytest.raises(ValueError, match="needs a Dataset"):
        DualV("TabularPolicy", LAKE).estimate_return()


def test_the_command(dualrl, log):
    rebuilt(log, initial_observations=None).save("log.npz")
    agent = DualV("TabularPolicy", dataset=log).learn(1)
    agent.save("agent.zip")
    assert "start states" in dualrl("evaluate agent.zip --dataset log.npz").err
    printed = dualrl("evaluate agent.zip --dataset log.npz --env FrozenLake-v1").out
    assert (
        f"Estimated return  {agent.estimate_return().value:.6g}\n" in printed and "deterministic" in printed
    )


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"rewards": None}, {}, "needs rewards"),
        ({"next_observations": None, "terminations": None}, {}, "next observations"),
        ({"initial_observations": None}, {}, "start states"),
        ({}, {"initial_observations": [16]}, "initial_observations, row 0"),
        ({}, {"policy": BEST * 2}, "sum to 1"),
        ({}, {"policy": BEST[:8]}, "observations, row"),
        ({"observation_space": LAKE.observation_space}, {"policy": BEST[:8]}, r"shape \(16, 4\)"),
        ({}, {"policy": "agent.zip"}, "a model with `predict`"),
        ({}, {"gamma": 1}, "gamma"),
        ({}, {"reward_range": (1, 0)}, "reward_range"),
        ({}, {"reward_range": (0, 0.5)}, "reward_range"),
    ],
)
def test_bad_input_is_named(log, changes, options, cause):
    with pytest.raises(ValueError, match=cause):
        estimate_return(**{"policy": BEST, "dataset": rebuilt(log, **changes)} | options)
