"""What deep CDPO, its ablations and its baselines earn, and how steadily.

    python benchmarks/deep_learning.py RESULTS.csv [--tasks NAME ...] [--methods NAME ...] [--seeds N ...]

Runs that RESULTS already holds are skipped. A row has the deterministic policy's return at each evaluation
(`curve`), the largest drop between two, the least from the first within a tenth of the best on (`kept`, as a
share of the best), the reward summed over the steps played, and the mean KL that a replanning moves them by.
"""

import argparse
import csv
import itertools
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback

from dualrl_agents import CDPO, HUCRL, PSRL
from dualrl_plugins import Backprop, evaluate

SWING_UP = "dualrl_envs:dualrl/InvertedPendulumSwingUp-v0"
# The env, its arguments, the steps, the steps between evaluations, and the episodes in one.
TASKS = {
    "Pendulum": ("Pendulum-v1", {}, 1400, 200, 20),
    "InvertedPendulum": ("InvertedPendulum-v5", {}, 1500, 125, 3),
    "CartPole": ("CartPole-v1", {}, 2000, 250, 5),
    "Swing-up": (SWING_UP, {}, 2400, 200, 5),
    "Sparse swing-up": (SWING_UP, {"sparse": True, "action_cost": 0.2}, 4000, 500, 5),
    "Pusher": ("Pusher-v5", {}, 20_000, 2500, 20),
    "Hopper": ("Hopper-v5", {}, 25_000, 1000, 3),
    "Walker2d": ("Walker2d-v5", {}, 25_000, 1000, 3),
    "HalfCheetah": ("HalfCheetah-v5", {}, 25_000, 1000, 3),
    "Ant": ("Ant-v5", {"include_cfrc_ext_in_observation": False}, 25_000, 1000, 3),
}
METHODS = {
    "CDPO": (CDPO, {}),
    "PSRL": (PSRL, {}),
    "H-UCRL": (HUCRL, {}),
    "greedy": (CDPO, {"eta": 0, "reference": "least_squares"}),
    "least-squares": (CDPO, {"reference": "least_squares"}),
    "referential-only": (CDPO, {"conservative": False}),
    "conservative-only": (CDPO, {"referential": False}),
    "unconstrained": (CDPO, {"eta": 100}),
    "unaveraged": (CDPO, {"solver": Backprop(averaged_share=0)}),
    "dyna": (CDPO, {"solver": "dyna"}),
    "mpc": (CDPO, {"solver": "mpc"}),
    "SAC": (SAC, {}),
    "PPO": (PPO, {}),
}
COLUMNS = "task method steps seed final_return largest_drop kept summed_return policy_kl seconds curve"
REPLAN_EVERY, KL_ROWS = 20, 256


class Watch(BaseCallback):
    def __init__(self, env, every, episodes):
        super().__init__()
        self.env, self.every, self.episodes = env, every, episodes
        self.curve, self.summed, self.shifts, self.watching, self.earlier = [], 0.0, [], 0.0, None

    def _on_step(self):
        began = time.process_time()
        self.summed += float(self.locals["rewards"].sum())
        if self.num_timesteps % REPLAN_EVERY == 0 and getattr(self.model, "planner", None):
            self.measure_shift(self.model)
        if self.num_timesteps % self.every == 0:
            self.curve.append(evaluate(self.model, self.env, self.episodes, seed=1000).returns.mean())
        self.watching += time.process_time() - began
        return True

    @torch.no_grad()
    def measure_shift(self, agent):
        def policy(observations):
            return agent.planner.actor(agent.policy.features(observations))

        if self.earlier is not None and agent.num_timesteps > agent.planner.warmup:
            self.shifts.append(float(policy(self.earlier[0]).kl(self.earlier[1]).mean()))
        latest = agent.replay.data.observations[-KL_ROWS:].clone()
        self.earlier = latest, policy(latest)


def measure(task, method, steps, seed):
    name, arguments, _, every, episodes = TASKS[task]
    watch = Watch(gym.make(name, **arguments), every, episodes)
    (kind, settings), began = METHODS[method], time.process_time()
    kind("MlpPolicy", gym.make(name, **arguments), seed=seed, **settings).learn(steps, watch)
    curve = np.array(watch.curve)
    kept = curve[(curve >= 0.9 * curve.max()).argmax() :].min() / curve.max() if curve.max() > 0 else None
    return [
        round(curve[-1]),
        round(max(-np.diff(curve).min(), 0)),
        kept and round(kept, 2),
        round(watch.summed),
        round(np.mean(watch.shifts), 3) if watch.shifts else None,
        round(time.process_time() - began - watch.watching),
        " ".join(f"{value:.0f}" for value in curve),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["CDPO"])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(3))
    parser.add_argument("--steps", type=int, help="in place of each task's own")
    given = parser.parse_args()
    torch.set_num_threads(1)
    with given.results.open("a+", buffering=1, newline="") as results:
        results.seek(0)
        done, writer = [row[:4] for row in csv.reader(results)], csv.writer(results, lineterminator="\n")
        if not done:
            writer.writerow(COLUMNS.split())
        for task, method, seed in itertools.product(given.tasks, given.methods, given.seeds):
            job = task, method, given.steps or TASKS[task][2], seed
            if list(map(str, job)) not in done:
                writer.writerow(row := [*job, *measure(*job)])
                print(*row, flush=True)
