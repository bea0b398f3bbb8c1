from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN

from dualrl_plugins import evaluate
from dualrl_plugins.evaluation.episodes import (
    LONGEST_EPISODE,
    check_fit,
    exact_model,
    exact_returns,
    policy_table,
)


def always(action, env, gamma=0.9):
    return SimpleNamespace(
        observation_space=env.observation_space,
        action_space=env.action_space,
        gamma=gamma,
        predict=lambda observation, *_, **__: (np.full(np.shape(observation), action), None),
    )


def test_an_endless_episode_is_cut_short_and_counted():
    env = gym.make("CliffWalking-v1")
    outcome = evaluate(always(0, env), env, 2)
    assert outcome.returns.tolist() == [-LONGEST_EPISODE] * 2 and outcome.cut_short == 2
    assert "cut short" in outcome.facts()["Episodes"]
    assert evaluate(always(0, env), env, 1, max_steps=7).lengths.tolist() == [7]


def test_the_envs_own_limit_is_kept_however_long():
    env = gym.make("CliffWalking-v1", max_episode_steps=LONGEST_EPISODE + 5)
    outcome = evaluate(always(0, env), env, 1)
    assert outcome.lengths.tolist() == [LONGEST_EPISODE + 5] and not outcome.cut_short


def test_exact_returns_match_their_closed_forms():
    env = gym.make("CliffWalking-v1")
    assert exact_returns(always(0, env), exact_model(env)) == pytest.approx((-10, -(1 - 0.9**13) / 0.1))


def test_a_wrapper_that_changes_the_problem_hides_the_model():
    lake = gym.make("FrozenLake-v1")
    for wrapped in (
        gym.wrappers.FlattenObservation(lake),
        gym.wrappers.TransformObservation(lake, lambda state: 15 - state, None),
        gym.wrappers.TransformAction(lake, lambda action: 3 - action, None),
        gym.wrappers.TransformReward(lake, lambda reward: 10 * reward),
    ):
        assert exact_model(gym.wrappers.RecordEpisodeStatistics(wrapped)) is None
    assert exact_model(gym.wrappers.RecordEpisodeStatistics(lake)) is not None
    assert exact_model(gym.make("CartPole-v1")) is None


def test_a_model_fits_an_env_whose_integers_are_narrower():
    def with_states(sizes, **options):
        states = gym.spaces.MultiDiscrete(sizes, **options)
        return SimpleNamespace(observation_space=states, action_space=gym.spaces.Discrete(2))

    check_fit(with_states([2, 3]), with_states([2, 3], dtype=np.int32))
    for other in (with_states([3, 2]), with_states([2, 3, 1]), with_states([2, 3], start=[1, 0])):
        with pytest.raises(ValueError, match="observation_space"):
            check_fit(with_states([2, 3]), other)


def test_stable_baselines_models_work_and_seeds_repeat():
    env = gym.make("FrozenLake-v1")
    model = DQN("MlpPolicy", env, buffer_size=10, seed=0)
    first, again, other = (evaluate(model, env, 8, seed=seed).lengths.tolist() for seed in (1, 1, 2))
    assert first == again != other
    assert policy_table(model).sum(axis=1).tolist() == [1] * 16
    with pytest.raises(ValueError, match="observation_space"):
        evaluate(model, gym.make("Taxi-v4"))
