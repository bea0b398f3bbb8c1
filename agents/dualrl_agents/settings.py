"""An agent's settings as JSON. Parts are stored by registered name. Code and free-form text are left out."""

import dataclasses
import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from stable_baselines3.common import torch_layers
from torch import nn

from dualrl_agents.options import Options
from dualrl_plugins.core import registry
from dualrl_plugins.core.schedules import Schedule
from dualrl_plugins.core.sharing import is_shareable, split_arguments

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
    """A setting held code or text, which a model file leaves out."""


def encode_options(options: Options) -> dict[str, Any]:
    given = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    stored = _encode_arguments(given, type(options))
    for name, value in given.items():
        if name in SCHEDULES and callable(value):
            stored[name] = Schedule(name, value).values
        elif isinstance(value, str) and (value == "auto" or options.is_choice(name)):
            stored[name] = value
        elif name in registry.KINDS and not is_shareable(value):  # such settings are named after their kind
            stored[name] = _encode_part(name, value)
    return {name: stored[name] for name in given if name in stored}


def _encode_arguments(
    arguments: Mapping[str, Any], owner: Callable[..., Any] | None = None
) -> dict[str, Any]:
    """Keyword arguments of `owner`. Text that it takes by default is not needed to build it again."""
    shared, stored = split_arguments(arguments, owner)[0], dict[str, Any]()
    for name, value in arguments.items():
        if isinstance(value, str) and name in shared:
            stored[name] = value
        elif isinstance(value, Mapping) and name.endswith("_kwargs"):
            stored[name] = _encode_arguments(value)
        elif not (isinstance(value, str) and owner and value == _parameters(owner)[name].default):
            stored[name] = _encode(value, name)
    return stored


def _encode(value: Any, name: str) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_encode(item, name) for item in value]
    if isinstance(value, Mapping) and is_shareable(value):
        return {key: _encode(item, name) for key, item in value.items()}
    if isinstance(value, type) and value in CLASSES.values():
        return {"class": value.__name__}
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, str | Mapping):
        return {"withheld": name}
    return {"code": getattr(value, "__qualname__", type(value).__qualname__)}


def decode(name: str, stored: Any) -> Any:
    try:
        return _decode(stored)
    except NotStored as error:
        raise ValueError(f"The model's {name} used {error}. Pass it again: load(path, {name}=...).") from None


def describe(stored: Any) -> Any:
    """An encoded setting as a person would write it, for logs."""
    match stored:
        case {"kind": _, "name": name, "arguments": arguments}:
            return {"name": name, **arguments} if arguments else name
        case {"class": name} | {"code": name}:
            return name
        case {"withheld": _}:
            return "(withheld)"
        case list():
            return [describe(item) for item in stored]
        case dict():
            return {key: describe(item) for key, item in stored.items()}
    return stored


def encode_name(kind: str, name: str, arguments: dict[str, Any] | None = None) -> dict[str, Any]:
    """A registered part, with the distribution to install where it is missing."""
    distribution = registry.host().find(kind, name).plugin.distribution
    return {"kind": kind, "name": name, "arguments": arguments, "from": distribution}


def _encode_part(kind: str, part: Any) -> dict[str, Any]:
    """A part whose class is registered, and keeps each argument as an attribute, can be built again."""
    if isinstance(part, str):
        return encode_name(kind, part) if part in registry.available(kind) else _encode(part, kind)
    names = [other.name for other in registry.host().parts(kind) if other.factory is type(part)]
    if not names or not all(hasattr(part, name) for name in _parameters(type(part))):
        return {"code": f"an instance of {type(part).__qualname__}"}
    arguments = {name: getattr(part, name) for name in _parameters(type(part))}
    return encode_name(kind, names[0], _encode_arguments(arguments, type(part)))


def _parameters(owner: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    # An annotation may name what only a type checker imports.
    return inspect.signature(owner, annotation_format=Format.FORWARDREF).parameters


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
            raise NotStored(f"{name}, and a model file holds no code")
        case {"withheld": name}:
            raise NotStored(f"text for {name!r}, which a model file leaves out, as it may be a secret")
        case dict():
            return {key: _decode(item) for key, item in stored.items()}
        case list():
            return [_decode(item) for item in stored]
    return stored
