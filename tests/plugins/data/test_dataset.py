import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from dualrl_plugins import Dataset
from dualrl_plugins.data.dataset import DataWarning
from dualrl_plugins.data.summary import summarize


def test_import_loads_no_torch_or_data_extra():
    code = "import sys, dualrl_plugins.data.summary; print({'torch', 'pyarrow', 'h5py'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_arrays_are_neither_copied_nor_widened():
    observations, rewards = np.zeros((4, 2), np.float32), np.ones(4, np.float32)
    data = Dataset(observations, np.zeros(4, np.int8), rewards, observations).for_env()
    assert data.observations is observations
    assert data.rewards is rewards
    assert data.actions.dtype == np.int8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": [0, np.nan, 0]}, "rewards, row 1"),
        ({"observations": [[0.0], [0], [np.inf]]}, "observations, row 2"),
        ({"observations": {"x": [0, np.nan, 0]}}, "observations/x, row 1"),
        ({"observations": [[0], [0, 1], [0]]}, "observations, row 1"),
        ({"actions": [0, 1]}, "actions has 2 rows, but observations has 3"),
        ({"actions": ["a", "b", "c"]}, "actions must hold numbers"),
        ({"rewards": np.zeros((3, 2))}, "one number per row"),
        ({"terminations": [0, 0, 2]}, "terminations, row 2"),
        ({"next_observations": np.zeros((3, 2))}, "next_observations has rows of shape"),
        ({"action_space": spaces.Discrete(1)}, "actions, row 1"),
        ({"actions": [0, 0, 0.5], "action_space": spaces.Discrete(2)}, "actions, row 2"),
        ({"observation_space": spaces.Box(0, 1.5, (1,))}, "observations, row 2"),
        ({"observation_space": spaces.Box(0, 9, (2,))}, "do not fit"),
        (
            {"initial_observations": [7], "observation_space": spaces.Discrete(3)},
            "initial_observations, row 0",
        ),
        ({"observations": [], "actions": []}, "empty"),
    ],
)
def test_bad_data_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        Dataset(**{"observations": [0, 1, 2], "actions": [0, 1, 0]} | change)


def test_imitation_data_needs_only_observations_and_actions(tmp_path):
    Dataset([0, 1, 2], [0, 1, 0]).save(tmp_path / "pairs.npz")
    data = Dataset.load(tmp_path / "pairs.npz").for_env()
    assert (len(data), data.next_observations, data.start_observations()) == (3, None, None)
    assert data.terminations.tolist() == data.truncations.tolist() == [False] * 3


@pytest.mark.filterwarnings("ignore::dualrl_plugins.data.dataset.DataWarning")
@given(st.lists(st.tuples(st.integers(1, 4), st.booleans()), max_size=6))
def test_implied_next_observations_stay_inside_episodes(episodes):
    episodes = [*episodes, (2, True)]
    rows = [
        (10 * index + step, step == length - 1 and ends, step == length - 1 and not ends)
        for index, (length, ends) in enumerate(episodes)
        for step in range(length)
    ]
    states, terminations, truncations = map(np.array, zip(*rows, strict=True))
    data = Dataset(states, states, np.ones(len(rows)), terminations=terminations, truncations=truncations)
    assert data.observations.tolist() == states[~truncations].tolist()
    assert (data.next_observations == data.observations + ~data.terminations).all()
    assert data.terminations.sum() == terminations.sum()
    assert data.dropped_rows == truncations.sum()
    assert data.episode_returns().tolist() == [length for length, ends in episodes if ends or length > 1]


def test_dropped_rows_are_reported():
    with pytest.warns(DataWarning, match="Left out 1 rows"):
        data = Dataset([0, 1, 2], [0, 0, 0], terminations=[0, 0, 0])
    assert data.truncations.tolist() == [False, True]
    assert "1 rows were left out" in str(summarize(data))


def test_inferred_spaces():
    data = Dataset([[0, 2], [1, 0]], [-1.0, 1.0]).for_env()
    assert data.observation_space == spaces.MultiDiscrete([2, 3])
    assert data.action_space == spaces.Box(-1, 1, (1,))
    assert data.actions.shape == (2, 1)
    data = Dataset([0, 1], [[0], [2]], next_observations=[1, 4]).for_env()
    assert (data.observation_space, data.action_space) == (spaces.Discrete(5), spaces.Discrete(3))


def test_data_for_another_table_is_refused():
    with pytest.raises(ValueError, match=r"made for Discrete\(16\)"):
        Dataset.uniform("FrozenLake-v1", 10).for_env("FrozenLake8x8-v1")


def test_start_observations(log):
    plain = Dataset(log.observations, log.actions, None, log.next_observations, log.terminations)
    starts = np.append(True, (log.terminations | log.truncations)[:-1])
    np.testing.assert_array_equal(plain.start_observations(), log.observations[starts])
    order = np.random.default_rng(0).permutation(len(log))
    shuffled = Dataset(
        log.observations[order],
        log.actions[order],
        None,
        log.next_observations[order],
        log.terminations[order],
    )
    assert shuffled.start_observations() is None


def test_slices_concatenate_to_the_whole(log, assert_same):
    assert_same(
        Dataset.concatenate([log.episodes(0), log.episodes([1, 2]), log.episodes(slice(3, None))]), log
    )


def test_split_shares_out_whole_episodes_or_rows(log):
    first, second = log.split(0.75, seed=1)
    assert first.n_episodes == round(0.75 * log.n_episodes)
    assert sorted([*first.episode_returns(), *second.episode_returns()]) == sorted(log.episode_returns())
    assert [len(part) for part in Dataset.uniform("Taxi-v4", 100).split(0.8)] == [80, 20]


def test_concatenation_chains_no_episodes():
    part = Dataset([0, 1], [0, 0], [1, 1], [1, 0])
    assert Dataset.concatenate([part, part]).episode_returns().tolist() == [2, 2]
    assert not part.truncations.any()
    with pytest.raises(ValueError, match="rewards cannot be joined"):
        Dataset.concatenate([part, Dataset([0, 1], [0, 0], None, [1, 0])])


def test_summary_of_clean_data_has_no_warnings(log):
    summary = summarize(log)
    assert summary.warnings == []
    assert summary.facts["Episodes"] == str(log.n_episodes)
    assert f"mean {len(log) / log.n_episodes:.5g}" in summary.facts["Returns"]


def test_summary_shows_suspicious_signs(log):
    ended = log.terminations | log.truncations
    assert "time-outs?" in str(summarize(Dataset(log.observations, log.actions, terminations=ended)))
    text = str(summarize(Dataset(log.observations, 0 * log.actions, 0 * log.rewards, log.observations)))
    for sign in ("Every reward is 0", "actions never change", "logged twice", "no start states"):
        assert sign in text
    text = str(summarize(Dataset([0, 1], [0, 1], [0, 1], [1, 2]).for_env(gym.make("FrozenLake-v1"))))
    for sign in ("2 of 16 states, 2 of 64 pairs", "1 states are dead ends", "2 of the actions are never"):
        assert sign in text
