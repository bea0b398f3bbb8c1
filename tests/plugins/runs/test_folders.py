"""Nothing that is in a run's folder, or that a run has learned, is lost."""

import errno
import os
import re
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from dualrl_plugins import Dataset, load_model, sweep, train
from dualrl_plugins.runs.folder import RunFolder
from dualrl_plugins.runs.supervisor import Interrupted, Supervisor

LAKE = {"agent": "psrl", "env": "FrozenLake-v1", "timesteps": 20, "log_every": 5, "eval_episodes": 1}
LAKE |= {"eval_every": 10}
BASELINE = LAKE | {"agent": "sb3:dqn", "buffer_size": 20}


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def steps(folder):
    return [row["step"] for row in RunFolder(folder).read_metrics()]


def stop_at(patch, step):
    dump = Supervisor.dump

    def dump_and_stop(self, n_episodes):
        dump(self, n_episodes)
        self.stop_signal = signal.SIGTERM if self.num_timesteps >= step else None

    patch.setattr(Supervisor, "dump", dump_and_stop)


def test_a_finished_baseline_is_not_started_again(tmp_path):
    train(BASELINE | {"out": tmp_path})
    before = files(tmp_path)
    with pytest.raises(ValueError, match="cannot be made longer"):
        train({"out": tmp_path, "timesteps": 40}, resume=True)
    assert files(tmp_path) == before


def test_a_stopped_baseline_starts_again_with_a_warning_and_keeps_what_it_had(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        stop_at(patch, 15)
        train(BASELINE | {"out": tmp_path})
    before = files(tmp_path)
    with pytest.warns(UserWarning, match="starts again.*attempt-1"):
        train({"out": tmp_path}, resume=True)
    assert files(tmp_path / "attempt-1") == {name: before[name] for name in ("model.zip", "metrics.jsonl")}
    assert steps(tmp_path) == [5, 10, 15, 20]


@pytest.mark.filterwarnings("ignore:No checkpoint")
@pytest.mark.parametrize(("config", "stop"), [(LAKE, None), (LAKE, 15), (BASELINE, None)])
def test_the_file_that_a_full_disk_sends_elsewhere_holds_the_whole_run(tmp_path, monkeypatch, config, stop):
    out, flush = tmp_path / "run", RunFolder.flush

    def flush_one_row(self):
        if steps(out):
            raise OSError(errno.ENOSPC, "No space left on device")
        flush(self)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="safe at") as error:
        patch.setattr(tempfile, "tempdir", str(tmp_path))
        patch.setattr(RunFolder, "flush", flush_one_row)
        if stop:
            stop_at(patch, stop)
        train(config | {"out": out})
    assert steps(out) == [5]
    shutil.move(*re.search(r"safe at (.*?): .* move it to (.*), and", str(error.value)).groups())
    result = train({"out": out}, resume=True)
    rows = RunFolder(out).read_metrics()
    assert steps(out) == [5, 10, 15, 20] and rows[-1] == result == RunFolder(out).read_result()
    assert [row["step"] for row in rows if "eval/mean_reward" in row] == [10, 20]
    assert not (out / "attempt-1").exists()


def test_the_users_own_config_is_kept(tmp_path):
    text = '# my notes\nagent = "psrl"\nenv = "FrozenLake-v1"\neval_episodes = 0\ntimesteps = 5\n'
    (own := tmp_path / "config.toml").write_text(text := f"{text}out = '{tmp_path}'\n")
    train(own)
    assert train({"out": tmp_path, "timesteps": 8}, resume=True)["step"] == 8
    assert own.read_text() == text and RunFolder(tmp_path).read_config()["timesteps"] == 8


def test_the_users_own_config_outlives_a_run_that_cannot_start(tmp_path):
    (own := tmp_path / "config.toml").write_text("# mine")
    with pytest.raises(ValueError, match="demonstrations"):
        train({"agent": "il-q", "env": "Taxi-v4", "out": tmp_path})
    assert files(tmp_path) == {own.name: b"# mine"}


def test_notes_in_a_runs_config_are_kept(tmp_path):
    train(LAKE | {"out": tmp_path})
    config = tmp_path / "config.toml"
    config.write_text(noted := "# my notes\n" + config.read_text())
    train({"out": tmp_path, "timesteps": 25}, resume=True)
    assert (tmp_path / "config.edited-1.toml").read_text() == noted


@pytest.mark.parametrize("name", ["model.zip", ".state.json", "result.json", "metrics.jsonl", "config.toml"])
def test_a_damaged_file_is_named_and_nothing_is_changed(tmp_path, name):
    train(LAKE | {"out": tmp_path})
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:9] + b"\n")
    before = files(tmp_path)
    with pytest.raises(ValueError, match=re.escape(name)):
        train({"out": tmp_path, "timesteps": 20 + (name == "metrics.jsonl")}, resume=True)
    assert files(tmp_path) == before


def test_a_finished_run_whose_model_is_gone_is_not_started_again(tmp_path):
    train(LAKE | {"out": tmp_path})
    (tmp_path / "model.zip").unlink()
    with pytest.raises(FileNotFoundError, match=r"model\.zip"):
        train({"out": tmp_path, "timesteps": 40}, resume=True)
    assert steps(tmp_path) == [5, 10, 15, 20]


@pytest.mark.parametrize("by_path", [False, True])
def test_a_minari_dataset_that_is_made_again_is_other_data(tmp_path, monkeypatch, by_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(root := tmp_path / "minari"))
    config = LAKE | {"dataset": str(root / "lake/log-v0") if by_path else "lake/log-v0"}

    def make_and_sweep(seed):
        shutil.rmtree(root, ignore_errors=True)
        Dataset.collect("FrozenLake-v1", n_steps=20, seed=seed).save_minari("lake/log-v0")
        (run,) = sweep(config, tmp_path / "sweep", workers=0, report=False).runs
        assert run.result
        return run.folder.path

    first = make_and_sweep(0)
    assert train({"out": first, "timesteps": 21}, resume=True)["step"] == 21
    assert make_and_sweep(1) != first
    with pytest.raises(ValueError, match="is not the dataset"):
        train({"out": first, "timesteps": 22}, resume=True)


def test_a_tilde_is_the_home_folder_for_every_command(dualrl, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert not dualrl("train psrl --env FrozenLake-v1 --timesteps 2 --eval-episodes 0 --out=~/run").code
    assert not dualrl("evaluate ~/run --episodes 1").code
    assert not dualrl("train --config=~/run/config.toml").code
    assert os.listdir() == ["home"]  # noqa: PTH208


@pytest.mark.filterwarnings("ignore:.*has no setting")
@pytest.mark.parametrize("name", ["version_1_network", "version_1_table"])
def test_a_run_of_the_first_release_evaluates_and_goes_on(dualrl, tmp_path, name):
    out = shutil.copytree(Path(__file__).parent / "fixtures" / name, tmp_path / "run")
    first = RunFolder(out).read_metrics()[0]
    assert not dualrl("evaluate run --episodes 1").code
    train({"out": out, "timesteps": 6}, resume=True)
    assert load_model(out).num_timesteps == 6 and RunFolder(out).read_metrics()[0] == first
