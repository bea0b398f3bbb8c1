"""Processor seconds from a large dataset in memory to an agent's first update, once caches are warm.

Usage: python benchmarks/first_update.py [--rows 10000000] [--agents dual-v iql ...]
"""

import argparse
import time

import numpy as np

from dualrl_plugins import Dataset, get


def make_log(rows: int, discrete: bool) -> Dataset:
    """Episodes of 1,000 steps, with 11 observed numbers, and 3 continuous actions or 5 choices."""
    rng = np.random.default_rng(0)
    seen, rewards = rng.random((rows + 1, 11), np.float32), rng.random(rows, np.float32)
    actions = rng.integers(5, size=rows) if discrete else rng.random((rows, 3), np.float32)
    return Dataset(seen[:-1], actions, rewards, seen[1:], np.zeros(rows, bool), np.arange(rows) % 1000 == 999)


def seconds(agent: str, log: Dataset) -> float:
    start = time.process_time()
    get("agent", agent)("MlpPolicy", dataset=log, seed=0).learn(1)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--agents", nargs="+", default=["bc", "iql", "rebrac", "dual-v", "dual-q", "il-q"])
    arguments = parser.parse_args()
    print("| Agent | Continuous actions | Discrete |\n|---|---|---|")
    for agent in arguments.agents:
        times = []
        for discrete in (False, True):
            seconds(agent, make_log(2000, discrete))
            times.append(seconds(agent, make_log(arguments.rows, discrete)))
        print(f"| {agent} | {times[0]:.1f} | {times[1]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
