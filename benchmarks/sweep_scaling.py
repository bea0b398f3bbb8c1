"""How a sweep's time falls with its workers, start-up and the report included.

Usage: python benchmarks/sweep_scaling.py [--runs 8] [--timesteps 2000] [--workers 2]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from dualrl_plugins.runs.settings import to_toml

RUN = {"agent": "dual-v", "env": "CartPole-v1", "dataset": "random:5000", "eval_every": 0}


def seconds(*arguments: object) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "dualrl_plugins.cli", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=8)
    parser.add_argument("--timesteps", type=int, default=2000)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    settings, times = RUN | {"timesteps": arguments.timesteps}, {}
    with tempfile.TemporaryDirectory() as name:
        sweep = Path(name, "sweep.toml")
        sweep.write_text(to_toml(settings | {"seeds": arguments.runs}))
        one = ["sweep", sweep, "--workers", 1]
        times["`--workers 1 --no-stack`"] = seconds(*one, "--no-stack", "--out", Path(name, "in turn"))
        for workers in (1, arguments.workers):
            times[f"`--workers {workers}`"] = seconds(
                "sweep", sweep, "--workers", workers, "--out", Path(name, str(workers))
            )
        times["again, with every run finished"] = seconds("sweep", sweep, "--out", Path(name, "1"))
    print(f"| {arguments.runs} runs of {arguments.timesteps:,} updates | Seconds | Against one worker |")
    print("|---|---|---|")
    for way, spent in times.items():
        print(f"| {way} | {spent:.1f} | {times['`--workers 1`'] / spent:.2f}x |")


if __name__ == "__main__":
    main()
