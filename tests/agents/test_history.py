import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from dualrl_agents import CDPO, HUCRL, Agent, DualV
from dualrl_plugins import Dataset, Ensemble, evaluate, load_model, train
from dualrl_plugins.data.fields import take
from dualrl_plugins.evaluation.episodes import exact_facts

SMALL = {"policy_kwargs": {"net_arch": [16]}, "batch_size": 64, "seed": 0}
VECTOR, STEER = spaces.Box(-5, 5, (2,)), spaces.Box(1, 3, (2,))
SPACES = [
    (VECTOR, spaces.Discrete(3, start=-1)),
    (spaces.Box(-5, 5, (2, 2), np.float64), STEER),
    (spaces.Discrete(4, start=2), spaces.MultiDiscrete([2, 3])),
    (spaces.Dict(x=VECTOR, gear=spaces.Discrete(3)), STEER),
]


class Noise(gym.Env):
    """Random observations, in episodes that end either way at random."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        luck = self.np_random.random()
        return self.observation_space.sample(), luck, luck < 0.1, luck > 0.9, {}


class Recall(gym.Env):
    """Shows a sign, then two blanks. The last action is paid if it names the sign."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.steps = self.np_random.integers(2), 0
        return np.float32([2 * self.sign - 1]), {}

    def step(self, action):
        self.steps += 1
        return np.float32([0]), float(self.steps == 3 and action == self.sign), self.steps == 3, False, {}


class Watcher(Agent):
    """Acts deterministically, and learns nothing."""

    def _setup_model(self):
        self.steps = []

    def _explore(self, observations):
        return self.policy.act(observations, None)

    def _observe(self, transitions):
        self.steps.append(transitions)

    def _train(self):
        pass


def watcher(env, **settings):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    return Watcher(policy, env, **SMALL | settings)


def test_a_wide_observation_on_literal_numbers():
    data = Dataset(
        observations=[[10.0], [11], [12], [20]],
        actions=[1, 0, 1, 0],
        next_observations=[[11.0], [12], [13], [21]],
        truncations=[0, 0, 1, 1],
    )
    wide = Watcher("MlpPolicy", dataset=data, history=2).dataset
    rows = [
        [10, 10, 0, 0, 0, 0, 0],
        [11, 10, 0, 1, 0, 0, 1],
        [12, 11, 1, 0, 0, 1, 2],
        [20, 20, 0, 0, 0, 0, 0],
    ]
    assert wide.observations.tolist() == rows
    assert wide.next_observations.tolist() == [*rows[1:3], [13, 12, 0, 1, 1, 0, 2], [21, 20, 1, 0, 0, 0, 1]]
    assert wide.start_observations().tolist() == [rows[0], rows[3]]


@given(st.sampled_from(SPACES), st.integers(1, 5), st.integers(0, 99))
def test_the_loop_the_dataset_and_predict_see_the_same(both, length, seed):
    agent = watcher(Noise(*both), history=length, seed=seed).learn(25)
    env, state, fresh, rows = Noise(*both), None, True, []
    observation = env.reset(seed=seed)[0]
    for _ in range(25):
        action, state = agent.predict(observation, state, np.array([fresh]), deterministic=True)
        following, reward, terminated, truncated, _ = env.step(action)
        rows.append((observation, action, reward, following, terminated, truncated))
        observation = env.reset()[0] if (fresh := terminated or truncated) else following
    logged = agent.stateless(Dataset(*map(list, zip(*rows, strict=True))))[1]
    for name in ("observations", "actions", "next_observations"):
        online = np.concatenate([getattr(step, name) for step in agent.steps])
        np.testing.assert_allclose(getattr(logged, name), online, atol=1e-6)


def test_each_of_several_envs_has_its_own_history():
    agent = watcher(make_vec_env(Recall, 2), history=3)
    agent.learn(2).env.envs[0].unwrapped.steps = 2  # it now ends a step before the other
    counts = [step.observations[:, -1].tolist() for step in agent.learn(8, reset_num_timesteps=False).steps]
    assert counts == [[0, 0], [1, 1], [0, 2], [1, 0], [2, 1]]


