import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import dask
import distributed
import psutil
import pytest

from dualrl_plugins import sweep
from dualrl_plugins.runs.settings import to_toml
from dualrl_plugins.sweeps.results import Results
from dualrl_plugins.sweeps.worker import Pool

LAKE = {"agent": "psrl", "env": "FrozenLake-v1", "timesteps": 20, "eval_every": 10, "eval_episodes": 2}
# An env that does one odd thing at its fifth step, or only the first time if it is given a marker file.
ODD_ENV = """
import os, pathlib, time, gymnasium, torch
from gymnasium.envs.toy_text import FrozenLakeEnv

class Odd(FrozenLakeEnv):
    def __init__(self, act="", marker=None):
        super().__init__()
        self.act, self.marker, self.steps = act, marker and pathlib.Path(marker), 0

    def step(self, action):
        self.steps += 1
        print("noise on stdout")
        assert torch.get_num_threads() == 1 and "MALLOC_TRIM_THRESHOLD_" not in os.environ
        if self.steps == 5 and self.act and not (self.marker and self.marker.exists()):
            if self.marker:
                self.marker.write_text(str(os.getppid()))
            {"die": lambda: os._exit(3), "raise": lambda: 1 / 0, "dawdle": lambda: time.sleep(1)}[self.act]()
        return super().step(action)

gymnasium.register("Odd-v0", Odd, max_episode_steps=20)
"""


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("envs")).joinpath("odd_env.py").write_text(ODD_ENV)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield LAKE | {"env": "odd_env:Odd-v0", "eval_every": 0, "eval_episodes": 0}


def test_the_command_reports_skips_finished_runs_and_survives_a_failure(dualrl):
    methods = [{"name": "a|b"}, {"agent": "sb3:dqn", "buffer_size": 20}, {"agent": "cdpo", "eta": -1}]
    Path("sweep.toml").write_text(to_toml(LAKE | {"methods": methods, "seeds": 2, "out": "runs"}))
    done = dualrl("sweep sweep.toml --workers 0")
    assert done.code == 1 and done.err.count("eta must be") == 2
    assert done.out == Path("runs/summary.md").read_text() and Path("runs/eval-mean_reward.png").exists()
    rows = [[cell.strip() for cell in line.split(" | ")[1:3]] for line in done.out.splitlines()[2:]]
    assert rows == [[r"a\|b", "2"], ["sb3:dqn", "2"], ["cdpo", "0 of 2"]]
    assert "Traceback" in next(Path("runs").rglob("error.txt")).read_text()

    finished = {path: path.stat().st_mtime_ns for path in Path("runs").rglob("model.zip")}
    results = sweep(LAKE | {"methods": methods[:2], "seeds": 3}, "runs", workers=0, report=False)
    assert len(finished) == 4 and all(path.stat().st_mtime_ns == when for path, when in finished.items())
    assert [len(scores) for scores in results.scores("time/learning_cpu_seconds").values()] == [3, 3]
    assert results.runs[0].curve("eval/episodes").tolist() == [[10, 20], [2, 2]]
    assert list(Results.read("runs").groups()) == [("FrozenLake-v1", "psrl"), ("FrozenLake-v1", "sb3:dqn")]


