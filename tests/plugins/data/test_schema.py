import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from dualrl_plugins import Dataset
from dualrl_plugins.data.schema import Schema
from dualrl_plugins.data.summary import summarize

pytestmark = pytest.mark.filterwarnings("ignore::dualrl_plugins.data.dataset.DataWarning")
FRAME = pd.DataFrame(
    {"plan": ["pro", "NA", None], "spend": [1.5, None, 3.5], "action": ["none", "call", "none"]}
)


def read(frame=FRAME, **options):
    return Dataset.from_frame(frame, one_step=True, **options)


def test_categories_and_empty_cells(tmp_path, assert_same):
    data = read()
    assert data.observations.tolist() == [[0, 1, 0, 1.5, 0], [1, 0, 0, 1.5, 1], [0, 0, 1, 3.5, 0]]
    assert (data.actions.tolist(), data.action_space) == ([1, 0, 1], spaces.Discrete(2))
    assert Schema.from_json(json.loads(json.dumps(data.schema.to_json()))) == data.schema
    FRAME.to_csv(tmp_path / "log.csv")
    FRAME.to_parquet(tmp_path / "log.parquet")
    data.save(tmp_path / "log.npz")
    for path in tmp_path.iterdir():
        loaded = Dataset.load(path, one_step=True)
        assert_same(loaded, data)
        assert loaded.schema.observations == data.schema.observations


def test_few_whole_numbers_and_categories_name_states_and_many_do_not():
    few = read({"plan": ["b", "a"], "stock": [3, 1], "action": [0, 1]}).for_env()
    assert (few.observations.tolist(), few.observation_space) == (
        [[1, 3], [0, 1]],
        spaces.MultiDiscrete([2, 4]),
    )
    many = read({"plan": ["b", "a"], "income": [52_000, 1], "action": [0, 1]}).for_env()
    assert many.observation_space == spaces.Box(-np.inf, np.inf, (3,))


@pytest.mark.parametrize(
    ("logged", "space"), [([0, 12, 24], spaces.Discrete(3)), ([1, 2, 3], spaces.Discrete(3, start=1))]
)
def test_only_logged_actions_exist_until_an_env_says_otherwise(logged, space):
    data = read({"obs": [0, 1, 2], "action": logged})
    assert data.for_env().action_space == space
    assert data.for_env(action_space=spaces.Discrete(25)).actions.tolist() == logged


def test_an_env_takes_no_text_and_no_empty_cells():
    with pytest.raises(ValueError, match="row 1: the cell is empty"):
        read({"obs": [0, None], "action": [0, 1]}, env=gym.make("FrozenLake-v1"))
    with pytest.raises(ValueError, match="actions are text"):
        read({"obs": [0, 1], "action": ["up", "down"]}).for_env("FrozenLake-v1")


def test_numbers_may_be_declared_categories():
    data = read({"zip": [90210, 10001], "action": [0.1, 0.05]}, columns={"categories": ["zip", "action"]})
    assert (data.observations.tolist(), data.schema.actions.labels) == ([1, 0], [[0.05, 0.1]])


def test_a_date_gives_its_day_and_the_cycles_that_the_log_repeats():
    days = pd.date_range("2024-01-01", periods=21).strftime("%d.%m.%Y")
    rows = read(pd.DataFrame({"day": days, "action": 0}), columns={"observations": ["day"]}).observations
    assert rows[:, 0].tolist() == list(range(21))
    np.testing.assert_allclose(rows[7:, 1:], rows[:-7, 1:], atol=1e-5)
    assert rows.shape == (21, 3)


