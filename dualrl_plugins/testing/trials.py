"""An agent on a small problem, and the checks that hold whichever of its parts is under test."""

import copy
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from dualrl_plugins.core import registry
from dualrl_plugins.core.hookspecs import Factory
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.evaluation.episodes import evaluate
from dualrl_plugins.testing.faults import CheckError, during, require
from dualrl_plugins.testing.problems import GAMMA, SLIDER_PASS, lake, sliders

N_PROBES = 16


@dataclass(frozen=True)
class Trial:
    factory: Factory
    policy: str
    make_env: Callable[[], gym.Env]
    settings: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.policy} with {self.make_env().action_space} actions"

    def build(self, **changes: Any) -> Any:
        settings = {"seed": 0} | self._fresh_settings() | changes
        return self.factory(self.policy, self.make_env(), **settings)

    def learned(self, timesteps: int, **changes: Any) -> Any:
        with during(f"Learning on {self}"):
            return self.build(**changes).learn(timesteps)

    def reloaded(self, agent: Any) -> Any:
        """`agent` after a round trip through a file. Parts are passed again, as they may be unregistered."""
        with during("Saving and loading"), tempfile.TemporaryDirectory() as folder:
            agent.save(path := Path(folder, "model.zip"))
            return type(agent).load(path, self.make_env(), **self._fresh_settings())

    def _fresh_settings(self) -> dict[str, Any]:
        return {
            name: value if isinstance(value, Dataset) else copy.deepcopy(value)
            for name, value in self.settings.items()
        }


def offline_trials(agent: str, tabular: bool, goal: float = 0.0, **settings: Any) -> Iterator[Trial]:
    """The problems for one kind of policy, with data, for a registered agent that hosts a part."""
    factory, settings = registry.get("agent", agent), {"gamma": GAMMA, "device": "cpu"} | settings
    if tabular:
        yield Trial(factory, "TabularPolicy", lake, settings | {"dataset": Dataset.uniform(lake(), 20_000)})
        return
    settings |= {"batch_size": 64, "learning_rate": 3e-3, "policy_kwargs": {"net_arch": [32, 32]}}
    for make_env in sliders(goal):
        dataset = Dataset.collect(make_env(), n_steps=250)
        yield Trial(factory, "MlpPolicy", make_env, settings | {"dataset": dataset})


def accepted(*groups: Iterable[Trial]) -> list[Trial]:
    """The first trial of each group that is not refused at the outset. At least one must be found."""
    found, refusals = [], {}
    for group in groups:
        for trial in group:
            with during(f"Setting up {trial}"):
                try:
                    trial.build().learn(0)
                except (ValueError, AssertionError) as error:  # Stable-Baselines3 refuses with the second
                    refusals[str(trial)] = error
                    continue
            found.append(trial)
            break
    if not found:
        reasons = "".join(f"\n{trial}: {error}" for trial, error in refusals.items())
        raise CheckError(f"Every test problem was refused.{reasons}")
    return found


def probes(agent: Any) -> list[Any]:
    """The same few observations at each call."""
    space = copy.deepcopy(agent.observation_space)
    space.seed(0)
    return [space.sample() for _ in range(N_PROBES)]


def snapshot(agent: Any) -> dict[str, np.ndarray]:
    """By name, the agent's public arrays, tensors and networks, and what it does."""
    found = {}
    for name, value in vars(agent).items():
        leaves = value.state_dict().values() if isinstance(value, torch.nn.Module) else [value]
        arrays = [leaf.detach().cpu().numpy() if torch.is_tensor(leaf) else leaf for leaf in leaves]
        if not name.startswith("_") and arrays and all(isinstance(array, np.ndarray) for array in arrays):
            found[f"`{name}`"] = np.concatenate([array.ravel() for array in arrays])
    with during("predict"):
        actions = [agent.predict(observation, deterministic=True)[0] for observation in probes(agent)]
    return found | {"the actions": np.array(actions)}


def require_same(first: Any, second: Any, fault: str) -> None:
    """`fault` is a format string, which gets the names of what differs."""
    one, other = snapshot(first), snapshot(second)
    differing = [name for name in one if not np.array_equal(one[name], other.get(name, ()))]
    require(not differing, fault.format(" and ".join(differing)))


def check_repeats(trial: Trial, timesteps: int, generators: str) -> Any:
    """Learn twice with one seed, and return one of the agents."""
    agent, twin = trial.learned(timesteps), trial.learned(timesteps)
    for name, array in snapshot(agent).items():
        require(not np.isnan(array).any(), f"Learning on {trial} left NaN in {name}.")
    require_same(agent, twin, f"Two runs with one seed differ in {{}}. Draw only from {generators}.")
    return agent


def check_slides_home(agent: Any, trial: Trial, advice: str) -> None:
    with during("predict"):
        score = evaluate(agent, trial.make_env(), 10).returns.mean()
    require(
        score > SLIDER_PASS,
        f"It does not learn on {trial}: the return on an easy task is {score:.2f}, and {SLIDER_PASS} passes. "
        + advice,
    )
