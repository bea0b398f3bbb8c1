import re

import gymnasium as gym
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dualrl_plugins import Dataset
from dualrl_plugins.data.formats import delimited

pytestmark = pytest.mark.filterwarnings("ignore::dualrl_plugins.data.dataset.DataWarning")

CLEAN = """\
episode,obs_0,obs_1,action,reward,terminated
a,0.5,-1.25,0,1.5,false
a,1.5,2.125,1,0,true
b,2.5,1e-3,1,-2,false
b,3.5,4,0,1,false
b,4.5,5,1,1,false
"""


def semicolons(text):
    return text.replace(",", ";").replace(".", ",")


def quoted(text):
    return re.sub(r"[^,\n]+", r'"\g<0>"', text)


SAVED_AS = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace(",", "\t"),
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": semicolons,
    "quoted decimal commas": lambda text: quoted(text).replace(".", ","),
    "upper case": str.upper,
    "spaces": lambda text: text.replace(",", " , ").replace("obs_", "Obs "),
    "blank rows": lambda text: text.replace("\nb", "\n\n,,,,,\n \nb") + ",,,,,\n",
    "title": lambda text: "Run 7, actions and rewards\n\n" + text,
    "empty last column": lambda text: text.replace("\n", ",\n"),
    "everything": lambda text: ("\ufeffsep=;\nLog;;;;;\n\n" + semicolons(text).upper()).replace("\n", "\r\n"),
}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def load_text(text, **options):
        path = tmp_path_factory.mktemp("csv") / "log.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return Dataset.load(path, **options)

    return load_text


@pytest.fixture
def frame(log):
    columns = {f"obs_{index}": log.observations[:, index] for index in (2, 0, 3, 1)}
    columns |= {f"next_obs_{index}": log.next_observations[:, index] for index in range(4)}
    columns |= {"action": log.actions, "reward": log.rewards, "action_prob": 0.5, "note": "text"}
    lengths = log.episode_lengths()
    return pd.DataFrame(columns).assign(
        terminated=log.terminations,
        truncated=log.truncations,
        episode=np.repeat(np.arange(len(lengths)), lengths),
        step=np.concatenate([np.arange(length) for length in lengths]),
    )


def test_clean_table(load):
    data = load(CLEAN)
    assert data.observations.tolist() == [[0.5, -1.25], [1.5, 2.125], [2.5, 0.001], [3.5, 4]]
    assert data.next_observations[:, 0].tolist() == [1.5, 1.5, 3.5, 4.5]
    assert (data.terminations.tolist(), data.truncations.tolist()) == ([0, 1, 0, 0], [0, 0, 0, 1])
    assert (data.episode_returns().tolist(), data.dropped_rows) == ([1.5, 0], 1)


@pytest.mark.parametrize("change", SAVED_AS)
def test_as_a_spreadsheet_saves_it(load, assert_same, change):
    assert_same(load(SAVED_AS[change](CLEAN)), load(CLEAN))


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=5), st.booleans())
def test_numbers_are_read_exactly(load, values, european):
    text = "obs,action\n" + "".join(f"{value!r},0\n" for value in values)
    assert load(semicolons(text) if european else text).observations.tolist() == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("-2", "NaN"), r"rewards \(column reward\), row 2"),
        (CLEAN.replace(",4,0,1,", ",4,0,,"), r"reward\), row 3: the cell is empty"),
        (CLEAN.replace(",4,0,", ",4,,"), r"action\), row 3: the cell is empty"),
        (CLEAN.replace("4.5", "4.5kg"), "row 4: '4.5kg' is not a number"),
        (CLEAN.replace("b,2.5", ",2.5"), r"episode\), row 2"),
        (CLEAN[:-12], "Line 6 .* cut short"),
        (CLEAN.replace("action", "u"), "No column holds the actions: the columns are episode, obs_0"),
        (CLEAN.replace("obs_1", "state"), "unclear .* obs_0, state"),
        (CLEAN.replace("obs_1", "obs_0"), "unclear"),
        ("obs;action\n1.234;0\n", "row 0: in '1.234'.*thousands"),
        ("obs;action\n0,5;0\n1.5;0\n", "row 1.*thousands"),
        ("obs,action\n(2),0\n", "not a number"),
        (b"obs,action\n\xe9,0\n", "not UTF-8"),
        ('obs,action\n"1,234",0\n', "thousands"),
        ("obs,action\n", "empty"),
        ("", "empty"),
        (CLEAN.encode("utf-16"), "UTF-8"),
    ],
)
def test_bad_tables_are_explained(load, text, message):
    with pytest.raises(ValueError, match=message):
        load(text)


@pytest.mark.parametrize(
    "text",
    [
        'obs,action\n"1,234.5",0\n"2,000",0',
        "obs;action\n1.234,5;0\n2.000;0",
        "obs;action\n1\xa0234,5;0\n2 000;0",
    ],
)
def test_thousands_separators_where_the_table_makes_them_plain(load, text):
    assert load(text).observations.tolist() == [1234.5, 2000]


