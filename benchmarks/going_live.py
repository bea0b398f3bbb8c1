"""What DualV earns in the episodes that it really plays, once it goes on from a log in the env.

    python benchmarks/going_live.py OUT --suite FOLDER --logs FOLDER

The folders are those of offline.py. OUT keeps the offline models and results.jsonl, whose runs are skipped.
"""

import argparse
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from offline_tasks import ROBOTS, TASKS, suite_module
from stable_baselines3.common.callbacks import BaseCallback

from dualrl_agents import DualV
from dualrl_plugins import evaluate

WINDOW = 5000


class Episodes(BaseCallback):
    def _init_callback(self):
        self.ended = []

    def _on_step(self):
        self.ended += [
            (self.num_timesteps, info["episode"]["r"]) for info in self.locals["infos"] if "episode" in info
        ]
        return True


def measure(arguments, name):
    """Returns are plain sums over episodes. `worst` is the least mean of those that end in one window."""
    task, path = TASKS[name](arguments), arguments.out / f"{name}.zip"
    if name == "inventory":
        env, updates, count = suite_module(arguments, "sims").Inventory(), 8000, 300
    else:
        env, updates, count = (
            gym.make(suite_module(arguments, "locomotion").TASKS[task.family][0]),
            30_000,
            10,
        )
    if not path.exists():
        DualV("MlpPolicy", dataset=task.log(0), seed=0).learn(updates).save(path)
    agent, episodes = DualV.load(path, env, task.log(0), online=True), Episodes()
    before = evaluate(agent, env, count, seed=1000).returns.mean()
    agent.learn(arguments.steps, episodes)
    times, returns = np.array(episodes.ended).T
    firsts = range(0, max(arguments.steps - WINDOW, 0) + 1, 500)
    worst = min(returns[(times > first) & (times <= first + WINDOW)].mean() for first in firsts)
    after = evaluate(agent, env, count, seed=1000).returns.mean()
    return {"before": round(before), "worst": round(worst), "after": round(after)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    for folder in ("--suite", "--logs"):
        parser.add_argument(folder, type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", default=["inventory", *(f"{robot}_medium" for robot in ROBOTS)])
    parser.add_argument("--steps", type=int, default=30_000)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    arguments.out.mkdir(parents=True, exist_ok=True)
    with (arguments.out / "results.jsonl").open("a+", buffering=1) as results:
        results.seek(0)
        done = [json.loads(line)["job"] for line in results]
        for job in ([name, arguments.steps] for name in arguments.tasks):
            if job not in done:
                print(line := json.dumps({"job": job} | measure(arguments, job[0])))
                results.write(line + "\n")
