"""Action masks, action values and large batches."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from dualrl_agents import CDPO, Agent, DualQ, DualV
from dualrl_plugins import Dataset, Dyna, Ensemble, TabularMDP, evaluate, solve

SMALL = {"policy_kwargs": {"net_arch": [8]}, "batch_size": 16}
PICK, PAIR = spaces.Discrete(4, start=-1), spaces.MultiDiscrete([4, 4], start=[1, 0])


class Strict(gym.Env):
    """In the state s, only the s-th and the next choice of each part are allowed. It lasts five steps."""

    observation_space = spaces.Discrete(4)

    def __init__(self, action_space=PICK):
        self.action_space = action_space

    def action_masks(self):
        return mask_of(self.state, self.action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = int(self.np_random.integers(4)), 0
        return self.state, {}

    def step(self, action):
        assert ((action - self.action_space.start - self.state) % 4 < 2).all()
        self.state, self.steps = int(self.np_random.integers(4)), self.steps + 1
        return self.state, 1.0, False, self.steps == 5, {}


def mask_of(states, space=PICK):
    return np.tile((np.arange(4) - np.asarray(states)[..., None]) % 4 < 2, np.size(space.start))


class Reckless(Agent):
    """Always tries the first action."""

    def _setup_model(self):
        self.batches = []

    def _explore(self, observations):
        return np.array([self.action_space.start] * self.n_envs)

    def _train(self):
        pass

    def _action_values(self, observations, actions):
        self.batches.append(len(actions))
        return observations[:, 0] + actions.reshape(len(actions), -1).sum(axis=1)


@pytest.mark.parametrize("cls", [DualV, DualQ, Reckless])
@pytest.mark.parametrize(
    ("policy", "space"), [("TabularPolicy", PICK), ("MlpPolicy", PICK), ("MlpPolicy", PAIR)]
)
def test_an_envs_masks_are_obeyed_and_stored(cls, policy, space):
    settings = (
        {} if policy == "TabularPolicy" else SMALL | ({} if cls is Reckless else {"learning_starts": 20})
    )
    agent = cls(policy, Strict(space), seed=0, **settings).learn(30)
    rows = agent.replay.collected()
    np.testing.assert_equal(rows.action_masks, mask_of(rows.observations, space))
    np.testing.assert_equal(rows.next_action_masks, mask_of(rows.next_observations, space))
    for deterministic in (True, False):
        assert evaluate(agent, Strict(space), 3, deterministic=deterministic).returns.tolist() == [5] * 3


@pytest.mark.parametrize("space", [PICK, PAIR])
def test_random_actions_are_uniform_over_what_each_env_allows(space):
    agent = Reckless("MlpPolicy", make_vec_env(lambda: Strict(space), 3), seed=0)
    free = np.array([agent.random_actions() for _ in range(300)]) - space.start
    np.testing.assert_allclose(np.bincount(free.ravel()) / free.size, 0.25, atol=0.05)
    states = np.array(agent.learn(36).env.get_attr("state")).reshape(3, *[1] * len(space.shape))
    masked = (np.array([agent.random_actions() for _ in range(300)]) - space.start - states) % 4
    np.testing.assert_allclose(np.bincount(masked.ravel()) / masked.size, [0.5, 0.5], atol=0.05)


@pytest.mark.parametrize("policy", ["TabularPolicy", "MlpPolicy"])
def test_masks_renormalise_the_probabilities(policy):
    agent, states = Reckless(policy, Strict(), seed=0), np.arange(3000) % 4
    allowed = agent.action_probabilities(states) * mask_of(states)
    expected = allowed / allowed.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(
        agent.action_probabilities(states, action_masks=mask_of(states)), expected, atol=1e-6
    )
    best = agent.predict(states, deterministic=True, action_masks=mask_of(states))[0]
    np.testing.assert_equal(best, expected.argmax(axis=1) - 1)
    assert agent.predict(0, action_masks=[0, 0, 0, 1])[0] == 2
    assert (agent.predict(states, action_masks=[0, 0, 0, 1])[0] == 2).all()


@pytest.mark.parametrize(
    ("space", "masks", "cause"),
    [
        (PICK, [True, False], r"shape \(2, 4\) or \(4,\)"),
        (PICK, [0, 2, 3, 1], "must hold True"),
        (PICK, [[1, 0, 0, 0], [0, 0, 0, 0]], "Row 1 of action_masks allows no action"),
        (PAIR, [1, 1, 1, 1, 0, 0, 0, 0], "allows no action"),
        (spaces.Box(0, 1, (1,)), [True], "need Discrete"),
    ],
)
def test_masks_that_make_no_sense_are_refused(space, masks, cause):
    with pytest.raises(ValueError, match=cause):
        Reckless("MlpPolicy", Strict(space)).predict([0, 1], action_masks=masks)


def test_planners_refuse_masks_that_they_would_ignore():
    class Advisory(Strict):
        def step(self, action):
            return self.state, 0.0, True, False, {}

    data = Dataset([0, 1], [0, 1], [0, 0], [1, 2], action_masks=mask_of([0, 1]), action_space=PICK)
    for source in ({"env": Advisory()}, {"dataset": data}):
        with pytest.raises(ValueError, match="use_masking=False"):
            CDPO("TabularPolicy", **source).learn(1)
        agent = CDPO("TabularPolicy", use_masking=False, **source).learn(1)
        assert agent.predict(0, action_masks=[0, 1, 0, 0])[0] == 0
    with pytest.raises(ValueError, match="takes no action masks"):
        CDPO("MlpPolicy", "CartPole-v1", solver="mpc").predict(np.zeros(4), action_masks=[0, 1])


def test_action_values_pair_up_rows_in_bounded_batches():
    agent, states = Reckless("MlpPolicy", "CartPole-v1"), np.arange(20_000.0).reshape(-1, 4)
    actions = np.arange(5000) % 2
    np.testing.assert_equal(agent.values(states, actions), states[:, 0] + actions)
    assert max(agent.batches) <= 1024
    np.testing.assert_equal(agent.values(states[:3], 1), [1, 5, 9])
    np.testing.assert_equal(agent.values(states[1], [0, 1]), [4, 5])
    assert agent.values(states[1], 1).shape == ()
    for wrong, cause in (([0, 1], "2 actions for 3"), ([0, 1, 2], "row 2"), (0.5, "is not in")):
        with pytest.raises(ValueError, match=cause):
            agent.values(states[:3], wrong)


def test_predict_gives_the_network_bounded_batches():
    agent, sizes = Reckless("MlpPolicy", "Pendulum-v1", **SMALL), []
    states, forward = np.random.default_rng(0).normal(size=(5000, 3)), agent.policy.scaler.forward
    whole = agent.policy.act(states, None)
    agent.policy.scaler.forward = lambda rows: sizes.append(len(rows)) or forward(rows)
    np.testing.assert_allclose(agent.predict(states, deterministic=True)[0], whole, atol=1e-6)
    assert max(sizes) <= 1024


def test_a_model_based_table_has_the_true_action_values():
    lake = gym.make("FrozenLake-v1")
    mdp, agent = (
        TabularMDP.from_env(lake),
        CDPO("TabularPolicy", dataset=Dataset.uniform(lake, 200_000), seed=0),
    )
    values = agent.learn(1).values(*np.divmod(np.arange(64), 4)).reshape(16, 4)
    np.testing.assert_allclose(values, mdp.action_values(solve(mdp).values, 0.99), atol=0.05)


@pytest.mark.parametrize("actions", [np.arange(200) % 2, np.linspace(-2, 2, 200, dtype=np.float32)[:, None]])
def test_a_planners_critic_gives_action_values(actions):
    states = np.random.default_rng(0).normal(size=(200, 1)).astype(np.float32)
    data = Dataset(states, actions, 10 + 3.0 * actions.ravel(), states, np.ones(200, bool))
    settings = SMALL | {
        "model": Ensemble(2, [16], pessimism=0),
        "solver": Dyna(log_reach=None),
        "learning_rate": 0.01,
        "seed": 0,
    }
    agent = CDPO("MlpPolicy", dataset=data, **settings).learn(200)
    best = actions[-1:] * (0.9 if actions.ndim > 1 else 1)
    assert agent.values([0.0], best) == pytest.approx(10 + 3 * best.item(), abs=0.6)
