"""Updates a second through `learn`, and `predict`'s latency, beside d3rlpy. One thread, batch 256.

python benchmarks/neural_speed.py PEER_PYTHON
"""

import argparse
import tempfile
import time
from pathlib import Path

import d3rlpy_peer
import numpy as np
import torch
from gymnasium.spaces import Box

from dualrl_agents import IQL, DualQ, DualV
from dualrl_plugins import Dataset

CASES = [(cls, "iql", width, updates) for cls in (IQL, DualV) for width, updates in ((256, 400), (64, 1000))]
CASES += [(DualQ, "cql", 256, 50)]


def random_dataset(rows=20_000):
    """17 observations and 6 actions, like HalfCheetah."""
    rng = np.random.default_rng(0)
    observations, following = rng.standard_normal((2, rows, 17), np.float32)
    actions = rng.uniform(-1, 1, (rows, 6)).astype(np.float32)
    rewards, ends = rng.standard_normal(rows, np.float32), rng.random(rows) < 0.01
    return Dataset(observations, actions, rewards, following, ends, action_space=Box(-1, 1, (6,)))


def seconds_each(work, count):
    started = time.perf_counter()
    work(count)
    return (time.perf_counter() - started) / count


def compare(python, path, agent_class, algorithm, width, peer_updates):
    dataset = Dataset.load(path)
    agent = agent_class("MlpPolicy", dataset=dataset, policy_kwargs={"net_arch": [width, width]}).learn(20)
    update = seconds_each(agent.learn, 2000)
    one = dataset.observations[0]
    predict = seconds_each(lambda count: [agent.predict(one, deterministic=True) for _ in range(count)], 2000)
    peer = d3rlpy_peer.ask(python, algorithm=algorithm, data=str(path), updates=peer_updates, width=width)
    peer_update = peer["seconds"] / peer_updates
    print(
        f"| {agent_class.__name__} / {algorithm.upper()} | 2×{width} | {1 / update:.0f} "
        f"| {1 / peer_update:.0f} | {peer_update / update:.1f}x "
        f"| {predict * 1e6:.0f} | {peer['predict_seconds'] * 1e6:.0f} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", help="a Python that has d3rlpy")
    python = parser.parse_args().peer_python
    torch.set_num_threads(1)
    print(
        "| Ours / theirs | Networks | Updates/s | d3rlpy | Ratio | predict, µs | d3rlpy |\n"
        + "|---" * 7
        + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        random_dataset().save(path := Path(folder) / "data.npz")
        for case in CASES:
            compare(python, path, *case)
