"""Env steps a second of tabular CDPO beside Stable-Baselines3's DQN, and peak memory on Taxi."""

import resource
import sys
import time
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3 import DQN

from dualrl_agents import CDPO, PSRL


def chain() -> gym.Env:
    return gym.make("dualrl_envs:dualrl/NChain-v0", n=15, max_episode_steps=-1)


def steps_a_second(agent: Any, steps: int) -> float:
    start = time.process_time()
    agent.learn(steps)
    return steps / (time.process_time() - start)


def main() -> None:
    torch.set_num_threads(1)
    CDPO("TabularPolicy", chain()).learn(20)  # compiles, or loads the compiled loops
    print("| Env steps a second | Steps | CDPO | PSRL | DQN |\n|---|---|---|---|---|")
    for name, make_env, steps in (
        ("15-chain", chain, 15_000),
        ("Taxi-v4", lambda: gym.make("Taxi-v4"), 20_000),
    ):
        policies = {CDPO: "TabularPolicy", PSRL: "TabularPolicy", DQN: "MlpPolicy"}
        agents = (cls(policy, make_env(), seed=0, device="cpu") for cls, policy in policies.items())
        rates = " | ".join(f"{steps_a_second(agent, steps):,.0f}" for agent in agents)
        print(f"| {name} | {steps:,} | {rates} |", flush=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"\nPeak memory of the whole process: {peak / 2**20:,.0f} MiB")


if __name__ == "__main__":
    main()
