from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import RepeatAction, RescaleAction, TimeLimit
from stable_baselines3.common.vec_env import DummyVecEnv

from dualrl_plugins import Dataset
from dualrl_plugins.data.dataset import DataWarning
from dualrl_plugins.data.fields import column_range

BOTH = {"observation_space", "action_space"}


@pytest.mark.parametrize("shape", [(), (3,), (2, 5), (2000,)])
@pytest.mark.parametrize("row", [0, 700, 1500])
def test_a_columns_range_sees_every_row(shape, row):
    array = np.random.default_rng(0).random((1501, *shape))
    array[row] *= np.resize([-9, 999], shape)
    np.testing.assert_equal(column_range(array), (array.min(axis=0), array.max(axis=0)))


def model_of(data):
    data = data.for_env()
    return SimpleNamespace(**{name: getattr(data, name) for name in (*BOTH, "inferred_spaces")})


def test_inferred_spaces_stay_marked_and_give_way_to_an_env(tmp_path):
    log = Dataset.collect("Pendulum-v1", lambda observation: observation[:1], 10)
    assert not log.inferred_spaces
    Dataset(log.observations, log.actions).for_env().split()[0].save(tmp_path / "log.npz")
    data = Dataset.load(tmp_path / "log.npz")
    assert data.inferred_spaces == BOTH
    assert data.for_env("Pendulum-v1").action_space == log.action_space
    assert not data.for_env("Pendulum-v1").inferred_spaces


def test_stated_bounds_are_compared():
    narrow = RescaleAction(gym.make("Pendulum-v1"), np.float32(-1), np.float32(1))
    with pytest.raises(ValueError, match=r"made for Box\(-1.0, 1.0"):
        Dataset.collect(narrow, n_steps=5).for_env("Pendulum-v1")


def test_inferred_spaces_refuse_no_row():
    first, second = Dataset([0, 1], [0.0, 1.0]), Dataset([1, 5], [-1.0, 3.0])
    with pytest.warns(DataWarning, match="1 observations lie beyond"):
        data = second.for_model(model_of(first))
    assert (data.observations.tolist(), data.actions.tolist()) == ([1, 1], [[-1], [3]])
    assert Dataset([0], [4]).for_model(model_of(Dataset([0], [1]))).action_space == spaces.Discrete(5)
    joined = Dataset.concatenate([first.for_env(), second.for_env()]).for_env()
    assert (joined.observation_space, joined.action_space) == (spaces.Discrete(6), spaces.Box(-1, 3, (1,)))


def test_both_parts_of_a_split_have_the_spaces_of_the_whole():
    assert {part.observation_space.n for part in Dataset(range(9), [0] * 9).split(0.5)} == {9}


def test_large_whole_numbers_are_quantities():
    data = Dataset([[1_700_000_000, 3], [1_700_000_060, 4]], [20_000, 30_000]).for_env()
    assert data.observation_space == spaces.Box(-np.inf, np.inf, (2,))
    assert data.action_space == spaces.Box(20_000, 30_000, (1,))


def load_with_done(env, path):
    data = Dataset.collect(env, n_steps=60)
    done = {"next_obs": data.next_observations, "done": data.truncations}
    np.savez(path / "log.npz", obs=data.observations, actions=data.actions, **done)
    return data, Dataset.load(path / "log.npz", env)


@pytest.mark.parametrize("vector", [lambda make: make(), lambda make: DummyVecEnv([make])])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: RepeatAction(env, 3),
        lambda env: TimeLimit(env, 1000),
        lambda env: TimeLimit(RepeatAction(env, 2), 7),
    ],
)
def test_time_outs_are_found_under_wrappers(wrap, vector, tmp_path, assert_same):
    data, loaded = load_with_done(vector(lambda: wrap(gym.make("Pendulum-v1", 20))), tmp_path)
    assert data.truncations.any()
    assert_same(loaded, data, ["terminations", "truncations"])


def test_an_unknown_wrapper_that_repeats_actions_is_noticed(tmp_path):
    class Twice(gym.Wrapper):
        def step(self, action):
            self.env.step(action)
            return self.env.step(action)

    with pytest.raises(ValueError, match=r"TimeLimit\(env, 10\)"):
        load_with_done(Twice(gym.make("Pendulum-v1", 20)), tmp_path)
