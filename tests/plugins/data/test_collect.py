from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize, VecTransposeImage

from dualrl_plugins import Dataset, TabularMDP

WRAPPINGS = {
    "single": lambda make: make(),
    "sb3": lambda make: DummyVecEnv([make] * 3),
    "sb3 normalised": lambda make: VecNormalize(DummyVecEnv([make] * 3), norm_obs_keys=["count"]),
    **{
        mode.name: lambda make, mode=mode: SyncVectorEnv([make] * 3, autoreset_mode=mode)
        for mode in AutoresetMode
    },
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_every_kind_of_env_gives_true_transitions(wrapping, make_counter):
    data = Dataset.collect(WRAPPINGS[wrapping](make_counter), n_steps=100)
    before, after = data.observations["count"][:, 0], data.next_observations["count"][:, 0]
    assert len(data) == 100
    np.testing.assert_allclose(after, before + 1, atol=1e-4)
    np.testing.assert_array_equal(data.costs, before + 1)
    np.testing.assert_array_equal(data.rewards, data.actions)
    np.testing.assert_array_equal(data.terminations, data.actions == 2)
    assert (data.truncations | data.terminations)[before == 2].all()
    assert data.n_episodes == (before == 0).sum()
    assert not data.initial_observations["count"].any()


@pytest.mark.parametrize("wrapping", ["single", "sb3", "NEXT_STEP"])
def test_a_function_sees_one_observation_at_a_time(wrapping):
    env = WRAPPINGS[wrapping](lambda: gym.make("CartPole-v1"))
    data = Dataset.collect(env, lambda observation: int(observation[2] > 0), 100)
    np.testing.assert_array_equal(data.actions, data.observations[:, 2] > 0)


@pytest.mark.parametrize("n_envs", [None, 2])
def test_a_model_acts(n_envs):
    env = make_vec_env("FrozenLake-v1", n_envs) if n_envs else gym.make("FrozenLake-v1")
    model = DQN("MlpPolicy", env, buffer_size=1, seed=0)
    data = Dataset.collect(env, model, 30, deterministic=True)
    np.testing.assert_array_equal(data.actions, model.predict(data.observations, deterministic=True)[0])


@pytest.mark.parametrize("env_id", ["Blackjack-v1", "Pendulum-v1", "dualrl/NChain-v0"])
@pytest.mark.parametrize("vector", [False, True])
def test_the_seed_fixes_the_data(env_id, vector, assert_same):
    def collect(seed):
        return Dataset.collect(gym.make_vec(f"dualrl_envs:{env_id}", 2) if vector else env_id, None, 50, seed)

    assert_same(collect(1), collect(1))
    assert (collect(1).actions != collect(2).actions).any()


def test_continuous_actions_are_clipped_to_the_space():
    assert Dataset.collect("Pendulum-v1", lambda _: 5.0, 2).actions.tolist() == [[2], [2]]


def test_progress_bar_shows_only_when_asked(capsys):
    Dataset.collect("CartPole-v1", n_steps=10)
    assert not capsys.readouterr().err
    Dataset.collect("CartPole-v1", n_steps=10, progress_bar=True)
    assert "10/10" in capsys.readouterr().err


def test_images_follow_the_channel_order_of_the_env(make_counter):
    data = Dataset.collect(make_counter(), n_steps=5)
    moved = data.for_env(VecTransposeImage(DummyVecEnv([make_counter])))
    np.testing.assert_array_equal(moved.observations["image"][:, 0], data.observations["image"][..., 0])
    np.testing.assert_array_equal(
        moved.for_env(make_counter()).observations["image"], data.observations["image"]
    )


def test_uniform_draws_real_outcomes():
    env = gym.make("FrozenLake-v1")
    data = Dataset.uniform(env, 5000)
    rows = zip(
        data.observations, data.actions, data.next_observations, data.rewards, data.terminations, strict=True
    )
    for state, action, *outcome in rows:
        assert tuple(outcome) in [listed[1:] for listed in env.unwrapped.P[state][action]]
    assert set(data.rewards) == {0, 1}
    assert set(data.start_observations()) == {0}


@pytest.mark.parametrize("only_mdp", [False, True])
def test_uniform_matches_the_model(only_mdp):
    env = gym.make("FrozenLake-v1")
    mdp = TabularMDP.from_env(env)
    data = Dataset.uniform(SimpleNamespace(mdp=mdp) if only_mdp else env, 200_000)
    pairs, counts = data.observations * 4 + data.actions, np.zeros((64, 16))
    np.add.at(counts, (pairs, data.next_observations), ~data.terminations)
    np.testing.assert_allclose(counts / np.bincount(pairs)[:, None], mdp.transitions.toarray(), atol=0.04)


def test_replay_buffer_actions_come_back_in_the_envs_units():
    taken = []
    env = gym.wrappers.TransformAction(
        gym.make("Pendulum-v1", max_episode_steps=5), lambda action: taken.append(action) or action, None
    )
    model = SAC("MlpPolicy", env, buffer_size=12, policy_kwargs={"net_arch": [2]}, seed=0).learn(20)
    data = Dataset.from_replay_buffer(model.replay_buffer)
    np.testing.assert_allclose(data.actions, taken[-12:], atol=1e-6)
    assert data.episode_lengths().tolist() == [2, 5, 5]
    assert not data.terminations.any()
    assert len(data.initial_observations) == 2


def test_wrapped_dict_buffer_of_several_envs(make_counter):
    model = DQN("MultiInputPolicy", DummyVecEnv([make_counter] * 3), buffer_size=30, seed=0).learn(48)
    data = Dataset.from_replay_buffer(model.replay_buffer)
    assert len(data) == 30
    np.testing.assert_array_equal(data.next_observations["count"], data.observations["count"] + 1)
    np.testing.assert_array_equal(data.terminations, data.actions == 2)
    np.testing.assert_array_equal(data.episode_ends, np.flatnonzero(data.terminations | data.truncations))


@pytest.mark.filterwarnings("ignore::dualrl_plugins.data.dataset.DataWarning")
@pytest.mark.parametrize("shared_memory", [False, True])
def test_buffer_that_keeps_no_time_outs_needs_the_env(shared_memory):
    env = gym.make("FrozenLake-v1", max_episode_steps=4)
    buffer = ReplayBuffer(
        10,
        env.observation_space,
        env.action_space,
        optimize_memory_usage=shared_memory,
        handle_timeout_termination=False,
    )
    for step in [0, 1, 2, 3] * 3:
        buffer.add(*map(np.array, ([step], [step + 1], [0], [0], [step == 3])), [{}])
    assert Dataset.from_replay_buffer(buffer).ambiguous
    data = Dataset.from_replay_buffer(buffer, env)
    assert not data.terminations.any()
    np.testing.assert_array_equal(data.next_observations, data.observations + 1)
    assert len(data) + data.dropped_rows == 10 - shared_memory


def test_frames_stacked_over_a_normaliser_are_kept_raw(assert_same):
    def collect(wrap):
        return Dataset.collect(VecFrameStack(wrap(make_vec_env("CartPole-v1", 2)), 2), n_steps=100)

    assert_same(collect(VecNormalize), collect(lambda env: env))
