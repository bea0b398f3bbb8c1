"""The hooks that a plugin may implement. Each but the last returns a mapping from name to factory."""

from collections.abc import Callable, Mapping
from typing import Any

import pluggy

hookspec = pluggy.HookspecMarker("dualrl")
hookimpl = pluggy.HookimplMarker("dualrl")

Factory = Callable[..., Any]
Factories = Mapping[str, Factory]


@hookspec
def dualrl_divergences() -> Factories | None:
    """Factories of `Divergence`s."""


@hookspec
def dualrl_models() -> Factories | None:
    """Factories of `Model`s."""


@hookspec
def dualrl_solvers() -> Factories | None:
    """Factories of `DualSolver`s and `Planner`s."""


@hookspec
def dualrl_objectives() -> Factories | None:
    """`Objective` classes. Each also becomes an agent of the same name."""


@hookspec
def dualrl_agents() -> Factories | None:
    """Factories of Stable-Baselines3 algorithms, called as `factory(policy, env, **settings)`."""


@hookspec
def dualrl_loggers() -> Factories | None:
    """Factories of `Logger`s."""


@hookspec
def dualrl_formats() -> Factories | None:
    """Readers of logs. Each takes a path, and gives a table, a `Dataset`, or None if it is not its format."""


@hookspec
def dualrl_envs() -> None:
    """Register environments with Gymnasium."""
