import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from stable_baselines3 import DQN, PPO

from dualrl_agents import DualV
from dualrl_plugins import Dataset, TabularMDP, estimate_gain, estimate_return, solve
from dualrl_plugins.evaluation.fingerprints import imprint, seen_share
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
    data = Dataset.collect("Blackjack-v1", n_steps=5000)
    estimate = estimate_return(np.full((32 * 11 * 2, 2), 0.5), data, 0.999)
    assert estimate.value == pytest.approx(data.episode_returns().mean(), abs=0.04)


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


def lottery(seed, size=400):
    """Twenty states and five actions, all of which win half the time."""
    rng = np.random.default_rng(seed)
    spaces = {"observation_space": gym.spaces.Discrete(20), "action_space": gym.spaces.Discrete(5)}
    draws = rng.integers(20, size=size), rng.integers(5, size=size), rng.random(size)
    return Dataset(*draws, terminations=np.ones(size, bool), **spaces)


class Greedy:
    """Takes the action with the best mean reward in its data, however thin."""

    num_timesteps = 1

    def __init__(self, dataset):
        self.dataset, sums, counts = dataset, np.zeros((20, 5)), np.full((20, 5), 1e-9)
        np.add.at(sums, (dataset.observations, dataset.actions), dataset.rewards)
        np.add.at(counts, (dataset.observations, dataset.actions), 1)
        self.imprints, self.best = [imprint(dataset)], (sums / counts).argmax(1)

    def predict(self, observations, deterministic):
        return self.best[observations], None

    def retrained(self, dataset):
        return Greedy(dataset)


def test_luck_in_an_agents_own_rows_is_taken_off():
    logs = [lottery(seed, 2000) for seed in range(8)]
    naive = [estimate_gain(Greedy(data).best.__getitem__, data) for data in logs]
    assert all(gain.verdict == "better" for gain in naive)
    corrected = [estimate_gain(Greedy(data), data) for data in logs]
    assert all(gain.verdict == "unclear" for gain in corrected)
    assert abs(np.mean([gain.value for gain in corrected])) < np.mean([gain.value for gain in naive]) / 2


def test_an_agent_is_cross_fitted_on_its_own_rows_alone(monkeypatch, tmp_path):
    train, held_out = lottery(0).split(0.5)
    agent, sizes, retrained = DualV("TabularPolicy", dataset=train).learn(1), [], DualV.retrained
    monkeypatch.setattr(
        DualV, "retrained", lambda self, data: sizes.append(len(data)) or retrained(self, data)
    )
    agent.estimate_return(held_out)
    assert not sizes
    agent.estimate_return()
    agent.save(tmp_path / "agent.zip")
    DualV.load(tmp_path / "agent.zip").estimate_return(train)
    assert sizes == [100] * 4


def test_shared_episodes_are_told_from_those_that_match_by_chance():
    whole = Dataset.collect("Taxi-v4", n_steps=4000)
    part, rest = whole.split(0.25)
    assert [seen_share(data, imprint(part)) for data in (whole, part, rest)] == [0.25, 1, 0]
    part, rest = Dataset.collect(LAKE, n_steps=20_000).split(0.5)
    assert seen_share(rest, imprint(part)) == 0


def test_the_gain_is_paired_and_holds_the_truth():
    uniform = np.full((16, 4), 0.25)
    data = Dataset.collect(LAKE, n_steps=20_000)
    usual = MDP.expected_return(uniform, 0.99)
    gain = estimate_gain(BEST, data)
    assert gain.verdict == "better" and gain.low < MDP.expected_return(BEST, 0.99) - usual < gain.high
    assert gain.baseline == pytest.approx(usual, rel=0.3)
    same, alone = estimate_gain(uniform, data), estimate_return(uniform, data)
    assert same.verdict == "unclear" and same.high - same.low < (alone.high - alone.low) / 2


def test_functions_are_valued_as_their_tables(log):
    rng, actions = np.random.default_rng(0), BEST.argmax(1)
    assert estimate_return(actions.__getitem__, log) == estimate_return(np.eye(4)[actions], log)
    drawn = estimate_return(lambda states: rng.integers(4, size=len(states)), log)
    assert drawn.value == pytest.approx(estimate_return(np.full((16, 4), 0.25), log).value, rel=0.05)
    assert estimate_return(lambda states: states * 0 + 7, log).coverage == 0


def test_no_discount_gives_the_chance_of_the_goal(log):
    estimate = estimate_return(np.eye(4)[BEST.argmax(1)], log, 1)
    assert estimate.low < 14 / 17 < estimate.high < estimate.low + 0.2


def test_the_command(dualrl, log):
    rebuilt(log, initial_observations=None).save("log.npz")
    agent = DualV("TabularPolicy", dataset=Dataset.uniform(LAKE, 5000, seed=1)).learn(1)
    agent.save("agent.zip")
    assert "start states" in dualrl("evaluate agent.zip --dataset log.npz").err
    printed = dualrl("evaluate agent.zip --dataset log.npz --env FrozenLake-v1").out
    assert f"Estimated return {agent.estimate_return(log).value:.6g} " in " ".join(printed.split())
    assert "deterministic" in printed and "better" in printed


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
        ({}, {"gamma": 1.5}, "gamma"),
        ({}, {"reward_range": (1, 0)}, "reward_range"),
        ({}, {"reward_range": (0, 0.5)}, "reward_range"),
    ],
)
def test_bad_input_is_named(log, changes, options, cause):
    with pytest.raises(ValueError, match=cause):
        estimate_return(**{"policy": BEST, "dataset": rebuilt(log, **changes)} | options)
