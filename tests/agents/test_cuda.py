"""What only a GPU can check. Without one, these are skipped."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch

from dualrl_agents import Agent, learn_together
from dualrl_plugins import Dataset, EstimatorSettings, FitSettings, fit, get, load_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ENVS = "CartPole-v1", "Pendulum-v1"
OBJECTIVES = "dual-v", "dual-q", "il-q", "bc", "iql", "rebrac"


def log_of(env):
    return Dataset.collect(gym.make(env, max_episode_steps=20), n_steps=600, seed=0)


def build(name, env, seed=0, **settings):
    return get("agent", name)("MlpPolicy", env, dataset=log_of(env), seed=seed, device="cuda", **settings)


def reloaded(model, **arguments):
    model.save(file := io.BytesIO())
    file.seek(0)
    return Agent.load(file, **arguments)


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.policy.parameters()]).cpu()


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize("name", OBJECTIVES)
def test_replayed_updates_are_the_eager_ones(name, env):
    replayed, eager = (build(name, env, cuda_graphs=graphs).learn(30) for graphs in (True, False))
    assert not torch.equal(weights(eager), weights(build(name, env)))
    torch.testing.assert_close(weights(replayed), weights(eager), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize("name", [*OBJECTIVES, "cdpo", "psrl", "hucrl"])
def test_an_agent_resumes_on_the_gpu_and_loads_on_a_processor(name, env):
    model, log = build(name, env).learn(30), log_of(env)
    copy, on_cpu = (reloaded(model, dataset=log, device=device) for device in ("cuda", "cpu"))
    actions = [one.predict(log.observations, deterministic=True)[0] for one in (model, on_cpu)]
    assert np.isclose(*actions, atol=1e-3).mean() > 0.99
    for one in model, copy, on_cpu:
        one.learn(30, reset_num_timesteps=False)
    torch.testing.assert_close(weights(copy), weights(model), atol=1e-4, rtol=1e-3)
    assert weights(on_cpu).isfinite().all()


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize("name", ["dual-v", "dual-q", "il-q", "iql", "rebrac", "cdpo", "psrl", "hucrl"])
def test_an_agent_learns_online(name, env):
    model = build(name, env, online=True)
    before = weights(model)
    assert not torch.equal(weights(model.learn(40)), before)


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize("name", ["dual-v", "iql"])
def test_stacked_runs_learn_what_they_would_alone(name, env):
    stacked = learn_together([build(name, env, seed, cuda_graphs=True) for seed in range(3)], 20)
    torch.testing.assert_close(
        weights(stacked[2]), weights(build(name, env, 2).learn(20)), atol=2e-3, rtol=1e-2
    )


def test_fit_trains_on_the_gpu_and_its_model_opens_anywhere(tmp_path):
    small = EstimatorSettings(width=16, batch_size=64, max_updates=48, rounds=3, rollout_steps=10)
    log = log_of("Pendulum-v1")
    result = fit(log, 0.9, updates=30, device="cuda", settings=FitSettings(estimator=small))
    assert [(one.problem, one.model.device.type) for one in result.candidates] == [(None, "cuda")] * 2
    result.save(tmp_path)
    assert load_model(tmp_path).predict(log.observations[:2])[0].shape == (2, 1)
