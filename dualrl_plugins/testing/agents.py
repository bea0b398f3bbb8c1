"""Checks that an agent behaves as Stable-Baselines3's tools and the command line expect."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from dualrl_plugins.core import registry
from dualrl_plugins.core.environments import make_env
from dualrl_plugins.core.hookspecs import Factory
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.runs.build import default_policy
from dualrl_plugins.runs.config import agent_settings
from dualrl_plugins.testing.faults import during, require
from dualrl_plugins.testing.problems import lake, sliders
from dualrl_plugins.testing.trials import Trial, accepted, check_repeats, probes, require_same, snapshot

QUICK = {"learning_starts": 40, "batch_size": 32}  # for networks of agents that take these


def check_agent(
    agent: str | Factory, env: gym.Env | str | None = None, *, timesteps: int = 80, **settings: Any
) -> None:
    """Check an agent's `learn`, callbacks, seeding, `predict`, `save` and `load`. Not how well it learns.

    `agent` is a registered name or a class, and `settings` are its keyword arguments. Without `env`, it is
    tried on a small table and a small continuous task. It learns online, or from random data if it refuses.
    """
    factory = registry.get("agent", agent) if isinstance(agent, str) else agent
    require(callable(factory), f"Pass the agent's class or its registered name, not {agent!r}.")

    def given() -> gym.Env:
        return make_env(env, {}) if isinstance(env, str) else copy.deepcopy(env)  # type: ignore[arg-type]

    groups: Any = [[lake], sliders()] if env is None else [[given]]
    for trial in accepted(*(_trials(factory, group, settings) for group in groups)):
        _check_predict(_check_learn(trial, timesteps))
        learned = check_repeats(trial, timesteps, "generators seeded by `seed`, such as Agent.rng")
        _check_predict(learned)
        require_same(
            learned,
            trial.reloaded(learned),
            "Saving and loading changes {}. An Agent keeps what it learns through _state and _restore.",
        )


def _trials(factory: Factory, envs: list[Callable[[], gym.Env]], given: dict[str, Any]) -> Iterator[Trial]:
    for make in envs:
        env = make()
        policy = default_policy(factory, env.observation_space, env.action_space)
        quick = () if policy == "TabularPolicy" else agent_settings(factory) & QUICK.keys()
        settings = {name: QUICK[name] for name in quick} | given
        yield Trial(factory, policy, make, settings)
        if "dataset" in agent_settings(factory) - settings.keys():
            yield Trial(factory, policy, make, settings | {"dataset": Dataset.collect(env, n_steps=1000)})


class _Stop(BaseCallback):
    def _on_step(self) -> bool:
        return False


def _check_learn(trial: Trial, timesteps: int) -> Any:
    agent, stop = trial.build(), _Stop()
    require(isinstance(agent, BaseAlgorithm), f"{type(agent).__name__} must be a subclass of BaseAlgorithm.")
    with during(f"Learning on {trial}"):
        returned = agent.learn(timesteps, callback=stop)
    require(returned is agent, f"learn must return the agent, not {returned!r}.")
    require(stop.n_calls, "learn never calls its callback.")
    require(stop.n_calls == 1, "learn goes on after its callback returns False.")
    require(agent.num_timesteps, "learn does not count num_timesteps.")
    return agent


def _check_predict(agent: Any) -> None:
    observations, space = probes(agent), agent.observation_space
    empty: Any = create_empty_array(space, len(observations))
    batch = concatenate(space, observations, empty)
    best = snapshot(agent)["the actions"]
    with during("predict"):
        drawn = [agent.predict(observation)[0] for observation in observations]
        batched = agent.predict(batch, deterministic=True)[0]
    for action in (*best, *drawn):
        require(
            action in agent.action_space, f"predict gave {action!r}, which is not in {agent.action_space}."
        )
    require(
        np.array_equal(best, snapshot(agent)["the actions"]),
        "predict(deterministic=True) gives different actions for one observation.",
    )
    require(
        np.shape(batched) == best.shape and np.allclose(batched, best, atol=1e-4),
        "predict gives a batch other actions, or another shape, than it gives its rows one by one.",
    )