def test_a_run_that_raises_or_keeps_killing_its_worker_costs_no_other(odd, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    results = sweep(odd | {"grid": {"env_args.act": ["die", "raise", ""]}}, tmp_path, workers=1, report=False)
    died, raised, sound = results.runs
    assert "died 2 times" in died.error and "ZeroDivisionError" in raised.error and sound.result["step"] == 20
    assert not [
        child for child in psutil.Process().children() if "sweeps.worker" in " ".join(child.cmdline())
    ]


def test_a_misspelt_setting_stops_a_sweep_before_any_run(tmp_path):
    with pytest.raises(ValueError, match="Did you mean 'gamma'"):
        sweep(LAKE | {"methods": [{}, {"gama": 0.5}]}, tmp_path / "runs", workers=2)
    assert not (tmp_path / "runs").exists()


def test_only_the_workers_load_torch(tmp_path):
    code = f"import sys, dualrl_plugins; dualrl_plugins.sweep({LAKE}, 'runs'); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "False\n"
    assert (tmp_path / "runs/eval-mean_reward.png").exists()


def test_a_killed_sweep_leaves_its_runs_saved(tmp_path):
    (config := tmp_path / "sweep.toml").write_text(to_toml(LAKE | {"timesteps": 10**9, "out": str(tmp_path)}))
    with subprocess.Popen([sys.executable, "-m", "dualrl_plugins.cli", "sweep", config]) as process:
        while process.poll() is None and not any(
            path.stat().st_size for path in tmp_path.rglob("metrics.jsonl")
        ):
            time.sleep(0.05)
        workers = psutil.Process(process.pid).children()
        process.kill()
    while any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers):
        time.sleep(0.05)
    assert len(workers) == 1 and len(list(tmp_path.rglob("model.zip"))) == 1


def test_a_cluster_of_two_finishes_though_it_loses_a_worker(odd, tmp_path):
    marker = tmp_path / "worker"
    config = odd | {"seeds": 3, "env_args": {"act": "dawdle", "marker": str(marker)}}

    def kill_the_worker_of_the_slow_run():
        while not (marker.exists() and marker.read_text()):
            time.sleep(0.02)
        psutil.Process(int(marker.read_text())).send_signal(signal.SIGKILL)

    local = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, local_directory=tmp_path, **local
    ) as cluster:
        (killer := threading.Thread(target=kill_the_worker_of_the_slow_run, daemon=True)).start()
        results = sweep(config, tmp_path / "runs", scheduler=cluster.scheduler_address, report=False)
    assert not killer.is_alive() and not results.failures
    for run in results.runs:
        assert run.curve("step")[0].tolist() == list(range(1, 21))


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1, "seeds": 2},
        {"seeds": 2, "grid": {"seed": [3]}},
        {"methods": [{"seed": 1}]},
        {"tasks": [{"out": "elsewhere"}]},
        {"name": "mine"},
        {"wandb_group": "mine"},
    ],
)
def test_a_setting_with_no_effect_stops_a_sweep_before_any_run(tmp_path, change):
    with pytest.raises(ValueError, match="no effect"):
        sweep(LAKE | change, tmp_path / "runs", workers=0)
    assert not (tmp_path / "runs").exists()


def test_a_damaged_result_costs_no_other_run(tmp_path):
    config = LAKE | {"seeds": 2}
    sweep(config, tmp_path, workers=0, report=False).runs[0].folder.result.write_text("{")
    damaged, sound = sweep(config, tmp_path, workers=0, report=False).runs
    assert "result.json is damaged" in damaged.error and sound.result


def test_a_lost_scheduler_fails_the_unfinished_runs_at_once(tmp_path, monkeypatch):
    started, lost = threading.Event(), threading.Event()
    monkeypatch.setattr(Pool, "run", lambda *_: started.set() or lost.wait(1))
    here = "127.0.0.1:0"
    cluster = distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address=here,
        worker_dashboard_address=here,
        scheduler_kwargs={"dashboard": False},
        local_directory=tmp_path,
    )
    stop = lambda: started.wait() and cluster.sync(cluster.scheduler.close)  # noqa: E731
    try:
        threading.Thread(target=stop, daemon=True).start()
        start = time.monotonic()
        results = sweep(LAKE | {"seeds": 3}, tmp_path / "runs", scheduler=cluster.scheduler_address)
        seconds = time.monotonic() - start
    finally:
        lost.set()
        with dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):  # it would wait 30 s
            cluster.close()
    assert len(results.failures) == 3 and "scheduler" in results.failures[-1].error
    assert "0 of 3" in (tmp_path / "runs/summary.md").read_text() and seconds < 20