def test_explicit_columns(load):
    text = "Run,X,V,Force,Paid,Crashed\n1,0.5,2,1,3,no\n1,1.5,3,0,4,yes\n"
    columns = {"actions": "force", "rewards": "Paid", "episodes": "Run", "terminations": "Crashed"}
    assert load(text, columns=columns | {"observations": ["V", "X"]}).observations.tolist() == [
        [2, 0.5],
        [3, 1.5],
    ]
    data = load(text, columns=columns | {"observations": {"place": "X", "speed": ["V"]}})
    assert data.next_observations["speed"].tolist() == [[3], [3]]
    with pytest.raises(ValueError, match="no column 'Y'"):
        load(text, columns=columns | {"observations": "Y"})
    with pytest.raises(ValueError, match="'prize' is not one of"):
        load(text, columns={"prize": "Paid"})


def test_frames_and_parquet(frame, log, assert_same, tmp_path):
    frame.to_parquet(tmp_path / "log.parquet")
    assert_same(Dataset.load(tmp_path / "log.parquet"), log)
    for table in (frame, frame.to_dict("list"), pa.table(frame), frame.astype({"episode": "category"})):
        assert_same(Dataset.from_frame(table), log)
    (tmp_path / "log.parquet").write_bytes((tmp_path / "log.parquet").read_bytes()[:-50])
    with pytest.raises(ValueError, match="cut short"):
        Dataset.load(tmp_path / "log.parquet")


def test_vectors_in_cells(log, load, tmp_path):
    frame = pd.DataFrame({"obs": list(log.observations), "action": log.actions})
    frame.to_parquet(tmp_path / "log.parquet")
    for data in (Dataset.from_frame(frame), Dataset.load(tmp_path / "log.parquet"), load(frame.to_csv())):
        np.testing.assert_allclose(data.observations, log.observations, atol=1e-7)
    with pytest.raises(ValueError, match="row 1: its length"):
        Dataset.from_frame({"obs": [[0, 1], [0]], "action": [0, 0]})


def test_dicts_and_images_in_cells():
    cells = [{"image": np.full((2, 2, 3), value, np.uint8), "speed": value} for value in range(3)]
    data = Dataset.from_frame(pd.DataFrame({"obs": cells, "action": 0}))
    assert data.observations["image"][:, 0, 0, 0].tolist() == data.observations["speed"].tolist() == [0, 1, 2]
    assert data.observations["image"].dtype == np.uint8


def test_a_done_column_needs_the_env(frame, log, cartpole, assert_same):
    frame = frame.assign(done=frame.terminated | frame.truncated).drop(columns="terminated")
    assert_same(Dataset.from_frame(frame), log)
    frame = frame.drop(columns="truncated")
    assert Dataset.from_frame(frame).ambiguous
    assert_same(Dataset.from_frame(frame, cartpole), log)
    unflagged = Dataset.from_frame(frame.drop(columns="done"), cartpole)
    assert_same(unflagged.episodes(slice(-1)), log.episodes(slice(-1)))
    assert not unflagged.terminations[-1]  # the log may just have stopped
    with pytest.raises(ValueError, match="not episodes in order"):
        Dataset.from_frame(frame.drop(columns="step").sample(frac=1, random_state=0), cartpole)


def test_rows_in_any_order(frame, assert_same):
    frame = frame.loc[:, ~frame.columns.str.startswith("next")]
    ordered = Dataset.from_frame(frame)
    for mixed in (
        frame.sort_values(["step", "episode"]),
        frame.sort_values(["episode", "step"], ascending=[True, False]),
    ):
        assert_same(Dataset.from_frame(mixed), ordered)
    with pytest.raises(ValueError, match="interleaved"):
        Dataset.from_frame(frame.sort_values("step").drop(columns="step"))


@pytest.mark.parametrize("without", [[], ["step"]])
def test_logs_pasted_together_reuse_their_labels(frame, log, assert_same, without):
    data = Dataset.from_frame(pd.concat([frame, frame]).drop(columns=without))
    assert_same(data, Dataset.concatenate([log, log]))


def test_missing_steps_are_not_bridged():
    table = {"episode": [0] * 5, "step": [0, 1, 3, 4, 5], "obs": [0, 1, 3, 4, 5], "action": [0] * 5}
    data = Dataset.from_frame(table | {"terminated": [0, 0, 0, 0, 1]})
    assert (data.observations.tolist(), data.next_observations.tolist()) == ([0, 3, 4, 5], [1, 4, 5, 5])
    assert data.start_observations().tolist() == [0]
    with pytest.raises(ValueError, match="row 2: steps are missing"):
        Dataset.from_frame(table, gym.make("FrozenLake-v1"))


@pytest.mark.parametrize(("cell", "reward"), [("7", 7), ("0.5", 0.5), ('"0,5"', 0.5), ("−2", -2)])
def test_a_late_cell_may_differ_from_the_first_batch(load, monkeypatch, cell, reward):
    monkeypatch.setattr(delimited, "LONGEST_LINE", 64)
    dataset = load("obs,action,reward,terminated\n" + "1,0,3,true\n" * 50 + f"1,0,{cell},true\n")
    assert dataset.rewards.tolist() == [3] * 50 + [reward]


def test_labels_that_look_like_one_number_stay_apart(load):
    dataset = load("episode,obs,next_obs,action,terminated\n1.1,0,1,0,0\n1.10,1,2,0,0\n")
    assert dataset.truncations.tolist() == [True, True]
