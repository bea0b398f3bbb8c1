"""The logs of the offline benchmark, each with a way to find a policy's true worth."""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import own_sims

from dualrl_plugins import Dataset

ROBOTS, KINDS = ("hopper", "halfcheetah", "walker2d"), ("medium", "medium_expert", "mixed")
CLASSIC = {
    "cartpole": ("CartPole-v1", "cartpole_mixed"),
    "pendulum": ("Pendulum-v1", "pendulum_replay"),
    "mountaincar": ("MountainCar-v0", "mountaincar_uniform"),
}
SIMULATED_ROWS, PADDING, FIRST_EVALUATION_SEED = 30_000, 12, 1000


@dataclass
class Task:
    log: Callable[[int], Dataset]
    """From a seed."""
    score: Callable[..., list[float]]
    """From an agent: its return, then its cost if it has a budget."""
    family: str
    """Tasks of one family have the same spaces, and are stacked."""
    settings: dict = field(default_factory=dict)


def suite_module(folders, name):
    if str(folders.suite) not in sys.path:
        sys.path.append(str(folders.suite))
    return importlib.import_module(name)


def mean_return(agent, env_id, episodes, padding=0):
    """The episodes run side by side, so that the policy sees them as a batch."""
    envs = [gym.make(env_id) for _ in range(episodes)]
    live, total = {env: env.reset(seed=FIRST_EVALUATION_SEED + n)[0] for n, env in enumerate(envs)}, 0.0
    while live:
        actions = agent.predict(padded(np.array([*live.values()]), padding), deterministic=True)[0]
        for env, action in zip(list(live), actions, strict=True):
            live[env], reward, terminated, truncated, _ = env.step(action)
            total += reward
            if terminated or truncated:
                del live[env]
    return total / episodes


def padded(observations, columns):
    return np.pad(observations, [(0, 0), (0, columns)])


def locomotion(folders, robot, kind):
    def score(agent):
        env_id, worst, best, *_ = suite_module(folders, "locomotion").TASKS[robot]
        return [100 * (mean_return(agent, env_id, 10) - worst) / (best - worst)]

    return Task(lambda seed: Dataset.load(Path(folders.logs, f"{robot}_{kind}.npz")), score, robot)


def classic(folders, name, padding):
    env_id, file = CLASSIC[name]

    def log(seed):
        rows = Dataset.load(Path(folders.data, f"{file}.npz"), env_id)
        before, after = (padded(part, padding) for part in (rows.observations, rows.next_observations))
        flags = rows.terminations, rows.truncations
        return Dataset(before, rows.actions, rows.rewards, after, *flags, action_space=rows.action_space)

    return Task(log, lambda agent: [mean_return(agent, env_id, 100, padding)], f"{name}{padding}")


def simulated(folders, name, masked=False, **settings):
    def simulator():
        sims = suite_module(folders, "sims")
        return sims, getattr(own_sims if hasattr(own_sims, name) else sims, name)()

    def log(seed):
        sims, sim = simulator()
        rows = sims.make_log(sim, SIMULATED_ROWS // sim.horizon, seed=seed)
        if masked:
            rows["action_masks"] = sim.legal(rows["observations"])
            rows["next_action_masks"] = sim.legal(rows["next_observations"])
        return Dataset(**rows, observation_space=sim.observation_space, action_space=sim.action_space)

    def score(agent):
        (sims, sim), state = simulator(), None

        def act(observations):
            nonlocal state
            masks = {"action_masks": sim.legal(observations)} if masked else {}
            actions, state = agent.predict(observations, state, deterministic=True, **masks)
            return actions

        found = sims.true_value(sim, act)
        return [found.value, found.cost] if "budget" in settings else [found.value]

    return Task(log, score, f"{name}{masked}{settings}", settings)


TASKS = {
    **{f"{robot}_{kind}": partial(locomotion, robot=robot, kind=kind) for robot in ROBOTS for kind in KINDS},
    "inventory": partial(simulated, name="Inventory"),
    "battery": partial(simulated, name="Battery"),
    "battery_budget": partial(simulated, name="Battery", budget=5.0),
    "campaigns": partial(simulated, name="Campaigns"),
    "irrigation": partial(simulated, name="Irrigation"),
    "irrigation_history": partial(simulated, name="Irrigation", history=8),
    "beds": partial(simulated, name="Beds"),
    "dispatch": partial(simulated, name="Dispatch"),
    "dispatch_masked": partial(simulated, name="Dispatch", masked=True),
    "pricing": partial(simulated, name="Pricing"),
    "maintenance": partial(simulated, name="Maintenance"),
    "maintenance_history": partial(simulated, name="Maintenance", history=8),
    **{name: partial(classic, name=name, padding=0) for name in CLASSIC},
    **{f"{name}_padded": partial(classic, name=name, padding=PADDING) for name in CLASSIC},
}
