"""Model files of each format version must keep loading. If one stops, raise the version and keep reading it.

To add a version, build these with `seed=0`, and save each as `fixtures/version_N_NAME.zip`:

    table      DualV("TabularPolicy", "FrozenLake-v1", dataset=Dataset.uniform(env, 5000)).learn(1)
    network    DualQ("MlpPolicy", "Pendulum-v1", dataset=Dataset.collect(env, n_steps=400),
                     policy_kwargs={"net_arch": [8]}).learn(50)
    whitened   the same with DualV
    imitation  the same with ILQ
    cdpo       CDPO("TabularPolicy", "dualrl/NChain-v0").learn(500)
    ensemble   CDPO("MlpPolicy", "Pendulum-v1", model=Ensemble(2, [8]),
                    policy_kwargs={"net_arch": [8]}).learn(220)

Beside each, `version_N_NAME.json` holds a few `observations`, and the `actions` (deterministic) and
`values` that the agent gave for them before it was saved.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from dualrl_agents import Agent
from dualrl_plugins.core.archive import FORMAT_VERSION


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", ["table", "network", "whitened", "imitation", "cdpo", "ensemble"])
def test_a_saved_model_predicts_as_recorded(version, name):
    path = Path(__file__).parent / "fixtures" / f"version_{version}_{name}.zip"
    agent, recorded = Agent.load(path), json.loads(path.with_suffix(".json").read_text())
    observations = np.array(recorded["observations"], agent.observation_space.dtype)
    actions = agent.predict(observations, deterministic=True)[0]
    np.testing.assert_allclose(actions, recorded["actions"], rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(agent.values(observations), recorded["values"], rtol=1e-4, atol=1e-4)
