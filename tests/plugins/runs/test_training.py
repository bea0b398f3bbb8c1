import errno
import multiprocessing
import os
import random
import signal
import tempfile
import time
import zipfile
from pathlib import Path

import gymnasium as gym
import pytest

from dualrl_agents import DualV
from dualrl_plugins import Dataset, cli, load_model, train
from dualrl_plugins.runs import supervisor
from dualrl_plugins.runs.build import agent_arguments
from dualrl_plugins.runs.config import RunConfig
from dualrl_plugins.runs.folder import RunFolder
from dualrl_plugins.runs.settings import to_toml

NETWORK = {"agent": "dual-v", "env": "CartPole-v1", "dataset": "random:300", "batch_size": 8}
NETWORK |= {
    "policy_kwargs": {"net_arch": [8]},
    "timesteps": 40,
    "log_every": 5,
    "eval_every": 20,
    "eval_episodes": 1,
}
TABLE = {"agent": "dual-q", "env": "FrozenLake-v1", "dataset": "uniform:2000", "solver": "semi_gradient"}
ONLINE = {"agent": "cdpo", "env": "dualrl/NChain-v0", "timesteps": 10**9, "log_every": 50, "eval_episodes": 0}
DISK_FULL = OSError(errno.ENOSPC, "No space left on device")


def contents(folder):
    """The model's bytes, and the metrics but for the clock."""
    with zipfile.ZipFile(folder / "model.zip") as model:
        members = [model.read(name) for name in model.namelist()]
    rows = RunFolder(folder).read_metrics()
    return members, [
        {key: value for key, value in row.items() if not key.startswith("time/")} for row in rows
    ]


