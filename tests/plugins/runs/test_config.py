import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dualrl_plugins import train
from dualrl_plugins.runs.config import RunConfig, agent_settings
from dualrl_plugins.runs.labels import label_runs
from dualrl_plugins.runs.settings import parse_flags, parse_value, read_settings, to_toml

TEXT = 'agent = "dual-v"\nenv = "Taxi-v4"\neval-every = 5\nalpha = 1e-2\n[env_args]\nis_rainy = true\n'
SETTINGS = {
    "agent": "dual-v",
    "env": "Taxi-v4",
    "eval_every": 5,
    "alpha": 0.01,
    "env_args": {"is_rainy": True},
}
scalars = (
    st.none()
    | st.booleans()
    | st.integers(-(2**62), 2**62)
    | st.floats(allow_nan=False, allow_infinity=False)
)
keys = st.text("abc_", min_size=1)
values = st.recursive(
    scalars | st.text("ab \"'\\\n[é"),
    lambda inner: st.lists(inner) | st.dictionaries(keys, inner),
    max_leaves=5,
)


@pytest.mark.parametrize(
    "content", [TEXT.replace("true", '"TRUE"').encode(), TEXT.replace("\n", "\r\n").encode("utf-8-sig")]
)
def test_files_and_flags_set_the_same_fields(tmp_path, content):
    (tmp_path / "run.toml").write_bytes(content)
    flags = ["--agent=dual-v", "--env", "Taxi-v4", "--env-args.is_rainy", "--eval-every", "5", "--alpha=.01"]
    assert read_settings(tmp_path / "run.toml") == parse_flags(flags)[0] == SETTINGS


@pytest.mark.parametrize(
    ("content", "cause"), [(TEXT.encode("utf-16"), "UTF-8"), (b"a = 1\nb = 0,5", "line 2")]
)
def test_an_unreadable_file_names_the_cause(tmp_path, content, cause):
    (tmp_path / "run.toml").write_bytes(content)
    with pytest.raises(ValueError, match=f"run.toml.*{cause}"):
        read_settings(tmp_path / "run.toml")


@given(st.dictionaries(keys, values, max_size=4))
def test_settings_survive_toml(settings):
    assert read_settings(tomllib.loads(to_toml(settings))) == settings


@given(scalars | st.lists(scalars))
def test_values_are_read_as_a_wandb_agent_writes_them(value):
    assert repr(parse_value(str(value))) == repr(value)


@pytest.mark.parametrize("text", ["chi2", "8x8", "2024-01-02", "__import__('os')", "a b", "", "{[]: 1}"])
def test_other_values_stay_text(text):
    assert parse_value(text) == text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"alhpa": 1}, "Did you mean 'alpha'"),
        ({"Timesteps": 1}, "Did you mean 'timesteps'"),
        ({"eta": 1}, "'eta' for dual-v"),
        ({"timesteps": 0}, "timesteps must be"),
        ({"seed": True}, "seed must be"),
        ({"env": 3}, "env must be text"),
        ({"loggers": "wandb"}, "loggers must be a list"),
        ({"env": None}, "nothing to learn from"),
        ({"agent": "sb3:sca"}, "Known: .*sb3:sac"),
    ],
)
def test_bad_settings_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        RunConfig.of(SETTINGS | change)


def test_an_agent_that_takes_anything_is_not_checked():
    assert agent_settings(lambda policy, env, **settings: None) == set()
    assert agent_settings(lambda policy, env, rate=1: None) == {"policy", "env", "rate"}


def test_labels_show_only_what_differs():
    base = {"agent": "a", "env": "E", "dataset": "/data/x.npz", "gamma": 0.9}
    runs = [
        base | {"eta": 1, "seed": 0},
        base | {"eta": 1, "seed": 1},
        base | {"eta": 2},
        base | {"agent": "b"},
    ]
    assert label_runs(runs) == [("E x.npz", method) for method in ("a eta=1", "a eta=1", "a eta=2", "b")]


@pytest.mark.parametrize(
    "change",
    [
        {"env_args": {"n": 3}},
        {"eval_every": 5},
        {"eval_episodes": 3},
        {"final_episodes": 3},
        {"eval_every": 5, "eval_episodes": 0, "env": "Taxi-v4"},
        {"columns": {"actions": "a"}, "env": "Taxi-v4", "dataset": "random:9"},
        {"one_step": True, "env": "Taxi-v4", "dataset": "random:9"},
        {"checkpoint_seconds": 5},
        {"wandb_group": "mine"},
    ],
)
def test_a_setting_with_no_effect_is_refused(change):
    with pytest.raises(ValueError, match=f"^{next(iter(change))} has no effect"):
        train({"agent": "dual-v", "dataset": "log.npz"} | change)


def test_a_setting_that_is_given_twice_is_refused(dualrl):
    assert "agent is given twice" in dualrl("train dual-v --agent cdpo --env Taxi-v4").err
