"""Returns of the neural dual agents with default settings: the final policy, for each seed.

    python benchmarks/neural_learning.py offline OUT --data FOLDER
    python benchmarks/neural_learning.py race OUT --data FOLDER --peer PYTHON
    python benchmarks/neural_learning.py mujoco OUT --data FOLDER [--peer PYTHON]
    python benchmarks/neural_learning.py online OUT

`offline` and `race` read cartpole_mixed.npz, pendulum_replay.npz and mountaincar_uniform.npz from FOLDER, and
`mujoco` the files of mujoco_data.py. PYTHON has d3rlpy, which in `mujoco` gets the processor time that DualV
took. `race` doubles DualV's updates until it reaches each task's goal, then follows d3rlpy for three times as
long. Finished runs in OUT are skipped.
"""

import argparse
import json
import tempfile
import zlib
from pathlib import Path

import d3rlpy_peer
import gymnasium as gym
import numpy as np
import torch

from dualrl_plugins import evaluate, sweep
from dualrl_plugins.runs.supervisor import EVALUATION_SEED

RETURN, SECONDS = "eval/mean_reward", "time/learning_cpu_seconds"
# d3rlpy's defaults for discrete actions are meant for Atari, and far too slow for runs this short.
CQL = {"learning_rate": 1e-3, "target_update_interval": 100}
DOUBLE_DQN = CQL | {"target_update_interval": 20}
# For each dataset: its env, and d3rlpy's algorithm, width and settings.
OFFLINE = {
    "cartpole_mixed": ("CartPole-v1", "discrete_cql", 64, CQL),
    "pendulum_replay": ("Pendulum-v1", "iql", 256, {}),
    "mountaincar_uniform": ("MountainCar-v0", "double_dqn", 64, DOUBLE_DQN),
}
GOALS = {"cartpole_mixed": 490, "pendulum_replay": -165, "mountaincar_uniform": -115}
MUJOCO = {
    f"{env}_{kind}": (env, "iql", 256, {})
    for env in ("Hopper-v5", "HalfCheetah-v5")
    for kind in ("medium", "replay")
}
# RL Zoo's tuned settings, since DQN's defaults seldom solve CartPole.
DQN = {
    "agent": "sb3:dqn",
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "learning_starts": 1000,
    "train_freq": 256,
}
DQN |= {"gradient_steps": 128, "target_update_interval": 10, "exploration_fraction": 0.16}
DQN |= {"exploration_final_eps": 0.04, "policy_kwargs": {"net_arch": [256, 256]}}
ONLINE = [
    ("Pendulum-v1", -200, {"agent": "dual-q", "timesteps": 2800, "eval_every": 200}),
    ("Pendulum-v1", -200, {"agent": "sb3:sac", "learning_rate": 1e-3, "timesteps": 3600, "eval_every": 200}),
    ("CartPole-v1", 475, {"agent": "dual-q", "timesteps": 10_000, "eval_every": 500}),
    ("CartPole-v1", 475, DQN | {"timesteps": 50_000, "eval_every": 1000}),
]


def finished(config, arguments):
    results = sweep(
        config | {"seeds": arguments.seeds}, arguments.out, workers=arguments.workers, report=False
    )
    if results.failures:
        raise SystemExit(results.failures[0].error)
    return results.runs


def show(*cells):
    def text(cell):
        return " ".join(f"{x:.0f}" for x in np.atleast_1d(cell)).replace("nan", "-")

    print(
        "| " + " | ".join(cell if isinstance(cell, str) else text(cell) for cell in cells) + " |", flush=True
    )


class Scripted:
    """d3rlpy's exported policy, behind `predict`."""

    def __init__(self, path, env):
        self.network, self.observation_space = torch.jit.load(path), env.observation_space
        self.action_space = env.action_space

    @torch.no_grad()
    def predict(self, observation, state=None, deterministic=True):
        return self.network(torch.as_tensor(observation, dtype=torch.float32)[None]).numpy()[0], state