def launch(config, folder):
    """`dualrl train --resume` in a process of its own, forked from one that has done the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["dualrl_plugins.runs.training", "dualrl_agents.dual.agents", "dualrl_plugins.cli"]
    )
    (file := folder.with_suffix(".toml")).write_text(to_toml(config))
    process = context.Process(
        target=cli.main, args=(["train", "--config", str(file), "--out", str(folder), "--resume"],)
    )
    process.start()
    return process


def wait_for(condition, process):
    while process.is_alive() and not condition():
        time.sleep(0.002)


def test_the_resolved_config_gives_the_same_run_again(tmp_path):
    result = train(NETWORK | {"out": tmp_path / "first"})
    config = RunFolder(tmp_path / "first").read_config()
    assert config["policy"] == "MlpPolicy" and config["divergence"] == "chi2" and "out" not in config
    train(config | {"out": tmp_path / "second"})
    assert contents(tmp_path / "first") == contents(tmp_path / "second")
    rows = RunFolder(tmp_path / "first").read_metrics()
    assert [row["step"] for row in rows] == list(range(5, 41, 5)) and rows[-1] == result
    assert [row["step"] for row in rows if "eval/mean_reward" in row] == [20, 40]


def test_nothing_is_written_without_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    train({"agent": "sb3:dqn", "env": "CartPole-v1", "timesteps": 5, "buffer_size": 5, "eval_episodes": 1})
    assert not [path for path in tmp_path.iterdir() if not path.name.startswith("torchinductor")]


def test_learning_time_leaves_out_evaluations(monkeypatch):
    evaluate = supervisor.evaluate
    monkeypatch.setattr(
        supervisor, "evaluate", lambda *given, **named: time.sleep(0.3) or evaluate(*given, **named)
    )
    result = train(NETWORK | {"timesteps": 3, "eval_every": 1, "final_episodes": 2})
    assert 0 < result["time/learning_seconds"] < result["time/time_elapsed"] - 0.9
    assert result["eval/episodes"] == 2


def test_kills_at_random_moments_change_nothing(tmp_path):
    config = NETWORK | {"timesteps": 300, "eval_every": 50, "checkpoint_seconds": 0.004}
    train(config | {"out": tmp_path / "whole", "checkpoint_seconds": 60})
    folder, rng, kills = RunFolder(tmp_path / "killed"), random.Random(0), 0
    for awaited in [0, *sorted(rng.sample(range(1, 59), 3)), 60]:
        process = launch(config, folder.path)
        wait_for(lambda rows=awaited: folder.config.exists() and len(folder.read_metrics()) >= rows, process)
        time.sleep(rng.uniform(0, 0.01))
        process.kill()
        process.join()
        kills += process.exitcode == -signal.SIGKILL
    train({"out": folder.path}, resume=True)
    assert kills >= 3 and contents(folder.path) == contents(tmp_path / "whole")
    assert not list(folder.path.glob(".*.partial"))


@pytest.mark.parametrize("config", [NETWORK, TABLE | {"timesteps": 40, "log_every": 5, "eval_every": 20}])
def test_a_crash_after_a_checkpoint_leaves_no_torn_or_repeated_row(tmp_path, monkeypatch, config):
    train(config | {"out": tmp_path / "whole"})
    folder, checkpoint = RunFolder(tmp_path / "crashed"), supervisor.Supervisor.checkpoint

    def save_at_10_and_crash_at_22(self, folder):
        if self.num_timesteps == 10:
            checkpoint(self, folder)
        assert self.num_timesteps < 22

    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr(supervisor.Supervisor, "checkpoint", save_at_10_and_crash_at_22)
        train(config | {"out": folder.path, "checkpoint_seconds": 0})
    folder.metrics.write_bytes(folder.metrics.read_bytes() + b'{"step": 2')
    train({"out": folder.path}, resume=True)
    assert contents(folder.path) == contents(tmp_path / "whole")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_an_online_run_that_no_other_process_may_share(tmp_path, number):
    folder = RunFolder(tmp_path / "run")
    process = launch(ONLINE, folder.path)
    try:
        wait_for(folder.read_metrics, process)
        with pytest.raises(ValueError, match="Another process"):
            train({"out": folder.path}, resume=True)
    finally:
        os.kill(process.pid, number)
        process.join()
    agent = load_model(folder.path)
    assert process.exitcode == 128 + number and not folder.result.exists()
    assert len(agent.replay) == agent.num_timesteps >= folder.read_metrics()[-1]["step"]


def test_another_run_is_never_overwritten(tmp_path):
    Dataset.collect(gym.make("CartPole-v1"), n_steps=50).save(data := tmp_path / "data.npz")
    config = NETWORK | {"out": tmp_path / "run", "dataset": data, "timesteps": 5}
    result, before = train(config), contents(tmp_path / "run")
    with pytest.raises(ValueError, match="already holds a run"):
        train(config)
    for change in (
        {"seed": 1},
        {"gamma": 0.5},
        {"timesteps": 4},
        {"agent": "dual-q"},
        {"dataset": "random:9"},
    ):
        with pytest.raises(ValueError, match=f"has {next(iter(change))}="):
            train(config | change, resume=True)
    moved = data.rename(tmp_path / "moved.npz")
    assert train(config | {"dataset": moved}, resume=True) == result
    Dataset.collect(gym.make("CartPole-v1"), n_steps=50, seed=1).save(moved)
    with pytest.raises(ValueError, match="is not the dataset"):
        train(config | {"dataset": moved}, resume=True)
    assert contents(tmp_path / "run") == before


def test_a_stray_model_is_not_taken_for_a_checkpoint(tmp_path):
    (tmp_path / "model.zip").write_text("mine")
    with pytest.raises(ValueError, match="cannot be resumed"):
        train(NETWORK | {"out": tmp_path}, resume=True)
    assert (tmp_path / "model.zip").read_text() == "mine"


def test_a_finished_run_can_be_made_longer(tmp_path):
    first = train(ONLINE | {"timesteps": 100, "out": tmp_path})
    last = train({"out": tmp_path, "timesteps": 200}, resume=True)
    assert [row["step"] for row in RunFolder(tmp_path).read_metrics()] == [50, 100, 150, 200]
    assert last["time/learning_seconds"] > first["time/learning_seconds"]
    assert len(load_model(tmp_path).replay) == 200


def test_a_run_that_cannot_start_leaves_its_folder_free(tmp_path):
    with pytest.raises(ValueError, match="demonstrations"):
        train({"agent": "il-q", "env": "Taxi-v4", "out": tmp_path})
    assert not RunFolder(tmp_path).taken()


def test_a_disk_that_is_full_for_a_while_loses_nothing(tmp_path, monkeypatch):
    train(NETWORK | {"out": tmp_path / "whole"})
    save, flush, full = DualV.save, RunFolder.flush, [True]

    def torn_flush(self):
        if full:
            self.metrics.write_bytes(self._unwritten[:9])
            raise DISK_FULL
        flush(self)

    def save_if_room(*given, **named):
        if full:
            raise DISK_FULL
        save(*given, **named)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(DualV, "save", save_if_room)
    monkeypatch.setattr(RunFolder, "flush", torn_flush)
    monkeypatch.setattr(supervisor.time, "sleep", lambda _: full.clear())
    with pytest.warns(UserWarning, match="No space left"):
        train(NETWORK | {"out": tmp_path / "run", "checkpoint_seconds": 0})
    assert not full and contents(tmp_path / "run") == contents(tmp_path / "whole")


@pytest.mark.parametrize("method", ["flush", "write_result"])
def test_a_kill_at_the_very_end_leaves_the_last_row_whole(tmp_path, monkeypatch, method):
    train(NETWORK | {"out": tmp_path / "whole"})
    original = getattr(RunFolder, method)

    def die_at_the_end(self, *given):
        if self._rows[-1]["step"] == 40:
            raise SystemExit
        original(self, *given)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(RunFolder, method, die_at_the_end)
        train(NETWORK | {"out": tmp_path / "run"})
    train({"out": tmp_path / "run"}, resume=True)
    assert contents(tmp_path / "run") == contents(tmp_path / "whole")


def test_a_bandit_log_and_its_supplement_are_read_alike(dualrl):
    Path("log.csv").write_text("obs,action,reward\n" + "0.5,call,1\n1.5,wait,0\n" * 5)
    Path("more.csv").write_text("obs,action,reward\n" + "0.5,wait,0\n" * 5)
    assert not dualrl("train --one-step bc --dataset log.csv --timesteps 2 --out run").code
    settings = RunFolder("run").read_config()
    config = RunConfig(
        agent="il-q", dataset="log.csv", supplementary="more.csv", one_step=settings["one_step"]
    )
    data = agent_arguments(config)
    assert data["dataset"].terminations.all()
    assert set(data["supplementary"].actions) == {data["dataset"].actions[1]} != {data["dataset"].actions[0]}


def test_a_model_that_does_not_fit_is_rescued_elsewhere(tmp_path, monkeypatch):
    save = DualV.save

    def save_outside(self, path, **named):
        if Path(path).parent.name == "run":
            raise DISK_FULL
        save(self, path, **named)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(DualV, "save", save_outside)
    with pytest.raises(OSError, match="It is safe at") as error:
        train(NETWORK | {"out": tmp_path / "run"})
    monkeypatch.undo()
    (rescued,) = tmp_path.glob("dualrl-*/model.zip")
    assert str(rescued) in str(error.value)
    rescued.rename(tmp_path / "run" / "model.zip")
    assert train({"out": tmp_path / "run"}, resume=True)["step"] == 40
