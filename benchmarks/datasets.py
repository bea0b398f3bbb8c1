"""Collecting beside bare env stepping, and loading beside each format's own library.

Usage: python benchmarks/datasets.py [--transitions 10000000] [--rows 1000000]
Files go to a temporary folder. Each load runs in a fresh process, so that its peak memory can be read.
"""

import argparse
import multiprocessing
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import h5py
import numpy as np
import pandas as pd
import pyarrow.csv

from dualrl_plugins import Dataset

EPISODE_LENGTH = 1000


def seconds(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def step_bare(env: gymnasium.Env, actions: Any) -> None:
    env.reset(seed=0)
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()


def time_collecting(n_steps: int = 20_000) -> None:
    print("| Env | collect (µs a step) | Bare, sampling actions | Ratio | Bare, actions ready | Ratio |")
    print("|---|---|---|---|---|---|")
    for env_id in ("dualrl_envs:dualrl/NChain-v0", "FrozenLake-v1", "CartPole-v1", "Pendulum-v1"):
        env = gymnasium.make(env_id)
        ready = [env.action_space.sample() for _ in range(n_steps)]
        ready = ready if env.action_space.shape else list(map(int, ready))
        passes = [
            (
                seconds(Dataset.collect, env, None, n_steps),
                seconds(step_bare, env, (env.action_space.sample() for _ in range(n_steps))),
                seconds(step_bare, env, ready),
            )
            for _ in range(3)
        ]
        ours, sampling, bare = 1e6 * np.min(passes, axis=0) / n_steps
        versus = " | ".join(f"{peer:.2f} | {ours / peer:.2f}" for peer in (sampling, bare))
        print(f"| {env_id} | {ours:.2f} | {versus} |")


def make_fields(size: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {
        "observations": rng.random((size, 8), np.float32),
        "actions": rng.random((size, 2), np.float32),
        "rewards": rng.random(size, np.float32),
        "terminals": np.zeros(size, bool),
        "timeouts": np.arange(1, size + 1) % EPISODE_LENGTH == 0,
    }


def write_files(folder: Path, transitions: int, rows: int) -> dict[Path, int]:
    """Each file with the raw size of its numbers."""
    fields = make_fields(transitions)
    raw = sum(array.nbytes for array in fields.values())
    with h5py.File(folder / "implied_next.hdf5", "w") as file:
        file.update(fields)
    np.savez(folder / "full.npz", next_observations=np.roll(fields["observations"], -1, axis=0), **fields)
    sizes = {folder / "full.npz": raw + fields["observations"].nbytes, folder / "implied_next.hdf5": raw}
    frame = pd.DataFrame({"episode": np.arange(rows) // EPISODE_LENGTH})
    for name, array in make_fields(rows).items():
        frame[[f"{name}_{i}" for i in range(array.shape[1])] if array.ndim > 1 else name] = array
    frame.to_parquet(folder / "log.parquet")
    pyarrow.csv.write_csv(pyarrow.table(frame), folder / "log.csv")
    return sizes | {
        folder / "log.parquet": int(frame.memory_usage().sum()),
        folder / "log.csv": 8 * frame.size,
    }


def read_with_library(path: Path) -> Any:
    if path.suffix == ".hdf5":
        with h5py.File(path) as file:
            return {key: file[key][()] for key in file}
    return {".npz": lambda file: dict(np.load(file)), ".csv": pd.read_csv, ".parquet": pd.read_parquet}[
        path.suffix
    ](path)


def peak_bytes() -> int:
    """Linux only. Unlike `getrusage`, this forgets the parent process's peak."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def measure(path: Path) -> tuple[float, int, float]:
    pyarrow.set_cpu_count(1)
    warnings.simplefilter("ignore")
    before = peak_bytes()
    ours = seconds(lambda: Dataset.load(path).for_env().start_observations())
    return ours, peak_bytes() - before, seconds(read_with_library, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transitions", type=int, default=10_000_000)
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    time_collecting()
    print("\n| File | Rows | Load and validate (s) | Library's bare read (s) | Peak memory / raw size |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for path, raw in write_files(Path(folder), arguments.transitions, arguments.rows).items():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                ours, peak, library = pool.apply(measure, [path])
            rows = arguments.rows if path.stem == "log" else arguments.transitions
            print(f"| {path.name} | {rows:,} | {ours:.2f} | {library:.2f} | {peak / raw:.2f} |")


if __name__ == "__main__":
    main()
