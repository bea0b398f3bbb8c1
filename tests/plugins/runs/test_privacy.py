"""Text given to an env, a plugin or a tracker, and absolute paths, stay in the run's own folder."""

import base64
import json
import shutil
import socket
import sys
import zipfile
from pathlib import Path

import pytest
import wandb

from dualrl_plugins import Dataset, load_model, train
from dualrl_plugins.sweeps.grid import expand

PLUGIN = """
import gymnasium
from gymnasium.envs.toy_text import FrozenLakeEnv
from dualrl_plugins import Dirichlet, Logger

class Remote(Dirichlet):
    def __init__(self, dsn):
        super().__init__()
        self.dsn = dsn

class Database(Logger):
    def __init__(self, password):
        super().__init__()
    def log(self, metrics, step):
        print("SECRET on the console")

@hookimpl
def dualrl_models():
    return {"remote": Remote}

@hookimpl
def dualrl_loggers():
    return {"database": Database}

@hookimpl
def dualrl_envs():
    gymnasium.register("Remote-v0", lambda **_: FrozenLakeEnv(), max_episode_steps=5)
"""
ENV = {"url": "SECRET", "headers": {"SECRET": 1}, "hosts": [["SECRET"]], "size": 3}
RUN = {"env": "Remote-v0", "env_args": ENV, "timesteps": 4, "eval_episodes": 0, "wandb": "private"}
RUN |= {"loggers": [{"name": "database", "password": "SECRET"}]}
REMOTE = {"agent": "psrl", "model": {"name": "remote", "dsn": "SECRET"}}


def unpacked(model):
    with zipfile.ZipFile(model) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    pickled = [value for value in json.loads(members.get("data", "{}")).values() if isinstance(value, dict)]
    return b"".join(
        [*members.values(), *(base64.b64decode(each.get(":serialized:", "")) for each in pickled)]
    )


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize("method", [REMOTE, {"agent": "sb3:dqn", "buffer_size": 4}])
def test_no_text_or_path_reaches_the_model_or_wandb(
    tmp_path, monkeypatch, install_plugin, read_wandb, method
):
    install_plugin("remote-parts", PLUGIN)
    (work := tmp_path / "SECRET").mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setattr(sys, "argv", ["dualrl", "--env-arg=url=SECRET"])
    monkeypatch.setattr(socket, "gethostname", lambda: "SECRET")
    wandb.teardown()  # wandb looks at its surroundings once
    Dataset.collect("FrozenLake-v1", n_steps=20).save("log.npz")
    data = {"dataset": "log.npz"} if method is REMOTE else {}
    train(RUN | method | data | {"out": "run", "tensorboard_log": str(work / "boards")})
    wandb.teardown()

    (run,) = read_wandb(work)
    assert run.config["env_args"] == dict.fromkeys(ENV, "(withheld)") | {"size": 3}
    assert run.config.get("dataset") == data.get("dataset") and run.config["gamma"] == 0.99
    uploads = [*run.files.parent.glob("*.wandb"), *(path for path in run.files.rglob("*") if path.is_file())]
    models = ["run/model.zip", run.artifacts[0].manifest.contents[0].local_path]
    assert [path for path in uploads if b"SECRET" in path.read_bytes()] == []
    assert [path for path in models if b"SECRET" in unpacked(path)] == []


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_a_runs_folder_supplies_a_parts_text_and_a_bare_model_asks_for_it(tmp_path, install_plugin):
    install_plugin("remote-parts", PLUGIN)
    train(REMOTE | {"env": "FrozenLake-v1", "timesteps": 2, "eval_episodes": 0, "out": tmp_path / "run"})
    train({"out": tmp_path / "run", "timesteps": 4}, resume=True)
    assert (part := load_model(tmp_path / "run").options.model).dsn == "SECRET"
    bare = shutil.copy(tmp_path / "run/model.zip", tmp_path)
    with pytest.raises(ValueError, match="dsn"):
        load_model(bare)
    assert load_model(bare, model=part).num_timesteps == 4


def test_a_runs_folder_supplies_the_envs_text_and_a_bare_model_asks_for_it(dualrl):
    dualrl("train psrl --env FrozenLake-v1 --env-arg map_name=8x8 --timesteps 2 --eval-episodes 0 --out run")
    assert "map_name=8x8" in dualrl("evaluate run --episodes 1").out
    shutil.copy("run/model.zip", "bare.zip")
    asked = dualrl("evaluate bare.zip --episodes 1")
    assert asked.code == 1 and "map_name" in asked.err and "--env-arg" in asked.err
    assert "map_name=8x8" in dualrl("evaluate bare.zip --episodes 1 --env-arg map_name=8x8").out


def test_a_sweeps_groups_hold_no_text_or_path_and_stay_apart():
    grid = {
        "env_args.url": ["SECRET-1", "SECRET-2"],
        "dataset": ["/SECRET/a/log.npz", "/SECRET/b/log.npz"],
        "model": ["dirichlet", "SECRET"],
    }
    jobs = expand({"agent": "psrl", "env": "FrozenLake-v1", "wandb": "p", "grid": grid}, Path("/SECRET/out"))
    groups = {job.settings["wandb_group"] for job in jobs}
    assert len(groups) == 8 and not any("SECRET" in group for group in groups)
    assert sum("model=dirichlet" in group for group in groups) == 4
