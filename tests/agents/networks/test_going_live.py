import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from dualrl_agents import BC, CDPO, ILQ, Agent, DualQ, DualV
from dualrl_plugins import Dataset, Ensemble

SMALL = {"policy_kwargs": {"net_arch": [16, 16]}, "batch_size": 32, "seed": 0}
PLANNING = {"model": Ensemble(hidden=[8], min_first_updates=5), "learning_starts": 20}
ENVS = "Pendulum-v1", "CartPole-v1"


def log_of(env):
    return Dataset.collect(gym.make(env, max_episode_steps=25), n_steps=500)


def acts(agent, log):
    return agent.predict(log.observations, deterministic=True)[0]


@pytest.mark.parametrize("env", ENVS)
def test_an_agent_that_knows_a_log_explores_with_a_share_of_its_policys_randomness(env):
    agent = DualV("MlpPolicy", env, dataset=(log := log_of(env)), exploration=0.25, **SMALL).learn(5)
    states = log.observations[:1].repeat(2000, 0)
    best, drawn = (agent.predict(states, deterministic=surely)[0] for surely in (True, False))
    explored = np.concatenate([agent.learner.explore(part) for part in np.split(states, 1000)])
    assert abs(explored - best).mean() == pytest.approx(0.25 * abs(drawn - best).mean(), rel=0.2)


def test_its_own_rows_are_drawn_more_often_than_the_logs():
    log = log_of("Pendulum-v1")
    log = Dataset(log.observations, log.actions, 0 * log.rewards + 1, log.next_observations)
    agent = DualV("MlpPolicy", "Pendulum-v1", dataset=log, own_emphasis=5.0, **SMALL).learn(1)
    agent.online = True
    rewards = agent.learn(25).learner.batches.block(0, 100).rewards
    assert (rewards < rewards.max()).float().mean() == pytest.approx(0.25 + 0.75 * 25 / 525, abs=0.02)


class Ledge(gym.Env):
    """An episode is one step, which pays 1 for the action `safe`, and nothing for any other."""

    observation_space, action_space, safe = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Box(-1, 1, (1,)), 0.0

    def __init__(self, width):
        self.width, self.paid = width, []

    def reset(self, **_):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.paid.append(float(abs(action[0] - self.safe) < self.width))
        return np.zeros(1, np.float32), self.paid[-1], True, False, {}


def on_a_ledge(width, **settings):
    env = Ledge(width)
    agent = DualV("MlpPolicy", env, dataset=Dataset.collect(Ledge(1), n_steps=50), **SMALL | settings).learn(
        2
    )
    env.safe, agent.online = agent.predict(np.zeros(1), deterministic=True)[0].item(), True
    return agent, env


def test_trials_that_fail_cost_no_more_than_max_dip_and_the_first_policy_is_kept():
    agent, env = on_a_ledge(1e-6, max_dip=0.1, learning_starts=1)
    with pytest.warns(UserWarning, match="earned 100% less"):
        agent.learn(55).save(file := io.BytesIO(), include=["replay_buffer"])
    with pytest.warns(UserWarning, match="back at that one"):
        agent = Agent.load(file, env).learn(45)
    assert np.mean(env.paid) == pytest.approx(0.9, abs=0.02) and agent.learner.fallback.shortfall == 0
    assert agent.predict(np.zeros(1), deterministic=True)[0].item() == env.safe


@pytest.mark.parametrize(("width", "max_dip", "paid"), [(9, 0.05, 1), (1e-6, None, 0)])
def test_a_policy_that_does_as_well_or_has_no_fallback_is_played_and_kept(width, max_dip, paid):
    agent, env = on_a_ledge(width, max_dip=max_dip, learning_starts=1)
    actions = agent.learn(60).replay.collected().actions
    assert np.mean(env.paid) == paid and np.mean(actions == env.safe) <= 0.2
    assert agent.predict(np.zeros(1), deterministic=True)[0].item() != env.safe


@pytest.mark.parametrize(("length", "has_fallback"), [(5, True), (500, False)])
def test_imitation_has_no_fallback_where_demonstrations_head_for_an_end(length, has_fallback):
    env = gym.make("CartPole-v1", max_episode_steps=length)
    agent = ILQ("MlpPolicy", env, dataset=Dataset.collect(env, n_steps=200), **SMALL).learn(1)
    agent.online = True
    assert (agent.learn(2).learner.fallback is not None) == has_fallback


