import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv

from dualrl_plugins import Dataset, Transitions
from dualrl_plugins.data.dataset import DataWarning
from dualrl_plugins.data.replay import Replay

pytestmark = pytest.mark.filterwarnings("ignore:Left out")
BANNED = ~np.eye(3, dtype=bool)  # in state s, action s % 3 is forbidden
WRAPPINGS = {
    "single": lambda make: make(),
    "sb3": lambda make: DummyVecEnv([make] * 2),
    **{mode.name: lambda make, m=mode: SyncVectorEnv([make] * 2, autoreset_mode=m) for mode in AutoresetMode},
}


class Walk(gym.Env):
    observation_space, action_space = spaces.Discrete(5), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        self.state += 1
        return self.state, 0.0, False, self.state == 4, {"cost": 0.5 if action else 0}

    def action_masks(self):
        return BANNED[self.state % 3]


class Clock:
    """A recurrent policy that counts its steps, and takes the allowed action after that count."""

    def predict(self, observation, state=None, episode_start=None, deterministic=False, action_masks=None):
        count = np.zeros(np.shape(observation), int) if state is None else state * ~episode_start
        assert np.take_along_axis(np.atleast_2d(action_masks), (count.reshape(-1, 1) + 1) % 3, 1).all()
        return (count + 1) % 3, count + 1


def walk(**changes):
    states = np.array([0, 1, 2, 0, 1])
    fields = {"observations": states, "actions": (states + 1) % 3, "rewards": np.ones(5)}
    fields |= {"action_masks": BANNED[states], "propensities": (states + 1) / 4}
    return Dataset(**fields | {"terminations": [0, 0, 0, 0, 1], "truncations": [0, 0, 1, 0, 0]} | changes)


def test_next_masks_follow_the_rows_and_allow_all_where_unknown():
    assert walk().next_action_masks.tolist() == [*BANNED[[1, 2, 1]].tolist(), [True] * 3]
    assert walk().propensities.tolist() == [0.25, 0.5, 0.25, 0.5]
    given = walk(next_observations=[1, 2, 3, 1, 2]).next_action_masks
    assert given.all(axis=1).tolist() == [False, False, True, False, True]
    assert walk(next_observations=[4] * 5).next_action_masks.all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": [1, 1, 0, 1, 2]}, "row 1: the mask forbids the logged action, 1"),
        ({"action_masks": np.ones((5, 2))}, "2 columns"),
        ({"action_masks": np.ones(5)}, r"\(rows, actions\)"),
        ({"actions": np.ones(5)}, "need Discrete"),
        ({"next_action_masks": np.zeros((5, 3))}, "row 0: no action is allowed"),
        ({"propensities": [1, 1, 0, 1, 1]}, "propensities, row 2"),
        ({"propensities": [1, 50, 1, 1, 1]}, "propensities, row 1"),
    ],
)
def test_bad_masks_and_propensities_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        walk(**change)


def test_parts_lie_side_by_side():
    space = spaces.MultiDiscrete([2, 3], start=[1, 0])
    Dataset([0], [[2, 0]], action_masks=[[0, 1, 1, 0, 0]], action_space=space)
    with pytest.raises(ValueError, match="forbids"):
        Dataset([0], [[2, 1]], action_masks=[[0, 1, 1, 0, 0]], action_space=space)


def test_they_are_saved_split_and_joined(tmp_path, assert_same, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    data, names = walk(), ["action_masks", "next_action_masks", "propensities"]
    data.save(tmp_path / "data.npz")
    assert_same(Dataset.load(tmp_path / "data.npz"), data, names)
    assert_same(Dataset.load(data.save_minari("walk-v0")), data, names)
    assert_same(Dataset.concatenate(sorted(data.split(0.5), key=lambda p: p.terminations[-1])), data, names)
    assert Dataset.concatenate([walk(action_masks=None), data]).action_masks.sum() == 4 * 3 + 4 * 2


def test_replay_carries_masks_beside_rows_that_have_none():
    masked, plain = walk(), walk(action_masks=None)
    for first, second, sums in ((masked, plain, [2] * 4 + [3] * 4), (plain, masked, [3] * 4 + [2] * 4)):
        replay = Replay(first, 10, torch.device("cpu"))
        replay.add(Transitions.of(second))
        assert replay.data.action_masks.sum(1).tolist() == sums


@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize("policy", [None, Clock()])
def test_collect_reads_masks_carries_state_and_keeps_costs(wrapping, policy):
    data = Dataset.collect(WRAPPINGS[wrapping](Walk), policy, 60)
    np.testing.assert_array_equal(data.action_masks, BANNED[data.observations % 3])
    known = data.next_observations < (5 if wrapping == "single" else 4)
    np.testing.assert_array_equal(data.next_action_masks[known], BANNED[data.next_observations[known] % 3])
    np.testing.assert_array_equal(data.costs, 0.5 * (data.actions > 0))
    assert policy is None or (data.actions == (data.observations + 1) % 3).all()


def test_a_policy_that_ignores_the_masks_leaves_none():
    with pytest.warns(DataWarning, match="keeps no masks"):
        assert Dataset.collect(Walk(), lambda _: 0, 5).action_masks is None
