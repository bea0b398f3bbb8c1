"""A saved model of any registered agent, with the env that it learned in."""

import importlib
import os
from pathlib import Path
from typing import Any

import gymnasium as gym

from dualrl_plugins.core import archive, registry
from dualrl_plugins.core.environments import discretized, make_env
from dualrl_plugins.evaluation.episodes import check_fit
from dualrl_plugins.runs.build import make_settings
from dualrl_plugins.runs.folder import RunFolder
from dualrl_plugins.runs.settings import Settings


def load_model(path: str | os.PathLike[str], **settings: Any) -> Any:
    """The agent in a model file or a run folder. No code in the file is run.

    Keyword arguments replace its settings. A run's config supplies those that a model file withholds.
    """
    file = _model_file(path)
    saved = archive.read(file)
    if (agent := saved.get("agent")) is None:
        raise ValueError(f"{file} was saved by an agent that no plugin registers. Load it in Python.")
    if agent["name"] not in registry.available("agent"):
        fix = f"Install {agent['from']}" if agent["from"] else "Register its plugin"
        raise ValueError(f"{file} needs the agent {agent['name']!r}, which no plugin here provides. {fix}.")
    withheld = {name for name, value in saved.get("settings", {}).items() if _withholds(value)} - {*settings}
    if withheld and (config := _run_config(file)):
        settings |= make_settings({name: config[name] for name in withheld & config.keys()})
    return registry.get("agent", agent["name"]).load(file, **settings)  # type: ignore[attr-defined]


def _withholds(stored: Any) -> bool:
    if isinstance(stored, dict):
        return "withheld" in stored or "code" in stored or _withholds(list(stored.values()))
    return isinstance(stored, list) and any(map(_withholds, stored))


def _model_file(path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    return RunFolder(path).model if path.is_dir() else path


def _run_config(file: Path) -> Settings | None:
    """The settings of the run whose model `file` is."""
    folder = RunFolder(file.parent)
    in_run = folder.metrics.exists() and folder.config.exists() and file.stem == folder.model.stem
    return folder.read_config() if in_run else None


def home_env(path: str | os.PathLike[str], model: Any, arguments: Settings | None = None) -> gym.Env | None:
    """The env that `model`, loaded from `path`, learned in."""
    config = _run_config(_model_file(path)) or _saved_env(model, arguments or {})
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
            f"The model's env took {', '.join(missing)}, which a model file leaves out, as it holds no "
            "text or code. Give that with --env-arg, use the run's folder, or build the env in Python."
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