def test_only_the_policy_learns_in_the_final_share_of_a_run():
    def states(steps):
        agent = DualV("MlpPolicy", dataset=log_of("Pendulum-v1"), alpha=1.0, final_share=0.5, **SMALL)
        agent._total_timesteps = 60
        objective = agent.learn(steps, reset_num_timesteps=False).learner.objective
        return {name: value.clone() for name, value in objective.named_parameters()}

    half, whole = states(30), states(60)
    moved = {name.split(".")[0] for name in half if not torch.equal(half[name], whole[name])}
    assert moved == {"actor"}


@pytest.mark.parametrize(
    ("first", "second", "env"),
    [
        *((first, DualQ, env) for first in (DualV, ILQ) for env in ENVS),
        (BC, CDPO, "CartPole-v1"),
        (DualV, CDPO, "Pendulum-v1"),
    ],
)
def test_a_policy_starts_another_agent_and_stands_until_its_critics_have_learned(first, second, env):
    source = first("MlpPolicy", dataset=(log := log_of(env)), **SMALL).learn(20)
    own = PLANNING if second is CDPO else {"learning_starts": 1}
    agent = second("MlpPolicy", env, start_from=source, hold_steps=60, batch_size=32, seed=0, **own)
    np.testing.assert_allclose(acts(agent, log), acts(source, log), atol=1e-6)
    agent.learn(45).save(file := io.BytesIO(), include=["replay_buffer"])
    agent = Agent.load(file, env).learn(10)
    torch.testing.assert_close(agent.policy.actor.net.layers, source.policy.actor.net.layers)
    np.testing.assert_allclose(acts(agent, log), acts(source, log), atol=1e-6)
    assert not torch.equal(agent.learn(60).policy.actor.net.layers[0], source.policy.actor.net.layers[0])


@pytest.mark.parametrize("env", ENVS)
def test_a_tied_agent_takes_over_the_values_of_another(env, tmp_path):
    source = DualV("MlpPolicy", dataset=(log := log_of(env)), **SMALL).learn(20)
    source.save(tmp_path / "source")
    agent = DualQ("MlpPolicy", env, dataset=log, online=True, start_from=tmp_path / "source.zip").learn(1)
    asked = log.observations, log.actions
    np.testing.assert_allclose(agent.values(*asked), source.values(*asked), rtol=0.02)
    assert agent.learner.learning_rates(1.0, 0) == pytest.approx((2e-4, 2e-4))


def test_a_policy_that_does_not_fit_is_refused():
    source = BC("MlpPolicy", dataset=log_of("CartPole-v1"), **SMALL)
    with pytest.raises(ValueError, match="observation_space"):
        DualQ("MlpPolicy", "Pendulum-v1", start_from=source)
    with pytest.raises(ValueError, match="settles policy_kwargs"):
        DualQ("MlpPolicy", "CartPole-v1", start_from=source, policy_kwargs={"net_arch": [8]})
    with pytest.raises(ValueError, match="without start_from"):
        DualQ("MlpPolicy", "CartPole-v1", hold_steps=5)


def test_an_estimate_knows_the_log_that_the_first_agent_learned_from():
    source = BC("MlpPolicy", dataset=(log := log_of("Pendulum-v1")), **SMALL).learn(2)
    DualQ("MlpPolicy", "Pendulum-v1", start_from=source).save(file := io.BytesIO())
    with pytest.raises(ValueError, match="neither has learned from"):
        Agent.load(file).estimate_return(log)


def test_offline_a_held_policy_stands_with_its_extractor_and_a_run_that_ends_so_is_reported():
    class Layer(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 4)
            self.layer = torch.nn.Linear(3, 4)

        def forward(self, rows):
            return self.layer(rows)

    log, layers = log_of("Pendulum-v1"), {"net_arch": [8], "features_extractor_class": Layer}
    source = BC("MlpPolicy", dataset=log, policy_kwargs=layers).learn(2)
    with pytest.warns(UserWarning, match="hold_steps=1,000"):
        agent = DualQ("MlpPolicy", dataset=log, start_from=source).learn(10)
    np.testing.assert_array_equal(acts(agent, log), acts(source, log))


def test_settings_for_going_live_are_refused_where_nothing_can_go_live():
    with pytest.raises(ValueError, match=r"exploration has no effect .* no log"):
        DualQ("MlpPolicy", "CartPole-v1", exploration=0.5, **SMALL).learn(1)
    with pytest.raises(ValueError, match="live_pace has no effect on BC"):
        BC("MlpPolicy", dataset=log_of("CartPole-v1"), live_pace=0.5)
