"""How a check reports what is wrong."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dualrl_plugins.core import registry


class CheckError(AssertionError):
    """A part breaks its contract."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise CheckError(fault)


@contextmanager
def during(activity: str) -> Iterator[None]:
    """Say what was going on when a part crashed."""
    try:
        yield
    except CheckError:
        raise
    except Exception as error:
        raise CheckError(f"{activity} raised {type(error).__name__}: {error}") from error


def instance_of(kind: str, part: Any, *interfaces: type) -> Any:
    """The instance that a registered name, a factory or an instance stands for."""
    factory = registry.get(kind, part) if isinstance(part, str) else part
    with during(f"Building the {kind} with no arguments"):
        instance = factory() if callable(factory) and not isinstance(factory, interfaces) else factory
    wanted = " or ".join(interface.__name__ for interface in interfaces)
    require(isinstance(instance, interfaces), f"{type(instance).__name__} must be a subclass of {wanted}.")
    return instance
