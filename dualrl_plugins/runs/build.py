"""Envs, datasets, agents and loggers from their settings."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from dualrl_plugins.core import registry
from dualrl_plugins.core.environments import make_env
from dualrl_plugins.core.spaces import is_tabular
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.runs.config import RunConfig, agent_factory, agent_settings, under_wandb_sweep
from dualrl_plugins.runs.settings import Settings
from dualrl_plugins.runs.sources import DRAWN
from dualrl_plugins.tracking.base import Logger


def load_dataset(source: str | None, config: RunConfig, first: Dataset | None = None) -> Dataset | None:
    """A table's categories and action labels are numbered as in `first`."""
    if source is None:
        return None
    env = None if config.env is None else make_env(config.env, config.env_args)
    drawn = DRAWN.fullmatch(source)
    if not drawn:
        reading: Settings = {"one_step": bool(config.one_step), "ends": config.ends}
        return Dataset.load(
            source, env, config.columns or None, like=None if first is None else first.schema, **reading
        )
    if env is None:
        raise ValueError(f"The dataset {source!r} is drawn from an env. Give one.")
    draw: Any = Dataset.uniform if drawn[1] == "uniform" else Dataset.collect
    return draw(env, n_steps=int(drawn[2]), seed=config.seed)


def default_policy(factory: Any, observations: spaces.Space, actions: spaces.Space) -> str:
    has_tables = "TabularPolicy" in getattr(factory, "policy_aliases", ["TabularPolicy"])
    if has_tables and is_tabular(observations, actions):
        return "TabularPolicy"
    if isinstance(observations, spaces.Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if is_image_space(observations) else "MlpPolicy"


def make_settings(settings: Settings) -> Settings:
    """An agent's settings, with the parts and classes that they describe."""
    arguments = dict(settings)
    for kind in registry.KINDS:
        if isinstance(arguments.get(kind), dict):
            arguments[kind] = make_part(kind, arguments[kind])
    network = arguments.get("policy_kwargs")
    if isinstance(network, dict) and isinstance(name := network.get("activation_fn"), str):
        if name not in torch.nn.modules.activation.__all__:
            raise ValueError(f"activation_fn must name one in torch.nn, such as 'Tanh', not {name!r}.")
        arguments["policy_kwargs"] = network | {"activation_fn": getattr(torch.nn, name)}
    return arguments


def agent_arguments(config: RunConfig) -> Settings:
    """The keyword arguments of the agent, its data included."""
    arguments = make_settings(config.settings)
    known = agent_settings(agent_factory(config.agent))
    if config.dataset is not None and known and "dataset" not in known:
        raise ValueError(f"{config.agent} learns online only, and takes no dataset.")
    first = load_dataset(config.dataset, config)
    data = {"dataset": first, "supplementary": load_dataset(config.supplementary, config, first)}
    return arguments | {name: dataset for name, dataset in data.items() if dataset is not None}


def make_agent(config: RunConfig, env: gym.Env | None, arguments: Settings) -> tuple[Any, str]:
    """A new agent, and the name of its policy."""
    factory, policy = agent_factory(config.agent), config.policy
    if policy == "auto":
        source = env or arguments["dataset"].for_env()
        policy = default_policy(factory, source.observation_space, source.action_space)
    try:
        return factory(policy, env, seed=config.seed, **arguments), policy
    except (TypeError, AssertionError) as error:  # how Stable-Baselines3 refuses a setting or a space
        raise ValueError(f"Cannot build {config.agent}: {error}") from error


def make_part(kind: str, described: str | Settings) -> Any:
    """A part from its name, or from a table of its `name` and its arguments."""
    arguments = dict(described) if isinstance(described, dict) else {"name": described}
    if "name" not in arguments:
        raise ValueError(f"The {kind} {described!r} needs a name: {', '.join(registry.available(kind))}.")
    name = arguments.pop("name")
    try:
        return registry.get(kind, name)(**arguments)
    except TypeError as error:
        raise ValueError(f"Cannot build the {kind} {name!r}: {error}") from error


def wandb_loggers(config: RunConfig, run_id: str) -> list[Logger]:
    """One if the run asks for it, else none."""
    where = {"project": config.wandb, "group": config.wandb_group}
    if under_wandb_sweep():  # its agent has chosen the run
        return [registry.get("logger", "wandb")(**where)]
    if config.wandb is None:
        return []
    folder = config.out and Path(config.out).expanduser()
    return [registry.get("logger", "wandb")(**where, dir=folder, id=run_id, resume="allow")]
