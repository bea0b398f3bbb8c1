"""A saved model of any registered agent, with the env that it learned in."""

import importlib
import os
from pathlib import Path
from typing import Any

import gymnasium as gym

from dualrl_plugins.core import archive, registry
from dualrl_plugins.core.environments import discretized, make_env
from dualrl_plugins.evaluation.episodes import check_fit
from dualrl_plugins.runs.folder import RunFolder
from dualrl_plugins.runs.settings import Settings


def load_model(path: str | os.PathLike[str]) -> Any:
    """The agent in a model file or a run folder. No code in the file is run."""
    file = _model_file(path)
    agent = archive.read(file).get("agent")
    if agent is None:
        raise ValueError(f"{file} was saved by an agent that no plugin registers. Load it in Python.")
    if agent["name"] not in registry.available("agent"):
        fix = f"Install {agent['from']}" if agent["from"] else "Register its plugin"
        raise ValueError(f"{file} needs the agent {agent['name']!r}, which no plugin here provides. {fix}.")
    return registry.get("agent", agent["name"]).load(file)  # type: ignore[attr-defined]


def _model_file(path: str | os.PathLike[str]) -> Path:
    return RunFolder(path).model if Path(path).is_dir() else Path(path)


def home_env(path: str | os.PathLike[str], model: Any, arguments: Settings | None = None) -> gym.Env | None:
    """The env that `model`, loaded from `path`, learned in."""
    folder = RunFolder(_model_file(path).parent)
    in_run = (
        folder.metrics.exists() and folder.config.exists() and _model_file(path).stem == folder.model.stem
    )
    config = folder.read_config() if in_run else _saved_env(model, arguments or {})
    if config.get("env") is None:
        return None
    registry.register_envs()
    module, _, env_id = config["env"].rpartition(":")
    if module and env_id not in gym.registry:  # a file never chooses what is imported
        raise ValueError(f"The model's env comes from the module {module!r}. Pass --env {config['env']}.")
    return make_env(env_id, config.get("env_args", {}) | (arguments or {}))


def _saved_env(model: Any, arguments: Settings) -> Settings:
    if missing := [name for name in getattr(model, "unstored_env_kwargs", ()) if name not in arguments]:
        raise ValueError(
            f"The model's env took {', '.join(missing)}, which a model file cannot hold. Give that with "
            "--env-arg, or build the env in Python."
        )
    return {"env": model.env_id, "env_args": getattr(model, "env_kwargs", {})}


def env_for(path: str | os.PathLike[str], model: Any, env_id: str | None, arguments: Settings) -> gym.Env:
    """Where to run a saved model: in `env_id`, binned if need be, or by default where it learned."""
    module, _, bare_id = (env_id or "").rpartition(":")
    if module:
        importlib.import_module(module)
    if env_id is None or bare_id == model.env_id:
        env = home_env(path, model, arguments)
        if env is None:
            raise ValueError("This model learned without an env. Name one with --env.")
    else:
        env = make_env(env_id, arguments)
        if isinstance(model.observation_space, gym.spaces.Discrete) and isinstance(
            env.observation_space, gym.spaces.Box
        ):
            env = discretized(env, home_env(path, model))
    check_fit(model, env)
    return env
