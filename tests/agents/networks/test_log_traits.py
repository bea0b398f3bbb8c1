"""What the defaults read off a log."""

import io

import numpy as np
import pytest
from gymnasium.spaces import Box

from dualrl_agents import DualV
from dualrl_plugins import Dataset
from dualrl_plugins.solvers.log_traits import early_ends, exploring_share, hidden_steps


def log_with(lengths, terminated):
    rng, lasts = np.random.default_rng(0), np.cumsum(lengths) - 1
    rows = np.arange(lasts[-1] + 1)
    here, actions = rng.uniform(-1, 1, (2, len(rows), 1)).astype(np.float32)
    ended = np.isin(rows, lasts[np.array(terminated, bool)])
    return Dataset(here, actions, here[:, 0], np.roll(here, -1, 0), ended, np.isin(rows, lasts) & ~ended)


@pytest.mark.parametrize(
    ("lengths", "terminated", "share"),
    [
        ([2, 3, 5], [1, 0, 1], 0.2),
        ([4, 4], [1, 1], 0),
        ([24] * 40 + [50], [1] * 41, 0),
        ([28, 30, 31], [1, 1, 1], 0),
        ([1, 1, 1], [1, 1, 1], 0),
        ([3, 1, 4], [1, 1, 0], 0.5),
    ],
)
def test_only_a_termination_before_the_horizon_is_an_early_end(lengths, terminated, share):
    assert early_ends(log_with(lengths, terminated)) == pytest.approx(share)


def test_early_ends_reach_the_objective_and_outlast_the_log():
    agent = DualV("MlpPolicy", dataset=log_with([10, 30], [1, 0])).learn(1)
    agent.save(file := io.BytesIO())
    file.seek(0)
    assert [one.learner.objective.progress.early_ends.item() for one in (agent, DualV.load(file))] == [
        0.25
    ] * 2


def test_constant_columns_by_the_thousand_change_nothing():
    rng, found = np.random.default_rng(0), []
    states = rng.normal(size=(1200, 2)).astype(np.float32)
    actions = np.tanh(states[:, :1]) / 2 + rng.uniform(-0.3, 0.3, (1200, 1)).astype(np.float32)
    moods = rng.normal(size=60).repeat(20)  # hidden, and the same all through an episode
    for padded in states, np.pad(states, [(0, 0), (0, 1100)]):
        log = Dataset(padded, actions, moods, np.roll(padded, -1, 0), truncations=np.arange(1200) % 20 == 19)
        spaces = Box(-9, 9, padded.shape[1:]), Box(-1, 1, (1,))
        found.append((hidden_steps(log, *spaces), exploring_share(log, *spaces)))
    assert found[0][0] > 10 and found[1] == pytest.approx(found[0], rel=0.15)
