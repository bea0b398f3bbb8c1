"""Model files of each released format must keep loading. If one stops, raise the version and migrate.

`fixtures/version_N_NAME.zip` was saved by the release that wrote format N: there is one for each agent
and kind of policy, briefly trained with tiny networks. Beside each, a JSON file holds a few `observations`,
and the `actions` (deterministic) and `values` that the agent gave for them before it was saved.
"""

import io
import json
from pathlib import Path

import numpy as np
import pytest

from dualrl_agents import Agent
from dualrl_plugins import Dataset
from dualrl_plugins.data.replay import map_leaves

FIXTURES = Path(__file__).parent / "fixtures"


def recorded(path, space):
    found = json.loads(path.with_suffix(".json").read_text())
    return map_leaves(lambda rows: np.array(rows, space.dtype), found["observations"]), found


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("version_*.zip")), ids=lambda path: path.stem)
def test_a_saved_model_predicts_as_recorded_and_again_once_saved_anew(path):
    agent = Agent.load(path)
    observations, expected = recorded(path, agent.observation_space)
    agent.save(file := io.BytesIO())
    for each in (agent, Agent.load(file)):
        actions = each.predict(observations, deterministic=True)[0]
        np.testing.assert_allclose(actions, expected["actions"], rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(each.values(observations), expected["values"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "env"),
    [
        ("dual_v_discrete", None),
        ("budget", None),
        ("dual_q_discrete", "CartPole-v1"),
        ("hucrl", "Pendulum-v1"),
    ],
)
def test_a_model_of_the_first_format_learns_on_from_where_it_was(name, env):
    path = FIXTURES / f"version_1_{name}.zip"
    agent = Agent.load(path, env)
    (observations, expected), done = recorded(path, agent.observation_space), agent.num_timesteps
    agent.learn(5, reset_num_timesteps=False)
    assert agent.num_timesteps == done + 5
    np.testing.assert_allclose(agent.values(observations), expected["values"], rtol=0.1, atol=0.3)


def test_an_old_imitator_with_other_data_learns_on_from_its_policy():
    agent = Agent.load(path := FIXTURES / "version_1_mixed.zip").learn(5, reset_num_timesteps=False)
    observations, expected = recorded(path, agent.observation_space)
    assert agent.options.implicit_reward is False
    np.testing.assert_allclose(
        agent.predict(observations, deterministic=True)[0], expected["actions"], atol=0.1
    )


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("version_1_dual_q*.zip")), ids=lambda path: path.stem)
def test_an_old_dual_q_that_is_given_a_log_acts_alike_and_is_tied_to_it_unless_it_has_played(path):
    plain = Agent.load(path)
    observations, expected = recorded(path, plain.observation_space)
    actions, count = np.array(expected["actions"], plain.action_space.dtype), len(expected["actions"])
    log = Dataset(observations, actions, np.arange(count) / count, observations, np.ones(count, bool))
    agent = Agent.load(path, dataset=log)
    np.testing.assert_allclose(agent.predict(observations, deterministic=True)[0], actions, atol=1e-5)
    if hasattr(agent.learner, "knows_log"):
        assert agent.options.tied == agent.learner.knows_log
        np.testing.assert_allclose(agent.values(observations), expected["values"], rtol=0.5, atol=3)
