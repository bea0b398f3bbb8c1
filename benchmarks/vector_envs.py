"""Native vector envs beside Gymnasium's SyncVectorEnv, and the cost of a single step.

Usage: python benchmarks/vector_envs.py [--envs 256 2560]
"""

import argparse
import time
from typing import Any

import gymnasium
import numpy as np

CASES = [
    ("DiscreteMountainCar-v0", {}),
    ("DiscreteMountainCar-v0", {"bins": 300}),
    ("DiscreteMountainCar-v0", {"physics": True}),
    ("NChain-v0", {}),
    ("RiverSwim-v0", {}),
]


def microseconds_per_step(env: Any, actions: Any) -> float:
    """The best of three passes over `actions`."""
    passes = []
    for _ in range(3):
        env.reset(seed=0)
        start = time.process_time()
        for action in actions:
            env.step(action)
        passes.append(time.process_time() - start)
    return 1e6 * min(passes) / len(actions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=int, nargs="+", default=[256, 2560])
    sizes, rng = parser.parse_args().envs, np.random.default_rng(0)
    print("| Env | One env (µs a step) | Envs | Native (µs) | SyncVectorEnv (µs) | Speed-up |")
    print("|---|---|---|---|---|---|")
    for name, arguments in CASES:
        env_id = f"dualrl_envs:dualrl/{name}"
        env: Any = gymnasium.make(env_id, **arguments).unwrapped
        single = microseconds_per_step(env, rng.integers(env.n_actions, size=20_000).tolist())
        for size in sizes:
            actions = rng.integers(env.n_actions, size=(max(10, 64_000 // size), size))
            native, sync = (
                microseconds_per_step(gymnasium.make_vec(env_id, size, mode, **arguments), actions)
                for mode in ("vector_entry_point", "sync")
            )
            label = " ".join([name, *(f"{key}={value}" for key, value in arguments.items())])
            print(
                f"| {label} | {single:.2f} | {size:,} | {native:.1f} | {sync:,.0f} | {sync / native:.0f}x |"
            )


if __name__ == "__main__":
    main()
