"""Agents among Stable-Baselines3's and Gymnasium's ordinary tools."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EveryNTimesteps, StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
)

from dualrl_agents import CDPO, DualQ, DualV
from dualrl_plugins import Dataset, Ensemble, evaluate

SMALL = {"policy_kwargs": {"net_arch": [8]}, "batch_size": 16}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_survives_an_env_that_cannot_be_pickled():
    def make():
        env = gym.make("FrozenLake-v1", is_slippery=False, max_episode_steps=9)
        env.unwrapped.hook = lambda: None
        return gym.wrappers.RecordEpisodeStatistics(env)

    def scaled():
        return gym.wrappers.TransformReward(make(), lambda reward: reward / 10)

    for factory in (make, scaled):
        env = SubprocVecEnv([factory], start_method="fork")
        agent = CDPO("TabularPolicy", env).learn(8)
        env.close()
        assert (agent.env_id, agent.env_kwargs) == (
            "FrozenLake-v1",
            {"is_slippery": False, "max_episode_steps": 9},
        )
        assert (agent.regret is None) == (factory is scaled)


def test_a_model_is_evaluated_behind_its_vec_normalize(tmp_path):
    venv = VecNormalize(make_vec_env("Pendulum-v1"))
    model = PPO("MlpPolicy", venv, seed=0, n_steps=16, batch_size=16, n_epochs=1).learn(16)
    mean, spread = venv.obs_rms.mean.copy(), np.sqrt(venv.obs_rms.var + venv.epsilon)
    env, total = gym.make("Pendulum-v1"), 0
    observation = env.reset(seed=0)[0]
    for _ in range(20):
        action = model.predict(((observation - mean) / spread).clip(-10, 10), deterministic=True)[0]
        observation, reward, *_ = env.step(action)
        total += reward
    assert evaluate(model, env, 1, max_steps=20).returns[0] == pytest.approx(total, rel=1e-6)
    np.testing.assert_equal(venv.obs_rms.mean, mean)
    model.save(tmp_path / "ppo")
    with pytest.raises(ValueError, match=r"VecNormalize\.load"):
        evaluate(PPO.load(tmp_path / "ppo"), env)
    with pytest.raises(ValueError, match="evaluate_policy"):
        evaluate(PPO("MlpPolicy", VecFrameStack(venv, 2)), env)


def test_images_come_in_either_layout(tmp_path):
    def camera():
        space = spaces.Box(0, 255, (36, 40, 3), np.uint8, seed=0)
        env = gym.make("Pendulum-v1", max_episode_steps=2)
        return gym.wrappers.TransformObservation(env, lambda _: space.sample(), space)

    network = {"net_arch": [4], "features_extractor_kwargs": {"features_dim": 4}}
    agent = DualV("CnnPolicy", VecTransposeImage(DummyVecEnv([camera])), policy_kwargs=network)
    image = camera().reset()[0]
    both = (agent.predict(each, deterministic=True)[0] for each in (image, image.transpose(2, 0, 1)))
    np.testing.assert_allclose(*both, atol=1e-6)
    assert evaluate(agent, camera(), 1).lengths == [2]
    agent.save(tmp_path / "agent")
    assert DualV.load(tmp_path / "agent", camera()).learn(3).replay.data.observations.shape == (3, 3, 36, 40)


@pytest.mark.parametrize("cls", [DualV, DualQ, CDPO])
@pytest.mark.parametrize("env", ["FrozenLake-v1", "CartPole-v1"])
@pytest.mark.filterwarnings("ignore:The data has steps")
def test_parameters_carry_the_values_too(cls, env, tmp_path):
    data = Dataset.collect(env, n_steps=100) if env == "CartPole-v1" else Dataset.uniform(env, 2000)
    policy, settings = ("MlpPolicy", SMALL) if env == "CartPole-v1" else ("TabularPolicy", {})
    if cls is CDPO and settings:
        settings = settings | {"model": Ensemble(2, [4], min_first_updates=5)}
    source = cls(policy, env, dataset=data, seed=0, **settings).learn(3)
    source.save(tmp_path / "source")
    parameters, states = source.get_parameters(), data.observations[:20]
    expected = source.values(states), source.action_probabilities(states)
    source.learn(2)
    for given in (parameters, tmp_path / "source"):
        target = cls(policy, env, dataset=data, seed=1, **settings)
        target.set_parameters(given)
        np.testing.assert_equal((target.values(states), target.action_probabilities(states)), expected)
    with pytest.raises(ValueError, match="exact_match"):
        target.set_parameters({"policy": parameters["policy"]})
    target.set_parameters({"policy": parameters["policy"]}, exact_match=False)


def test_callbacks_see_no_episodes_offline():
    agent, seen = DualV("MlpPolicy", dataset=Dataset.collect("CartPole-v1", n_steps=50), **SMALL), []
    agent.learn(2, lambda local, _: seen.append((local["dones"].tolist(), local["infos"])) or True)
    assert seen == [([False], [{}])] * 2
    for callback in (StopTrainingOnMaxEpisodes(1), [EveryNTimesteps(1, StopTrainingOnMaxEpisodes(1))]):
        with pytest.raises(ValueError, match="offline plays no episodes"):
            agent.learn(3, callback)


def test_costs_that_begin_as_the_integer_zero_keep_their_fractions():
    class Toll(gym.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            return *self.env.step(action)[:4], {"cost": 0.5 if self.steps > 3 else 0}

    agent = DualV("MlpPolicy", make_vec_env("CartPole-v1", 2, wrapper_class=Toll)).learn(16)
    assert agent.replay.data.costs.sum() == 2 * 5 * 0.5
