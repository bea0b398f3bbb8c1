"""The share of a run's time that goes to `WandbLogger`, offline, beside wandb's own SB3 callback.

Usage: python benchmarks/logging_overhead.py [--timesteps 15000]

The time inside each logger is measured directly, since two runs differ by more than it costs. Each
case is a fresh process, so imports and wandb's start count.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

N_ROWS = 100


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("start", "rows", "end"), 0.0)

    def timed(self, phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **named: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments, **named)
            self.seconds[phase] += time.perf_counter() - start
            return result

        return call


def ours(watch: Stopwatch, agent: Any, folder: str) -> Any:
    from dualrl_plugins import WandbLogger

    logger: Any = WandbLogger("benchmark", dir=folder)
    logger.attach, logger.detach = watch.timed("start", logger.attach), watch.timed("end", logger.detach)
    logger.log = watch.timed("rows", logger.log)
    return logger


def theirs(watch: Stopwatch, agent: Any, folder: str) -> Any:
    """It gets its metrics through TensorBoard's files, and draws no figures."""
    import wandb
    from stable_baselines3.common.logger import configure
    from wandb.integration.sb3 import WandbCallback

    run = wandb.init(project="benchmark", dir=folder, sync_tensorboard=True)
    agent.set_logger(configure(folder, ["tensorboard"]))
    agent.logger.dump = watch.timed("rows", agent.logger.dump)
    callback = WandbCallback(model_save_path=folder)
    callback.on_training_end = watch.timed("end", lambda: (callback.save_model(), run.finish()))
    return callback


def measure(make_logger: Callable[..., Any], env: str, timesteps: int) -> tuple[dict[str, float], float]:
    from dualrl_agents import DualV
    from dualrl_plugins import Dataset

    agent = DualV("MlpPolicy", env, dataset=Dataset.collect(env, n_steps=20_000), seed=0)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"), folder))
        watch, start = Stopwatch(), time.perf_counter()
        callback = watch.timed("start", make_logger)(watch, agent, folder)
        agent.learn(timesteps, callback=callback, log_interval=max(timesteps // N_ROWS, 1))
        return watch.seconds, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timesteps", type=int, default=15_000)
    parser.add_argument("--env", default="MountainCar-v0", help="this one has a value map to draw")
    arguments = parser.parse_args()
    os.environ.update(
        OMP_NUM_THREADS="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true"
    )
    print(f"| Logger | Run (s) | Start (s) | {N_ROWS} rows (s) | End (s) | Share of the run |")
    print("|---|---|---|---|---|---|")
    for name, make_logger in {"WandbLogger": ours, "wandb's WandbCallback": theirs}.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            phases, total = pool.submit(measure, make_logger, arguments.env, arguments.timesteps).result()
        cells = " | ".join(f"{seconds:.3f}" for seconds in phases.values())
        print(f"| {name} | {total:.1f} | {cells} | {sum(phases.values()) / total:.1%} |")


if __name__ == "__main__":
    main()
