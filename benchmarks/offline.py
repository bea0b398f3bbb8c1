"""What agents with default settings learn from logs, scored by the simulators that made them.

    python benchmarks/offline.py RESULTS.jsonl --suite FOLDER --logs FOLDER --data FOLDER

The suite's folder has sims.py and locomotion.py, --logs has what the latter writes, and --data the classic
control logs. An agent is a registered name, with any settings after it: `dual-v:n_steps=1`. Runs that
RESULTS already holds are skipped. Seeds, and logs of one robot, are stacked.
"""

import argparse
import ast
import io
import itertools
import json
import multiprocessing
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from pathlib import Path

import numpy as np
import torch
from offline_tasks import TASKS

from dualrl_agents import Agent, learn_together
from dualrl_plugins import get


def train(arguments, agent, runs):
    """Each run's model file."""
    name, *pairs = agent.split(":")
    settings = {key: ast.literal_eval(value) for key, value in (pair.split("=") for pair in pairs)}
    stream = torch.cuda.Stream() if arguments.device == "cuda" else None  # so that stacks share the GPU
    with torch.cuda.stream(stream):
        with arguments.building:  # layers draw their first weights from one global generator
            agents = []
            for task, seed in ((TASKS[task](arguments), seed) for task, seed in runs):
                own = {"dataset": task.log(seed), "seed": seed, "device": arguments.device}
                agents.append(get("agent", name)("MlpPolicy", **own | task.settings | settings))
        files = [io.BytesIO() for _ in agents]
        for model, file in zip(learn_together(agents, arguments.updates), files, strict=True):
            model.save(file)
    return files


def score(folders, task, file):
    torch.set_num_threads(1)
    return [float(number) for number in TASKS[task](folders).score(Agent.load(file, device="cpu"))]


def read(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return {
        (row["agent"], row["task"], row["seed"], row["updates"]): row["score"]
        for row in map(json.loads, lines)
    }


def run(arguments):
    done, stacks = read(arguments.results), defaultdict(list)
    for agent, task, seed in itertools.product(arguments.agents, arguments.tasks, range(arguments.seeds)):
        if (agent, task, seed, arguments.updates) not in done:
            stacks[agent, TASKS[task](arguments).family].append((task, seed))
    folders = argparse.Namespace(suite=arguments.suite)

    def finish(agent, runs):
        files = train(arguments, agent, runs)
        scores = [
            scorers.submit(score, folders, task, file) for (task, _), file in zip(runs, files, strict=True)
        ]
        return [
            {
                "agent": agent,
                "task": task,
                "seed": seed,
                "updates": arguments.updates,
                "score": found.result(),
            }
            for (task, seed), found in zip(runs, scores, strict=True)
        ]

    with ProcessPoolExecutor(arguments.workers) as scorers, ThreadPoolExecutor(arguments.workers) as trainers:
        for stack in as_completed(
            trainers.submit(finish, agent, runs) for (agent, _), runs in stacks.items()
        ):
            with arguments.results.open("a") as results:
                results.writelines(json.dumps(row) + "\n" for row in stack.result())


def report(arguments):
    done = read(arguments.results)
    print("| Task | " + " | ".join(arguments.agents) + " |\n" + "|---" * (len(arguments.agents) + 1) + "|")
    for task in arguments.tasks:
        cells = []
        for agent in arguments.agents:
            scores = np.array([done[agent, task, seed, arguments.updates] for seed in range(arguments.seeds)])
            cells.append(
                ", ".join(f"{part.mean():.1f} ({part.min():.1f} to {part.max():.1f})" for part in scores.T)
            )
        print(f"| {task} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    for folder in ("--suite", "--logs", "--data"):
        parser.add_argument(folder, type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--agents", nargs="+", default=["dual-v", "dual-q"])
    parser.add_argument("--updates", type=int, default=30_000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=1, help="stacks at a time")
    arguments = parser.parse_args(namespace=argparse.Namespace(building=multiprocessing.Lock()))
    torch.set_num_threads(1)
    run(arguments)
    report(arguments)