@pytest.mark.parametrize(
    ("actions", "masks", "expected"),
    [
        (
            ["no call", "call"],
            {"allowed_no_call": ["Y", "N"], "allowed_call": [0, 1], "allowed_gift": [1, 1]},
            [[0, 1], [1, 0]],
        ),
        (["call", "none"], {"can_call": [1, 0]}, [[1, 1], [0, 1]]),
        ([0, 12], {"mask_12": [0, 1], "mask_0": [1, 1]}, [[1, 0], [1, 1]]),
        ([0, 2], {"action_mask": [[1, 1, 0], [0, 1, 1]]}, [[1, 1, 0], [0, 1, 1]]),
        ([0, 1], {"mask_1": [0, 1], "mask_0": [1, 1]}, [[1, 0], [1, 1]]),
    ],
)
def test_mask_columns(actions, masks, expected):
    data = read({"x": [0.5, 1.5], "action": actions} | masks)
    assert (data.action_masks.tolist(), data.observations.shape) == (
        np.array(expected, bool).tolist(),
        (2, 1),
    )


def test_a_later_log_takes_the_first_ones_codes(assert_same):
    first, later = read(), FRAME[["action", "spend", "plan"]][:1]
    for data in (read(later).like(first.schema), Dataset.from_frame(later, like=first.schema)):
        assert_same(data, first.episodes(0))
    with pytest.raises(ValueError, match="Column plan, row 0: 'gold' is an unknown category"):
        read(later.assign(plan="gold")).like(first.schema)
    with pytest.raises(ValueError, match="action 'gift'"):
        read(later.assign(action="gift")).like(first.schema)


def test_joined_logs_know_all_their_labels(assert_same):
    halves = [read(rows, columns={"observations": ["plan", "spend"]}) for rows in (FRAME[:2], FRAME[2:])]
    assert_same(Dataset.concatenate(halves), read())
    parts = [read({"obs": [0, 1], "action": [0, 5]}), Dataset([0], [3], None, [0], True)]
    assert Dataset.concatenate(parts).actions.tolist() == [0, 5, 3]


def test_a_row_off_the_logs_beaten_track_is_unfamiliar():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(4000, 1)) + 0.05 * rng.normal(size=(4000, 2))
    sketch = read({"x": rows[:2000, 0], "y": rows[:2000, 1], "action": [0] * 2000}).schema.familiarity
    assert sketch.unfamiliar(rows[2000:]).mean() < 0.02
    assert sketch.unfamiliar(np.array([[1.5, -1.5], [20, 20]])).all()


def test_inspect_shows_the_columns_and_points_at_odd_ones():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(200, 3)), columns=["heat", "flow", "reward"]).assign(
        action="a", order_id=range(200)
    )
    assert summarize(read(frame.assign(action=["a", "b"] * 100))).warnings == []
    frame = frame.assign(litres=3 * frame.flow, site=1, seconds=1.7e9 + 60 * frame.index, paid=frame.reward)
    frame.loc[5:40, "heat"], frame.loc[9, "reward"], frame.loc[9, "paid"] = -9999, -1e9, -1e9
    summary = summarize(read(frame))
    assert (summary.columns["action"], summary.columns["order_id"]) == (
        "action: 1 labels ('a')",
        "not used: bookkeeping",
    )
    for sign in (
        "heat is -9999 in row 5",
        "rewards is -1000000000 in row 9",
        "litres is a copy of flow",
        "paid is a copy of rewards",
        "never change: site",
        "seconds looks like a clock",
    ):
        assert sign in str(summary)


def test_inspect_notices_envs_that_took_turns():
    walks = np.random.default_rng(0).normal(size=(100, 4)).cumsum(axis=0) + 100 * np.arange(4)
    assert "Rows 4 apart" in str(summarize(Dataset(walks.ravel(), [0, 1] * 200, terminations=[0] * 400)))


def test_a_label_typed_in_several_ways_is_one_label():
    data = read({"obs": [0.5] * 5, "action": ["call", "CALL", "call.", "call", "none"]})
    assert (data.schema.actions.labels, data.actions.tolist()) == ([["call", "none"]], [0, 0, 0, 0, 1])


def test_percentages_are_numbers_to_observe_and_labels_to_choose():
    data = read({"share": ["5%", "12.5 %", "n/a"], "action": ["5%", "10%", "none"]})
    assert data.observations[:2].tolist() == [[pytest.approx(0.05), 0], [0.125, 0]]
    assert data.schema.actions.labels == [["10%", "5%", "none"]]
