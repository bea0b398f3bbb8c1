"""Run every timing benchmark in turn. It takes about 13 minutes, and needs a quiet machine.

    python benchmarks/timings.py [--jax PYTHON] [--d3rlpy PYTHON] [--mbrl PYTHON] [--only NAME ...]

A benchmark whose peer is not given is left out. solve_plain needs quantecon and mdpsolver installed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


def command_line():
    """The demo runs first with empty Numba and Matplotlib caches, as after an install."""
    print("| Command | Seconds |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        cold = ENVIRONMENT | {"NUMBA_CACHE_DIR": folder, "MPLCONFIGDIR": folder}
        for command in (["--help"], ["demo", "--out", "cold"], ["demo", "--out", "warm"]):
            started, program = time.perf_counter(), Path(sys.executable).with_name("dualrl")
            subprocess.run([program, *command], cwd=folder, env=cold, check=True, capture_output=True)
            print(f"| dualrl {' '.join(command)} | {time.perf_counter() - started:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jax", help="a Python that has jax and optax")
    parser.add_argument("--d3rlpy", help="a Python that has d3rlpy")
    parser.add_argument("--mbrl", help="a Python that has mbrl-lib")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="a script's name, or demo")
    arguments = parser.parse_args()
    peers = {"jax": arguments.jax, "d3rlpy": arguments.d3rlpy}
    scripts = [
        ["features"],
        ["neural_speed", "--threads", *(f"--{name}={python}" for name, python in peers.items() if python)],
        ["solve_regularised"],
        ["cdpo_speed"],
        ["solve_plain"],
        ["solve_plain", "--million"],
        ["vector_envs"],
        ["sweep_scaling"],
        ["logging_overhead"],
        ["datasets"],
        ["deep_speed", arguments.mbrl],
    ]
    started, failed = time.perf_counter(), False
    if "demo" in (arguments.only or ["demo"]):
        command_line()
    for name, *options in scripts:
        if None not in options and name in (arguments.only or [name]):
            print(f"\n## {name}\n", flush=True)
            script = Path(__file__).with_name(f"{name}.py")
            failed |= bool(subprocess.call([sys.executable, script, *options], env=ENVIRONMENT))
            print(f"\n({time.perf_counter() - started:.0f} s so far)", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
