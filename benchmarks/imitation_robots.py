"""ILQ beside BC on the suite's robots, in normalised scores.

    python benchmarks/imitation_robots.py RESULTS.jsonl --suite FOLDER --logs FOLDER

The folders are those of offline.py. `unlabelled` is one expert episode beside the mixed log and a ninth as
many more of the expert's rows, and `observations` is the same without that episode's actions. `online` is
one episode and env steps. A number is so many episodes alone. Runs that RESULTS already holds are skipped.
"""

import argparse
import itertools
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from offline_tasks import ROBOTS, TASKS, suite_module

from dualrl_agents import BC, ILQ
from dualrl_plugins import Dataset

TIMESTEPS = {"unlabelled": 20_000, "observations": 20_000, "online": 30_000, "1": 4000, "3": 4000, "10": 4000}
CHECKPOINTS, CHECKPOINT_STEPS = 11, 2000


def inputs(folders, robot, count, seed):
    """`count` of the expert's whole episodes, and the unlabelled rows."""
    expert, mixed = (Dataset.load(folders.logs / f"{robot}_{kind}.npz") for kind in ("expert", "mixed"))
    order, lengths = np.random.default_rng(seed).permutation(expert.n_episodes - 1), expert.episode_lengths()
    shown = order[lengths[order] == lengths.max()][:count]
    rest = order[~np.isin(order, shown)]
    rest = rest[: np.searchsorted(lengths[rest].cumsum(), len(mixed) / 9) + 1]
    return expert.episodes(shown), Dataset.concatenate([mixed, expert.episodes(rest)])


def reward_correlation(folders, robot, agent):
    """Between the recovered and the true returns of whole episodes of every checkpoint."""
    path, suite = folders.logs / f"{robot}_checkpoints.npz", suite_module(folders, "locomotion")
    if not path.exists():
        policies = (suite.checkpoint(robot, n, np.random.default_rng(n)) for n in range(CHECKPOINTS))
        logs = [Dataset.collect(gym.make(suite.TASKS[robot][0]), one, CHECKPOINT_STEPS) for one in policies]
        whole = (np.flatnonzero((log.terminations | log.truncations)[log.episode_ends])[:4] for log in logs)
        Dataset.concatenate(map(Dataset.episodes, logs, whole, strict=True)).save(path)
    log = Dataset.load(path)
    rewards = agent.reward(log.observations, log.actions, log.next_observations, log.terminations)
    sums = np.add.reduceat(rewards, log.episode_ends + 1 - log.episode_lengths())
    return np.corrcoef(sums, log.episode_returns())[0, 1]


def measure(folders, robot, setting, seed):
    timesteps = folders.timesteps or TIMESTEPS[setting]
    shown, unlabelled = inputs(folders, robot, int(setting) if setting.isdigit() else 1, seed)
    given, cloned = {"dataset": shown}, {"bc": shown} if setting.isdigit() else {}
    if setting == "online":
        given |= {"env": suite_module(folders, "locomotion").TASKS[robot][0], "online": True}
    elif setting == "unlabelled":
        given, cloned = given | {"supplementary": unlabelled}, {"bc_unlabelled": unlabelled}
    elif setting == "observations":
        flags = shown.terminations, shown.truncations
        given = {"dataset": Dataset(shown.observations, None, None, shown.next_observations, *flags)}
        given["supplementary"] = unlabelled
    agents = {"ilq": ILQ("MlpPolicy", seed=seed, **given)}
    agents |= {name: BC("MlpPolicy", dataset=data, seed=seed) for name, data in cloned.items()}
    score = TASKS[f"{robot}_mixed"](folders).score
    found = {name: round(score(agent.learn(timesteps))[0], 1) for name, agent in agents.items()}
    return found | {
        "timesteps": timesteps,
        "pearson": round(reward_correlation(folders, robot, agents["ilq"]), 3),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    for folder in ("--suite", "--logs"):
        parser.add_argument(folder, type=Path, required=True)
    parser.add_argument("--robots", nargs="+", choices=ROBOTS, default=ROBOTS)
    parser.add_argument("--settings", nargs="+", choices=TIMESTEPS, default=list(TIMESTEPS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--timesteps", type=int, help="in place of each setting's own")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    lines = arguments.results.read_text().splitlines() if arguments.results.exists() else []
    done = [json.loads(line)["job"] for line in lines]
    for job in map(list, itertools.product(arguments.robots, arguments.settings, arguments.seeds)):
        if job not in done:
            line = json.dumps({"job": job} | measure(arguments, *job))
            print(line, flush=True)
            with arguments.results.open("a") as results:
                results.write(line + "\n")
