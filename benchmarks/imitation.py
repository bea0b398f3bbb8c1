"""ILQ beside plain cloning as demonstrations get scarce, and with supplementary data.

    python benchmarks/imitation.py scarce OUT --data FOLDER
    python benchmarks/imitation.py mixed OUT --data FOLDER

`--data` holds imitation_cartpole.npz and imitation_pendulum.npz (the test rollouts of the `imitation`
library) and pendulum_replay.npz. Each seed draws its own
episodes. Finished runs in OUT are skipped.
"""

import argparse
from itertools import cycle
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

from dualrl_plugins import Dataset, evaluate, sweep
from dualrl_plugins.nn.adam import Adam
from dualrl_plugins.nn.policies import MlpPolicy
from dualrl_plugins.runs.saved import load_model
from dualrl_plugins.runs.supervisor import EVALUATION_SEED

RETURN = "eval/mean_reward"


def mountain_car_expert():
    """Push the way that the car is going."""
    return Dataset.collect("MountainCar-v0", lambda observation: 2 * int(observation[1] >= 0), 6000)


class RecordedStarts(gym.Wrapper):
    """Pendulum, from each of the expert's starts in turn. The start sets a return more than skill does."""

    def __init__(self, expert):
        super().__init__(gym.make("Pendulum-v1"))
        self.starts = cycle(expert.start_observations())

    def reset(self, **settings):
        info, start = self.env.reset(**settings)[1], next(self.starts)
        self.unwrapped.state = np.array([np.arctan2(start[1], start[0]), start[2]], float)
        return start, info


def draw(env_id, expert, count, seed):
    """Episodes that last to the time limit or, if there are none, that terminate."""
    full = expert.episode_lengths()[:-1] >= gym.spec(env_id).max_episode_steps
    whole = np.flatnonzero(full if full.any() else expert.terminations[expert.episode_ends][:-1])
    return expert.episodes(np.random.default_rng(seed).permutation(whole)[:count])


def cloned(env_id, demonstrations, updates, seed):
    """Maximum likelihood, with ILQ's network, scaling, batches and Adam, but no weight decay."""
    env = gym.make(env_id)
    torch.manual_seed(seed)
    policy = MlpPolicy(env.observation_space, env.action_space, net_arch=[64, 64])
    observations = torch.as_tensor(demonstrations.observations)
    policy.scaler.fit(observations)
    inputs, actions = (
        policy.scaler(observations),
        policy.actor.from_env(torch.as_tensor(demonstrations.actions)),
    )
    adam = Adam(policy.parameters())
    for update, rows in enumerate(torch.randint(len(actions), (updates, 256))):
        loss = -policy.actor(inputs[rows]).log_prob(actions[rows]).mean()
        adam.descend(loss, 1e-3 * np.cos(update / updates * np.pi / 2) ** 2)
    return policy


def ilq_run(arguments, env_id, demonstrations, seed, supplementary=None):
    run = {"agent": "il-q", "env": env_id, "timesteps": arguments.updates, "seeds": [seed], "eval_every": 0}
    run["final_episodes"] = 50
    for name, dataset in (("dataset", demonstrations), ("supplementary", supplementary)):
        if dataset is not None:
            path = arguments.out / f"{env_id}-{name}-{len(dataset)}-{seed}.npz"
            if not path.exists():
                dataset.save(path)
            run[name] = str(path)
    return sweep(run, arguments.out, workers=0, report=False).runs[0]


def show(*cells):
    def text(returns):
        return f"{np.mean(returns):.0f} ({' '.join(f'{x:.0f}' for x in returns)})"

    print(
        "| " + " | ".join(text(cell) if isinstance(cell, list) else str(cell) for cell in cells) + " |",
        flush=True,
    )


def mean_return(model, env_id, expert, seed):
    if env_id == "Pendulum-v1":
        return evaluate(model, RecordedStarts(expert), len(expert.episode_returns())).returns.mean()
    return evaluate(model, env_id, 100, seed=EVALUATION_SEED + seed).returns.mean()


def scarce(arguments, seeds):
    cases = [
        ("CartPole-v1", Dataset.load(arguments.data / "imitation_cartpole.npz", "CartPole-v1"), [1]),
        ("Pendulum-v1", Dataset.load(arguments.data / "imitation_pendulum.npz", "Pendulum-v1"), [10, 3]),
        ("MountainCar-v0", mountain_car_expert(), [3]),
    ]
    print("| Env | Expert | Episodes | ILQ | Cloning |\n" + "|---" * 5 + "|")
    for env, expert, counts in cases:
        for count in counts:
            drawn = [(draw(env, expert, count, seed), seed) for seed in seeds]
            ours = [load_model(ilq_run(arguments, env, *each).folder.model) for each in drawn]
            clones = [cloned(env, data, arguments.updates, seed) for data, seed in drawn]
            returns = [
                [mean_return(model, env, expert, seed) for model, seed in zip(models, seeds, strict=True)]
                for models in (ours, clones)
            ]
            ended = (expert.terminations | expert.truncations)[expert.episode_ends]
            show(env, round(expert.episode_returns()[ended].mean()), count, *returns)


def mixed(arguments, seeds):
    env = "Pendulum-v1"
    expert, mediocre = (
        Dataset.load(arguments.data / f"{name}.npz", env)
        for name in ("imitation_pendulum", "pendulum_replay")
    )
    other = Dataset.concatenate([mediocre, Dataset.collect(env, None, 10_000)])
    returns = [
        [ilq_run(arguments, env, draw(env, expert, 1, seed), seed, data).result[RETURN] for seed in seeds]
        for data in (None, other)
    ]
    print("| Env | Expert | Mediocre data | ILQ | With supplementary data |\n" + "|---" * 5 + "|")
    show(env, *(round(data.episode_returns().mean()) for data in (expert, mediocre)), *returns)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", choices=["scarce", "mixed"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--updates", type=int, default=20_000)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    {"scarce": scarce, "mixed": mixed}[arguments.suite](arguments, range(arguments.seeds))
