import random
import tempfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from dualrl_agents import ILQ, DualQ, DualV
from dualrl_agents.environments import SingleEnv
from dualrl_plugins import Dataset, available
from dualrl_plugins.core.checks import DivergenceError

AGENTS = [DualV, DualQ, ILQ]
KINDS = ["table", "tuple table", "tuple", "discrete", "continuous", "image", "dict"]
VARIANTS = [
    *({"divergence": name} for name in available("divergence")),
    *({"solver": name} for name in ("full_gradient", "orthogonal")),
    *({"extraction": name} for name in ("cloning", "reverse_kl")),
]


def acts_in_its_space(agent):
    observation = agent.observation_space.sample()
    actions = [agent.predict(observation, deterministic=mode)[0] for mode in (True, False)]
    return all(map(agent.action_space.contains, actions)) and np.isfinite(agent.values(observation))


@pytest.mark.parametrize("cls", AGENTS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_policy_learns_offline_and_then_online(tiny_agent, cls, kind):
    agent = tiny_agent(cls, kind).learn(3)
    monitor = agent.env.envs[0]
    assert monitor.total_steps == 0 and acts_in_its_space(agent)
    agent.online = True
    agent.learn(13, reset_num_timesteps=False)
    assert (monitor.total_steps, agent.num_timesteps) == (13, 16) and acts_in_its_space(agent)


@pytest.mark.parametrize("cls", AGENTS)
@pytest.mark.parametrize("kind", ["discrete", "continuous"])
def test_every_variant_trains_networks(tiny_agent, same_policy, cls, kind):
    for settings in VARIANTS:
        if cls is ILQ and "extraction" in settings:
            continue
        agent = tiny_agent(cls, kind, **settings).learn(4)
        untrained = tiny_agent(cls, kind, dataset=agent.dataset, **settings)
        untrained.policy.scaler = agent.policy.scaler
        assert acts_in_its_space(agent) and not same_policy(agent, untrained), settings


@pytest.mark.parametrize("cls", [DualV, DualQ])
@pytest.mark.parametrize("continuous", [False, True])
def test_networks_find_the_rewarded_action(cls, continuous):
    rng = np.random.default_rng(0)
    signs = rng.choice([-1.0, 1.0], (500, 1))
    actions = rng.uniform(-1, 1, (500, 1)) if continuous else rng.integers(2, size=500)
    rewards = signs[:, 0] * (actions[:, 0] if continuous else 2 * actions - 1)
    data = Dataset(signs, actions, rewards, signs, np.ones(500, bool))
    settings = {"batch_size": 64, "learning_rate": 0.01, "policy_kwargs": {"net_arch": [16]}, "seed": 0}
    agent = cls("MlpPolicy", dataset=data, gamma=0.5, **settings).learn(200)
    left, right = agent.predict([[-1.0], [1.0]], deterministic=True)[0].ravel()
    assert right - left >= 1


def test_dual_v_sees_a_small_difference_between_correlated_observations():
    rng = np.random.default_rng(0)
    shared, difference = rng.standard_normal((2, 2000))
    observations, actions = np.stack([shared, shared + 0.02 * difference], 1), rng.integers(2, size=2000)
    best = difference > 0
    data = Dataset(observations, actions, 1.0 * (actions == best), observations, np.ones(2000, bool))
    agent = DualV("MlpPolicy", dataset=data, seed=0).learn(400)
    assert (agent.predict(observations, deterministic=True)[0] == best).mean() > 0.9


def test_imitation_does_not_learn_a_few_slips_by_heart():
    rng = np.random.default_rng(0)
    observations, slips = rng.standard_normal((500, 3)), rng.random(500) < 0.2
    data = Dataset(observations, ((observations[:, 0] > 0) ^ slips).astype(int))
    agent = ILQ("MlpPolicy", dataset=data, learning_rate=0.01, seed=0).learn(1500)
    fresh = rng.standard_normal((2000, 3))
    assert (agent.predict(fresh, deterministic=True)[0] == (fresh[:, 0] > 0)).mean() > 0.92


@pytest.mark.parametrize("kind", ["tuple table", "discrete", "dict"])
def test_vector_envs_keep_their_episodes_apart(tiny_agent, noise_env, kind):
    envs = DummyVecEnv([lambda: noise_env(kind)[1]] * 3)
    agent = tiny_agent(DualQ, kind, env=envs, dataset=None).learn(30)
    assert agent.replay.collected().terminations.tolist() == ([False] * 12 + [True] * 3) * 2
    assert acts_in_its_space(agent)


@pytest.mark.parametrize("kind", ["table", "tuple", "dict"])
def test_the_single_env_steps_as_dummy_vec_env_does(noise_env, kind):
    ours, theirs = SingleEnv(noise_env(kind)[1]), DummyVecEnv([lambda: noise_env(kind)[1]])
    ours.seed(1), theirs.seed(1)
    np.testing.assert_equal(ours.reset(), theirs.reset())
    actions = np.array([ours.action_space.sample()])
    for step, expected in [(ours.step(actions), theirs.step(actions)) for _ in range(7)]:
        step[3][0].pop("episode", None)
        np.testing.assert_equal(step, expected)


def test_a_time_out_keeps_its_last_observation_and_is_no_termination():
    class Counter(gym.Env):
        observation_space, action_space, count = gym.spaces.Box(0, 9), gym.spaces.Discrete(2), None

        def reset(self, **_):
            self.count = np.zeros(1, np.float32) if self.count is None else self.count
            self.count[:] = 0
            return self.count, {}

        def step(self, action):
            self.count += 1
            return self.count, 0.0, False, bool(self.count == 2), {}

    rows = DualV("MlpPolicy", Counter()).learn(4).replay.collected()
    assert rows.observations.ravel().tolist() == [0, 1, 0, 1]
    assert rows.next_observations.ravel().tolist() == [1, 2, 1, 2]
    assert rows.truncations.tolist() == [False, True] * 2 and not rows.terminations.any()


@pytest.mark.parametrize("kind", ["table", "continuous"])
@pytest.mark.parametrize("settings", [{"dataset": None}, {"env": None}])
def test_stable_baselines_tools_work(tiny_agent, noise_env, tmp_path, capsys, kind, settings):
    agent, env = tiny_agent(DualV, kind, **settings), Monitor(noise_env(kind)[1])
    evaluation = EvalCallback(env, n_eval_episodes=1, eval_freq=10, log_path=tmp_path, verbose=0)
    agent.learn(20, [evaluation, CheckpointCallback(10, tmp_path)], progress_bar=True)
    assert evaluation.evaluations_timesteps == [10, 20] and "20/20" in capsys.readouterr().out
    assert DualV.load(tmp_path / "rl_model_10_steps.zip").num_timesteps == 10
    assert evaluate_policy(agent, env, 2, return_episode_rewards=True)[1] == [5, 5]


@pytest.mark.parametrize("kind", ["table", "continuous"])
@pytest.mark.parametrize("settings", [{}, {"dataset": None}])
def test_the_seed_fixes_the_model(tiny_agent, same_policy, kind, settings):
    one, two, other = (tiny_agent(DualQ, kind, seed=seed, **settings).learn(30) for seed in (1, 1, 2))
    assert same_policy(one, two)
    assert same_policy(one, other) == (kind == "table" and not settings)


def test_set_random_seed_fixes_sampled_actions(tiny_agent):
    agent, draws = tiny_agent(DualV, "discrete"), []
    for seed in (3, 3, 4):
        agent.set_random_seed(seed)
        draws.append(agent.predict(np.zeros((40, 3)))[0].tolist())
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize("cls", [DualV, DualQ])
def test_the_units_of_rewards_and_observations_do_not_matter(tiny_agent, cls):
    agent = tiny_agent(cls, "continuous", env=None).learn(20)
    data = agent.dataset
    seen, following = (50 * one.astype(float) + 1000 for one in (data.observations, data.next_observations))
    rescaled = Dataset(
        seen, data.actions, 100 * data.rewards, following, data.terminations, action_space=data.action_space
    )
    other = tiny_agent(cls, "continuous", env=None, dataset=rescaled).learn(20)
    expected = agent.predict(data.observations, deterministic=True)[0]
    np.testing.assert_allclose(other.predict(seen, deterministic=True)[0], expected, atol=1e-3)
    np.testing.assert_allclose(other.values(seen) / 100, agent.values(data.observations), atol=1e-2)


def test_learning_touches_no_global_generator_and_writes_nothing(tiny_agent, tmp_path, monkeypatch):
    def states():
        return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()  # noqa: NPY002

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = states()
    for cls in AGENTS:
        for kind in ("table", "continuous"):
            assert acts_in_its_space(tiny_agent(cls, kind, online=True).learn(15))
    np.testing.assert_equal(states(), before)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("cls", AGENTS)
@pytest.mark.parametrize("kind", ["discrete", "continuous"])
def test_a_diverging_run_keeps_its_last_good_state(tiny_agent, same_policy, cls, kind):
    agent, good = (tiny_agent(cls, kind, learning_rate=1e30) for _ in range(2))
    with pytest.raises(DivergenceError, match="back at update 0"):
        agent.learn(20)
    good.policy.scaler = agent.policy.scaler
    assert same_policy(agent, good) and acts_in_its_space(agent)


@pytest.mark.parametrize("field", ["observation", "reward"])
def test_nan_from_the_env_is_an_error_and_is_not_stored(tiny_agent, noise_env, field):
    class Failing(gym.Wrapper):
        def step(self, action):
            step = list(super().step(action))
            step[field == "reward"] *= np.nan if self.unwrapped.steps == 4 else 1
            return step

    agent = tiny_agent(DualV, "discrete", env=Failing(noise_env("discrete")[1]), dataset=None)
    with pytest.raises(ValueError, match=f"The env returned .* {field}"):
        agent.learn(10)
    assert len(agent.replay) == 3


@pytest.mark.parametrize("kind", ["discrete", "continuous"])
def test_one_observation_gets_the_action_that_it_gets_in_a_batch(tiny_agent, kind):
    agent = tiny_agent(DualV, kind, learning_rate=0.05)
    rows = agent.dataset.observations[:20]
    for _ in range(2):
        alone = [agent.learn(0).predict(row, deterministic=True)[0] for row in rows]
        np.testing.assert_allclose(alone, agent.predict(tuple(rows), deterministic=True)[0], atol=1e-5)
        agent.learn(5)


@pytest.mark.parametrize(
    ("kind", "observation", "cause"),
    [
        ("table", 9, "is not in"),
        ("discrete", [0, np.nan, 0], "NaN"),
        ("discrete", [0, 0], "shape"),
        ("discrete", (np.zeros(3), {}), "observation alone"),
        ("dict", {"x": np.zeros(3)}, "keys"),
    ],
)
def test_predict_refuses_a_bad_observation(tiny_agent, kind, observation, cause):
    with pytest.raises(ValueError, match=cause):
        tiny_agent(DualV, kind).predict(observation, deterministic=True)


def test_networks_share_the_memory_of_their_dataset(tiny_agent):
    agent = tiny_agent(DualV, "continuous").learn(2)
    assert np.shares_memory(agent.replay.data.observations.numpy(), agent.dataset.observations)
