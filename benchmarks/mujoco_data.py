"""Generate offline MuJoCo data: a part-trained SAC policy's rollouts ("medium"), and its replay.

    python benchmarks/mujoco_data.py FOLDER [--envs Hopper-v5 HalfCheetah-v5]

Files that exist are kept, so an interrupted run goes on.
"""

import argparse
from pathlib import Path

import gymnasium as gym
import torch
from stable_baselines3 import SAC

from dualrl_plugins import Dataset


def generate(folder, env_id, training_steps, rollout_steps):
    medium, replay = folder / f"{env_id}_medium.npz", folder / f"{env_id}_replay.npz"
    if medium.exists():
        return
    sac = SAC(
        "MlpPolicy",
        env_id,
        learning_rate=1e-3,
        batch_size=128,
        learning_starts=5000,
        seed=0,
        policy_kwargs={"net_arch": [96, 96]},
    )
    sac.learn(training_steps)
    Dataset.from_replay_buffer(sac.replay_buffer, gym.make(env_id)).save(replay)
    envs = gym.make_vec(env_id, 10, vectorization_mode="sync")
    Dataset.collect(envs, sac, rollout_steps).save(medium)
    for path in (replay, medium):
        print(f"{path.name}: mean return {Dataset.load(path).episode_returns().mean():.0f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--envs", nargs="+", default=["Hopper-v5", "HalfCheetah-v5"])
    parser.add_argument("--training-steps", type=int, default=60_000)
    parser.add_argument("--rollout-steps", type=int, default=100_000)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for env_id in arguments.envs:
        generate(arguments.folder, env_id, arguments.training_steps, arguments.rollout_steps)
