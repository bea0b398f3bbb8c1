"""Updates a second through `learn`, sampling included, beside JAX and d3rlpy. One core, batch 256.

    python benchmarks/neural_speed.py [--jax PYTHON] [--d3rlpy PYTHON] [--threads]

Each side works in turn, for a short while and several times over, and is charged its processor time. A ratio
is the median over those rounds, with their lowest and highest. Make each peer an environment of its own:
`pip install jax optax`, and `pip install d3rlpy` under Python 3.11.
"""

import argparse
import contextlib
import functools
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from gymnasium.spaces import Box
from peers import seconds, served

from dualrl_agents import IQL, DualQ, DualV
from dualrl_agents.networks.stacking import Stack
from dualrl_plugins import Dataset

HERE = Path(__file__).parent
STACKED = 8
WARM_UP = 50  # updates, in which ours are recorded and compiled


def random_dataset(rows=20_000):
    """17 observations and 6 actions, like HalfCheetah."""
    rng = np.random.default_rng(0)
    observations, following = rng.standard_normal((2, rows, 17), np.float32)
    actions = rng.uniform(-1, 1, (rows, 6)).astype(np.float32)
    rewards, ends = rng.standard_normal(rows, np.float32), rng.random(rows) < 0.01
    return Dataset(observations, actions, rewards, following, ends, action_space=Box(-1, 1, (6,)))


def build(cls, dataset, width, seed=0):
    return cls("MlpPolicy", dataset=dataset, seed=seed, policy_kwargs={"net_arch": [width, width]})


def ours(cls, dataset, width):
    return functools.partial(seconds, build(cls, dataset, width).learn(WARM_UP).learn)


def race(sides, rounds, turn):
    """Each side's updates a second in each round. A side maps a count of updates to their seconds."""
    counts = []
    for side in sides:
        side(2)
        count = 2
        while (spent := side(count)) < turn / 8:
            count *= 4
        counts.append(max(round(count * turn / spent), 2))
    return np.array([[n / side(n) for side, n in zip(sides, counts, strict=True)] for _ in range(rounds)]).T


def report(name, own, peer):
    ratios = own / peer
    spread = f"{np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"
    print(f"| {name} | {np.median(own):,.0f} | {np.median(peer):,.0f} | {spread} |", flush=True)


def beside_jax(python, dataset, path, run):
    print("\n| Networks | Our `IQL` | IQL in JAX | Ratio |\n|---|---|---|---|")
    peer = functools.partial(served, python, HERE / "jax_peer.py", data=str(path))
    for width in (64, 128, 256):
        with peer(width=width) as jax:
            report(f"2×{width}", *run([ours(IQL, dataset, width), jax]))
    agents = [build(IQL, dataset, 64, seed).learn(0) for seed in range(STACKED)]
    stack = Stack(agents, 30_000)  # what `learn_together` runs. Like JAX's, its start is left out
    stack.learn_until(WARM_UP)
    with peer(width=64) as alone, peer(width=64, runs=STACKED) as mapped:
        together = functools.partial(
            seconds, lambda count: stack.learn_until(agents[0].num_timesteps + count)
        )
        own, in_turn, by_vmap = run([together, alone, mapped], turns=2)
    report(f"{STACKED} runs of 2×64, JAX's in turn", STACKED * own, in_turn)
    report(f"{STACKED} runs of 2×64, JAX's by `vmap`", STACKED * own, STACKED * by_vmap)


def beside_d3rlpy(python, dataset, path, run):
    print("\n| Ours / theirs | Ours | d3rlpy | Ratio |\n|---|---|---|---|")
    cases = [("iql", 64, [IQL, DualV]), ("iql", 256, [IQL, DualV]), ("cql", 256, [DualV, DualQ])]
    for algorithm, width, classes in cases:
        request = {"algorithm": algorithm, "width": width, "data": str(path), "serves": True}
        with served(python, HERE / "d3rlpy_peer.py", **request) as d3rlpy:
            *own, peer = run([*(ours(cls, dataset, width) for cls in classes), d3rlpy])
        for cls, rates in zip(classes, own, strict=True):
            report(f"`{cls.__name__}` / {algorithm.upper()}, 2×{width}", rates, peer)


def alone(dataset, run):
    """It comes first, so the first start finds no kernel compiled."""
    print(f"| Default networks | First {WARM_UP} updates, s | Updates a second |\n|---|---|---|")
    for cls in (DualV, DualQ):
        learn = functools.partial(seconds, cls("MlpPolicy", dataset=dataset, seed=0).learn)
        print(f"| `{cls.__name__}` | {learn(WARM_UP):.1f} | {np.median(run([learn])):,.0f} |", flush=True)


def by_threads(dataset, run):
    """By the clock on the wall, so it needs a quiet machine."""
    counts = [2**power for power in range(os.process_cpu_count().bit_length())]
    print(f"\n| `IQL`, by threads | {' | '.join(map(str, counts))} |\n|---{'|---' * len(counts)}|")

    def timed(threads, agent, updates):
        torch.set_num_threads(threads)
        started = time.perf_counter()
        agent.learn(updates)
        return time.perf_counter() - started

    for width in (64, 256, 512):
        rates = run(
            [functools.partial(timed, count, build(IQL, dataset, width).learn(WARM_UP)) for count in counts]
        )
        print(f"| 2×{width} | {' | '.join(f'{rate:,.0f}' for rate in np.median(rates, 1))} |", flush=True)


@contextlib.contextmanager
def one_core():
    """Peers inherit it, and JAX sizes its pool of threads by it."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(allowed)])
    torch.set_num_threads(1)
    yield
    os.sched_setaffinity(0, allowed)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jax", metavar="PYTHON", help="a Python that has jax and optax")
    parser.add_argument("--d3rlpy", metavar="PYTHON", help="a Python that has d3rlpy")
    parser.add_argument("--threads", action="store_true", help="also show how the rate grows with threads")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.4, help="of each side's turn")
    arguments = parser.parse_args()

    def run(sides, turns=1):
        return race(sides, arguments.rounds, turns * arguments.seconds)

    dataset = random_dataset()
    with tempfile.TemporaryDirectory() as folder, one_core():
        dataset.save(path := Path(folder) / "data.npz")
        alone(dataset, run)
        if arguments.jax:
            beside_jax(arguments.jax, dataset, path, run)
        if arguments.d3rlpy:
            beside_d3rlpy(arguments.d3rlpy, dataset, path, run)
    if arguments.threads:
        by_threads(dataset, run)


if __name__ == "__main__":
    main()
