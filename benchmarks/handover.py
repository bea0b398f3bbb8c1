"""An agent's return, and that of each Stable-Baselines3 algorithm made from it, at once and after learning.

python benchmarks/handover.py MODEL LOG --env Pendulum-v1 --algorithms PPO SAC TD3 --seeds 0 1 2
"""

import argparse
import time

import stable_baselines3
import torch

from dualrl_agents import Agent
from dualrl_plugins import evaluate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("log", nargs="?", help="Without it, the agent plays to fit the critic.")
    parser.add_argument("--env", required=True)
    parser.add_argument("--algorithms", nargs="+", default=["PPO"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--episodes", type=int, default=20)
    options = parser.parse_args()
    torch.set_num_threads(1)

    def score(model: object) -> str:
        return f"{evaluate(model, options.env, options.episodes, seed=1000).returns.mean():.1f}"

    agent = Agent.load(options.model, options.env, options.log)
    print(f"agent {score(agent)}", flush=True)
    for name in options.algorithms:
        for seed in options.seeds:
            started = time.process_time()
            model = agent.to_sb3(getattr(stable_baselines3, name), options.env, seed=seed)
            seconds, first = time.process_time() - started, score(model)
            last = score(model.learn(options.steps))
            print(f"{name} seed {seed}: at once {first}, after {last}, made in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
