from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dualrl_plugins.evaluation.statistics import estimate, interquartile_mean
from dualrl_plugins.runs.settings import read_settings
from dualrl_plugins.sweeps.grid import check_runs, expand

BASE = {"agent": "cdpo", "env": "dualrl/NChain-v0"}


def jobs(config):
    return expand(read_settings(config), Path("/runs/chains"))


def test_tasks_methods_grid_and_seeds_multiply():
    found = jobs(
        BASE
        | {
            "tasks": [{"name": "short", "timesteps": 5}, {"env": "Taxi-v4", "timesteps": 9}],
            "methods": [{"name": "greedy", "eta": 0}, {"agent": "psrl"}],
            "grid": {"gamma": [0.5, 0.9]},
            "seeds": [3, 4],
            "wandb": "project",
        }
    )
    assert len({job.settings["out"] for job in found}) == len(found) == 16
    assert {job.task for job in found} == {"short", "Taxi-v4"}
    assert {job.method for job in found} == {
        f"{name} gamma={gamma}" for name in ("greedy", "psrl") for gamma in (0.5, 0.9)
    }
    assert found[0].settings.items() >= {"timesteps": 5, "eta": 0, "gamma": 0.5, "seed": 3}.items()
    assert found[1].settings["wandb_group"] == "chains: short: greedy gamma=0.5"


def test_env_arguments_in_the_grid_make_tasks():
    found = jobs(BASE | {"grid": {"env_args": {"n": [4, 5]}, "seed": [7]}})
    assert [(job.task, job.method) for job in found] == [(f"dualrl/NChain-v0 n={n}", "cdpo") for n in (4, 5)]
    assert found[1].settings["env_args"] == {"n": 5} and found[1].settings["seed"] == 7


def test_a_folder_follows_the_settings_and_the_data_alone(tmp_path):
    def folder(**changes):
        return jobs(BASE | {"dataset": data, "eta": 0.1} | changes)[0].settings["out"]

    (data := tmp_path / "data.npz").write_text("one")
    first = folder()
    assert first == folder(seeds=3, wandb="p", grid={"eta": [0.1, 0.2]}) != folder(eta=0.2)
    data.write_text("another")
    assert folder() != first


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": {"etaa": [1]}}, "Did you mean 'eta'"),
        ({"env": None, "envv": "Taxi-v4"}, "Did you mean 'env'"),
        ({"grid": {"eta": 1}}, "grid.eta must be a list"),
        ({"grid": {"env": ["Taxi-v4", "Nope-v0"]}}, "Nope"),
        ({"method": [{"eta": 1}]}, "Did you mean 'methods'"),
        ({"seeds": 0}, "seeds must be"),
        ({"seeds": 10**12}, "past the limit"),
        ({"methods": ["cdpo"]}, "must be a table"),
        ({"methods": [{"name": "cdpo", "eta": 1}, {}]}, "Name them apart"),
        ({"metric": "eval/mean_reward"}, "Did you mean 'metrics'"),
    ],
)
def test_a_bad_sweep_is_refused_before_it_starts(change, message):
    with pytest.raises(ValueError, match=message):
        check_runs([job.settings for job in jobs(BASE | change)])


@given(st.lists(st.floats(-1e3, 1e3), min_size=1, max_size=30))
def test_the_interquartile_mean_is_scipys_trimmed_mean(scores):
    assert interquartile_mean(scores) == pytest.approx(stats.trim_mean(scores, 0.25), abs=1e-9)


def test_the_interval_is_scipys_bootstrap_and_a_nan_is_not_trimmed_away():
    scores = np.random.default_rng(0).exponential(size=20)
    theirs = stats.bootstrap(
        [scores], lambda x, axis: stats.trim_mean(x, 0.25, axis), method="percentile", random_state=0
    )
    assert estimate(scores)[1:] == pytest.approx(theirs.confidence_interval, rel=0.1)
    assert np.isnan(estimate([1, 2, 3, np.nan])).all()
