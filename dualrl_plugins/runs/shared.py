"""A run's settings as trackers may see them. `core.sharing` has the rule."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from dualrl_plugins.core import registry
from dualrl_plugins.core.sharing import is_shareable
from dualrl_plugins.runs.settings import Settings
from dualrl_plugins.runs.sources import DATA

NAMES = ("agent", "env", "eval_env", "policy", "ends")  # these choose among known names


def _is_part(kind: str, name: Any) -> bool:
    return kind in registry.KINDS and name in ("auto", *registry.available(kind))


def shared_settings(settings: Settings, stand_in: Callable[[Any], str]) -> Settings:
    """`settings` without the folders of its data, and with `stand_in(value)` for each that holds text."""

    def argument(name: str, value: Any) -> Any:
        if isinstance(value, dict) and (name == "env_args" or name.endswith("_kwargs")):
            return {key: argument(key, item) for key, item in value.items()}
        return value if is_shareable(value) else stand_in(value)

    def setting(name: str, value: Any) -> Any:
        if name in DATA and isinstance(value, str):
            return Path(value).name if Path(value).expanduser().is_absolute() else value
        if name in NAMES or _is_part(name, value):
            return value
        if isinstance(value, dict) and _is_part(name, value.get("name")):
            return {key: item if key == "name" else argument(key, item) for key, item in value.items()}
        return argument(name, value)

    return {name: setting(name, value) for name, value in settings.items()}