def test_history_solves_what_one_observation_cannot(tmp_path):
    data = Dataset.collect(Recall(), n_steps=900)
    agent = DualV("MlpPolicy", dataset=data, history=3, learning_rate=0.01, **SMALL).learn(300)
    agent.save(file := io.BytesIO(), include=["replay_buffer"])
    loaded = DualV.load(file, Recall())
    np.testing.assert_equal(loaded.dataset.observations, agent.dataset.observations)
    assert evaluate(loaded, Recall(), 20).returns.mean() == 1
    assert evaluate_policy(loaded, make_vec_env(Recall, 3), 12)[0] == 1
    assert agent.estimate_return().value == pytest.approx(0.98, abs=0.1)
    assert DualV.load(file, dataset=agent.dataset).dataset.observations.shape == (900, 10)


def test_values_and_probabilities_take_the_state():
    agent = DualV("MlpPolicy", dataset=Dataset.collect(Recall(), n_steps=30), history=2, **SMALL).learn(2)
    action, state = agent.predict([1.0])
    view, wide = agent.stateless(Dataset([[1.0], [0]], [action, 0], None, [[0.0], [0]], [0, 1]))
    for ask in ("values", "action_probabilities"):
        first, second = getattr(view, ask)(wide.observations)
        np.testing.assert_allclose(getattr(agent, ask)([0.0], state=state), second, rtol=1e-5)
        np.testing.assert_allclose(
            getattr(agent, ask)([1.0], state=state, episode_start=True), first, rtol=1e-5
        )


@pytest.mark.parametrize("cls", [CDPO, HUCRL])
def test_a_model_based_agent_takes_a_history(cls):
    agent = cls(
        "MlpPolicy",
        Recall(),
        history=2,
        model=Ensemble(2, [4], min_first_updates=5),
        learning_starts=9,
        **SMALL,
    ).learn(10)
    assert agent.replay.data.observations.shape == (10, 7) and np.isfinite(agent.values([1.0]))


def test_an_exported_policy_carries_its_history(tmp_path):
    both = SPACES[3]
    agent, path = watcher(Noise(*both), history=3), tmp_path / "policy.pt2"
    agent.export(path)
    module = torch.export.load(path).module()

    def run(observations, state):
        inputs = {key: torch.as_tensor(leaf) for key, leaf in (observations | {"state": state}).items()}
        return [each.numpy() for each in module(inputs)]

    logged = Dataset.collect(Noise(*both), n_steps=15).observations
    state, carried = None, agent.history.start(3)
    for step in range(5):
        observations = take(logged, slice(3 * step, 3 * step + 3))
        expected, state = agent.predict(observations, state, deterministic=True)
        actions, carried = run(observations, carried)
        np.testing.assert_allclose(actions, expected, atol=1e-5)
        np.testing.assert_allclose(carried, state[0], atol=1e-5)


def test_a_run_with_a_history_has_no_exact_return(tmp_path):
    run = {"agent": "bc", "policy": "MlpPolicy", "env": "FrozenLake-v1", "dataset": "random:50", "history": 2}
    train(run | {"timesteps": 2, "eval_episodes": 1, "out": str(tmp_path)})
    assert load_model(tmp_path).history.length == 2
    assert "exact_return" not in "".join(path.read_text() for path in tmp_path.glob("metrics*"))


def test_what_cannot_have_a_history_is_refused():
    lake, image = gym.make("FrozenLake-v1"), spaces.Box(0, 255, (36, 36, 1), np.uint8)
    agent = watcher(lake, history=2)
    assert exact_facts(agent, lake) == {}
    for build, cause in [
        (lambda: DualV("TabularPolicy", lake, history=2), "needs MlpPolicy"),
        (lambda: watcher(lake, history=2, dataset=Dataset.uniform(lake, 99)), "episodes in order"),
        (lambda: watcher(Noise(image, STEER), history=2), "FrameStackObservation"),
        (lambda: watcher(lake, history=10**9), "past the limit"),
        (lambda: agent.predict([0, 1], agent.predict(0)[1]), "state must be"),
        (lambda: agent.predict(16), "not in Discrete"),
    ]:
        with pytest.raises(ValueError, match=cause):
            build()
