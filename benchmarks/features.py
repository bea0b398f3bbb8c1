"""Each feature through Python and through the command line, at one size and at ten times that.

Usage: python benchmarks/features.py [--only WORD ...] [--no-commands]
Times are processor seconds on one thread. Python's are in a warm process, and a command's include its start.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import uuid
import warnings
from collections.abc import Callable
from contextlib import chdir
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.evaluation import evaluate_policy

import dualrl_plugins as dualrl
from dualrl_agents import DualV
from dualrl_plugins import Dataset, load_model
from dualrl_plugins.core import registry
from dualrl_plugins.data.summary import summarize
from dualrl_plugins.plots.style import save_figure
from dualrl_plugins.runs.settings import to_toml
from dualrl_plugins.sweeps.figures import run_figures

CAR, POLE, PENDULUM, CHAIN = "MountainCar-v0", "CartPole-v1", "Pendulum-v1", "dualrl/NChain-v0"


class Feature(NamedTuple):
    """Each function takes the size. Its inputs are made by the cached functions below, and not timed."""

    name: str
    size: int | None
    python: Callable[[Any], Any]
    command: Callable[[Any], str] | None = None
    peer: tuple[str, Callable[[Any], Any]] | None = None


def fresh(suffix: str = "") -> str:
    return uuid.uuid4().hex + suffix


def config_file(settings: dict[str, Any]) -> str:
    Path(path := fresh(".toml")).write_text(to_toml(settings))
    return path


@cache
def log(env: str, rows: int = 5000) -> str:
    Dataset.collect(env, n_steps=rows).save(path := fresh(".npz"))
    return path


@cache
def run(env: str) -> str:
    settings = {"agent": "dual-v", "env": env, "dataset": log(env), "timesteps": 50, "eval_episodes": 0}
    dualrl.train(settings | {"out": (out := fresh())})
    return out


def short_runs(seeds: int) -> dict[str, Any]:
    return {"agent": "psrl", "env": "FrozenLake-v1", "timesteps": 200, "seeds": seeds, "out": fresh()}


@cache
def finished_runs(seeds: int) -> str:
    dualrl.sweep(settings := short_runs(seeds), workers=0, report=False)
    return settings["out"]


@cache
def untrained(agent: Any, width: int) -> Any:
    return agent("MlpPolicy", POLE, policy_kwargs={"net_arch": [256, width]}, device="cpu")


def save_and_load(agent: Any) -> None:
    agent.save(path := fresh(".zip"))
    type(agent).load(path)


def plot(runs: str) -> None:
    for _, figure in run_figures([runs], [], "step"):
        save_figure(figure, fresh(".png"))


def training(agent: str, env: str, unit: str, size: int, peer: str | None = None, **fixed: Any) -> Feature:
    """A run with its folder, and no evaluation. The size is its timesteps, or else its rows of data."""

    def settings(count: int, name: str = agent) -> dict[str, Any]:
        sized = {"dataset": f"uniform:{count}"} if unit == "rows" else {"timesteps": count}
        data = {"dataset": log(env)} if unit == "updates" else {}
        return {"agent": name, "env": env, "eval_episodes": 0, "out": fresh()} | sized | data | fixed

    return Feature(
        f"train {agent} on {env}: {unit}",
        size,
        lambda count: dualrl.train(settings(count)),
        lambda count: f"train --config {config_file(settings(count))}",
        (peer, lambda count: dualrl.train(settings(count, peer))) if peer else None,
    )


FEATURES = [
    training("dual-v", "Taxi-v4", "rows", 100_000, timesteps=1),
    training("dual-v", POLE, "updates", 100),
    training("dual-q", PENDULUM, "updates", 100),
    training("il-q", POLE, "updates", 100),
    training("dual-v", POLE, "steps", 200, peer="sb3:dqn", learning_starts=20),
    training("cdpo", CHAIN, "steps", 2000),
    training("psrl", CHAIN, "steps", 2000),
    training("cdpo", PENDULUM, "steps", 20, learning_starts=10),
    training("hucrl", PENDULUM, "steps", 20, learning_starts=10),
    Feature(
        "collect at random: steps",
        10_000,
        lambda steps: Dataset.collect(POLE, n_steps=steps).save(fresh(".npz")),
        lambda steps: f"collect --env {POLE} --steps {steps} --out {fresh('.npz')}",
    ),
    Feature(
        "collect with a model: steps",
        1000,
        lambda steps: Dataset.collect(POLE, load_model(run(POLE)), steps).save(fresh(".npz")),
        lambda steps: f"collect --model {run(POLE)} --steps {steps} --out {fresh('.npz')}",
    ),
    Feature(
        "inspect: rows",
        10_000,
        lambda rows: summarize(Dataset.load(log(POLE, rows))),
        lambda rows: f"inspect {log(POLE, rows)}",
    ),
    Feature(
        "evaluate: episodes",
        10,
        lambda count: dualrl.evaluate(load_model(run(CAR)), gym.make(CAR), count),
        lambda count: f"evaluate {run(CAR)} --episodes {count}",
        ("evaluate_policy", lambda count: evaluate_policy(load_model(run(CAR)), gym.make(CAR), count)),
    ),
    Feature(
        "estimate_return: rows",
        10_000,
        lambda rows: dualrl.estimate_return(load_model(run(POLE)), Dataset.load(log(POLE, rows))),
        lambda rows: f"evaluate {run(POLE)} --dataset {log(POLE, rows)}",
    ),
    Feature(
        "save and load: last layer's width",
        256,
        lambda width: save_and_load(untrained(DualV, width)),
        peer=("sb3:dqn", lambda width: save_and_load(untrained(DQN, width))),
    ),
    Feature(
        "sweep on one worker: runs",
        2,
        lambda seeds: dualrl.sweep(short_runs(seeds), workers=0),
        lambda seeds: f"sweep {config_file(short_runs(seeds))} --workers 1",
    ),
    Feature(
        "plot: runs",
        2,
        lambda seeds: plot(finished_runs(seeds)),
        lambda seeds: f"plot {finished_runs(seeds)}",
    ),
    Feature(
        "export to ONNX",
        None,
        lambda _: load_model(run(POLE)).export(fresh(".onnx")),
        lambda _: f"export {run(POLE)} {fresh('.onnx')}",
    ),
    Feature("plugins", None, lambda _: list(map(registry.Host().parts, registry.KINDS)), lambda _: "plugins"),
]


def processor_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def seconds(work: Callable[[Any], Any], size: Any) -> str:
    """Where a call missed a cache, it made its inputs too, and so is repeated."""
    caches = (log, run, finished_runs, untrained)
    misses, start = [made.cache_info().misses for made in caches], processor_seconds()
    work(size)
    took = processor_seconds() - start
    return f"{took:.3g}" if misses == [made.cache_info().misses for made in caches] else seconds(work, size)


def run_command(line: str) -> None:
    done = subprocess.run([sys.executable, "-m", "dualrl_plugins.cli", *line.split()], capture_output=True)
    if done.returncode:
        sys.exit(f"dualrl {line}: {done.stderr.decode()}")


def report(feature: Feature, commands: bool) -> None:
    name, size, python, command, peer = feature
    sizes, cells = [size, 10 * size] if size else [None], ["", "", ""]
    python(size)  # imports, and loads compiled code
    cells[0] = ", ".join(seconds(python, each) for each in sizes)
    if command and commands:
        cells[1] = ", ".join(seconds(run_command, command(each)) for each in sizes)
    if peer:
        peer[1](size)
        cells[2] = f"{', '.join(seconds(peer[1], each) for each in sizes)} (`{peer[0]}`)"
    print(f"| {name} | {f'{size:,}' if size else ''} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="part of a feature's name")
    parser.add_argument("--no-commands", action="store_true")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print("| Feature | Size | Python, s: 1x, 10x | Command, s: 1x, 10x | Peer, s: 1x, 10x |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for feature in FEATURES:
            if any(word in feature.name for word in arguments.only):
                report(feature, not arguments.no_commands)


if __name__ == "__main__":
    main()