def peer_returns(arguments, name, task, seed, times, episodes):
    """The return of d3rlpy's policy after each of `times`, in processor seconds."""
    env, algorithm, width, settings = task
    digest = zlib.crc32(json.dumps([task, times, episodes]).encode())
    saved = arguments.out / f"d3rlpy-{name}-{seed}-{digest:x}.json"
    if not saved.exists():
        env, data = gym.make(env), str(arguments.data / f"{name}.npz")
        with tempfile.TemporaryDirectory() as folder:
            checkpoints = [(seconds, f"{folder}/{seconds}.pt") for seconds in times]
            request = {"algorithm": algorithm, "data": data, "width": width, "checkpoints": checkpoints}
            d3rlpy_peer.ask(arguments.peer, **request, seed=seed, settings=settings)
            policies = [Scripted(path, env) for _, path in checkpoints]
        scores = [evaluate(policy, env, episodes, seed=EVALUATION_SEED + seed) for policy in policies]
        saved.parent.mkdir(parents=True, exist_ok=True)
        saved.write_text(json.dumps([score.returns.mean() for score in scores]))
    return json.loads(saved.read_text())


def our_returns(arguments, name, task, agent, updates, episodes):
    """Each seed's return, and the mean processor time."""
    run = {"agent": agent, "env": task[0], "dataset": str(arguments.data / f"{name}.npz")}
    runs = finished(run | {"timesteps": updates, "eval_every": 0, "final_episodes": episodes}, arguments)
    returns, seconds = ([one.result[key] for one in runs] for key in (RETURN, SECONDS))
    show(name, f"{agent}, {updates:,} updates", returns, np.mean(returns), np.mean(seconds))
    return returns, np.mean(seconds)


def show_peer(arguments, name, task, times, episodes):
    curves = [peer_returns(arguments, name, task, seed, times, episodes) for seed in range(arguments.seeds)]
    for seconds, returns in zip(times, np.transpose(curves), strict=True):
        show(name, f"d3rlpy {task[1]}", returns, returns.mean(), seconds)


def offline(arguments, tasks, episodes):
    for name in arguments.only or tasks:
        for agent in arguments.agents:
            _, seconds = our_returns(arguments, name, tasks[name], agent, arguments.updates, episodes)
            if arguments.peer and agent == "dual-v":
                show_peer(arguments, name, tasks[name], [seconds], episodes)


def race(arguments):
    for name in arguments.only or OFFLINE:
        for share in (8, 4, 2, 1):
            returns, seconds = our_returns(
                arguments, name, OFFLINE[name], "dual-v", arguments.updates // share, 100
            )
            if np.mean(returns) >= GOALS[name]:
                break
        show_peer(arguments, name, OFFLINE[name], [seconds * halves / 2 for halves in range(1, 7)], 100)


def online(arguments):
    print("| Env | Agent | Steps to the goal | CPU seconds to the goal | Final return |\n" + "|---" * 5 + "|")
    for env, goal, method in ONLINE:
        if method["agent"] == "dual-q" or not arguments.ours_only:
            runs = finished(method | {"env": env, "eval_episodes": 10, "final_episodes": 50}, arguments)
            curves = [[run.curve(RETURN, x=x) for run in runs] for x in ("step", SECONDS)]
            firsts = [[np.append(x[y >= goal], np.nan)[0] for x, y in each] for each in curves]
            show(env, method["agent"], *firsts, [run.result[RETURN] for run in runs])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", choices=["offline", "race", "mujoco", "online"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--only", nargs="+", choices=OFFLINE | MUJOCO, help="which datasets to use")
    parser.add_argument("--agents", nargs="+", default=["dual-v", "dual-q"])
    parser.add_argument("--updates", type=int, default=20_000)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--peer", help="a Python that has d3rlpy")
    parser.add_argument("--ours-only", action="store_true", help="leave out Stable-Baselines3")
    arguments = parser.parse_args()
    if arguments.suite == "online":
        online(arguments)
    else:
        print("| Data | Agent | Return by seed | Mean | CPU seconds |\n" + "|---" * 5 + "|")
        if arguments.suite == "race":
            race(arguments)
        else:
            offline(arguments, *((OFFLINE, 100) if arguments.suite == "offline" else (MUJOCO, 10)))
