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
        ("mixed", None),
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
