"""An agent's settings as JSON. Parts are stored by registered name, and nothing as code."""

import inspect
from typing import Any

import numpy as np
from stable_baselines3.common import torch_layers
from torch import nn

from dualrl_plugins.core import registry
from dualrl_plugins.core.schedules import Schedule

PART_KINDS = ("divergence", "model", "solver")  # these settings are named after their kind
SCHEDULES = ("learning_rate", "eta")
# Loading looks classes up here, and never imports a module that a file names.
CLASSES = {
    cls.__name__: cls
    for cls in (
        *(getattr(nn, name) for name in nn.modules.activation.__all__),
        *(torch_layers.NatureCNN, torch_layers.CombinedExtractor, torch_layers.FlattenExtractor),
    )
}


class NotStored(ValueError):
    """A setting was code, which a model file cannot hold."""


def encode(name: str, value: Any) -> Any:
    if name in PART_KINDS and value not in (None, "auto"):
        return encode_name(name, value) if isinstance(value, str) else _encode_instance(name, value)
    if name in SCHEDULES and callable(value):
        return Schedule(name, value).values
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {key: encode("", item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode("", item) for item in value]
    if isinstance(value, type) and value in CLASSES.values():
        return {"class": value.__name__}
    if value is None or isinstance(value, str | int | float):
        return value
    return {"code": getattr(value, "__qualname__", type(value).__qualname__)}


def decode(name: str, stored: Any) -> Any:
    try:
        return _decode(stored)
    except NotStored as error:
        raise ValueError(
            f"The model's {name} used {error}, and a model file holds no code. "
            f"Pass it again: load(path, {name}=...)."
        ) from None


def describe(stored: Any) -> Any:
    """An encoded setting as a person would write it, for logs."""
    match stored:
        case {"kind": _, "name": name, "arguments": arguments}:
            return {"name": name, **arguments} if arguments else name
        case {"class": name} | {"code": name}:
            return name
        case dict():
            return {key: describe(item) for key, item in stored.items()}
    return stored


def encode_name(kind: str, name: str, arguments: dict[str, Any] | None = None) -> dict[str, Any]:
    """A registered part, with the distribution to install where it is missing."""
    distribution = registry.host().find(kind, name).plugin.distribution
    return {"kind": kind, "name": name, "arguments": arguments, "from": distribution}


def _encode_instance(kind: str, part: Any) -> dict[str, Any]:
    """A part whose class is registered, and keeps each argument as an attribute, can be built again."""
    names = [other.name for other in registry.host().parts(kind) if other.factory is type(part)]
    parameters = inspect.signature(type(part)).parameters
    if not names or not all(hasattr(part, name) for name in parameters):
        return {"code": f"an instance of {type(part).__qualname__}"}
    return encode_name(kind, names[0], {name: encode("", getattr(part, name)) for name in parameters})


def _decode(stored: Any) -> Any:
    match stored:
        case {"kind": kind, "name": name, "arguments": arguments, "from": distribution}:
            if name not in registry.available(kind):
                fix = f"Install {distribution}" if distribution else "Register its plugin"
                raise registry.PluginLookupError(
                    f"The model uses the {kind} {name!r}, which no plugin provides. {fix}, then load again."
                )
            return name if arguments is None else registry.get(kind, name)(**_decode(arguments))
        case {"class": name}:
            return CLASSES[name]
        case {"code": name}:
            raise NotStored(name)
        case dict():
            return {key: _decode(item) for key, item in stored.items()}
        case list():
            return [_decode(item) for item in stored]
    return stored
