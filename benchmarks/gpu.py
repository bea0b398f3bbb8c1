"""Updates a second on a GPU: eager, replayed from graphs, and stacked, beside one core of the processor.

python benchmarks/gpu.py [--agents dual-v iql] [--widths 64 256] [--runs 32]
"""

import argparse
import itertools
import time

import numpy as np
import torch
from gymnasium.spaces import Box

from dualrl_agents import learn_together
from dualrl_plugins import Dataset, get

ROWS, COLUMNS, PARTS = 50_000, 17, 6


def random_log():
    rng = np.random.default_rng(0)
    states = rng.standard_normal((ROWS + 1, COLUMNS), np.float32)
    actions, rewards = rng.uniform(-1, 1, (ROWS, PARTS)).astype(np.float32), rng.standard_normal(ROWS)
    ends = np.zeros(ROWS, bool), np.arange(ROWS) % 500 == 499
    return Dataset(states[:-1], actions, rewards, states[1:], *ends, action_space=Box(-1, 1, (PARTS,)))


def rate(name, width, log, updates, runs=1, **settings):
    """Summed over the runs. Two lengths are timed, so that what a start costs cancels."""
    settings |= {"dataset": log, "policy_kwargs": {"net_arch": [width, width]}}
    agents = [get("agent", name)("MlpPolicy", seed=seed, **settings) for seed in range(runs)]

    def seconds(count):
        began = time.perf_counter()
        agents[0].learn(count, log_interval=None) if runs == 1 else learn_together(agents, count)
        return time.perf_counter() - began  # learning ends with a check that waits for the GPU

    seconds(100)
    return runs * updates / (seconds(100 + updates) - seconds(100))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--agents", nargs="+", default=["dual-v", "dual-q", "iql"])
    parser.add_argument("--widths", nargs="+", type=int, default=[64, 256])
    parser.add_argument("--runs", type=int, default=32)
    arguments, log = parser.parse_args(), random_log()
    torch.set_num_threads(1)
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    print(f"| Agent | Width | One core | Eager | Graph | {arguments.runs} stacked |\n" + "|---" * 6 + "|")
    for name, width in itertools.product(arguments.agents, arguments.widths):
        rates = (
            rate(name, width, log, 1000, device="cpu"),
            rate(name, width, log, 300, device="cuda", cuda_graphs=False),
            rate(name, width, log, 2000, device="cuda", cuda_graphs=True),
            rate(name, width, log, 500, arguments.runs, device="cuda", cuda_graphs=True),
        )
        print(f"| {name} | {width} | " + " | ".join(f"{one:,.0f}" for one in rates) + " |", flush=True)
