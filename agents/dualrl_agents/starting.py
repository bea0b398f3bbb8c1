"""Starting an agent from another's policy."""

import os
from typing import TYPE_CHECKING, Any

from torch import nn

from dualrl_plugins.core.spaces import SPACES, agree
from dualrl_plugins.nn.policies import NeuralPolicy

if TYPE_CHECKING:
    from dualrl_agents.base import Agent


def as_source(start_from: Any, cls: type[Agent]) -> Agent:
    """`start_from` as an agent whose policy is a network. `cls` is what reads any agent's file."""
    source = cls.load(start_from) if isinstance(start_from, str | os.PathLike) else start_from
    if not isinstance(source, cls):
        raise ValueError(f"start_from must be one of this library's agents, or its file, not {source!r}.")
    if not isinstance(source.policy, NeuralPolicy):
        raise ValueError("start_from takes networks. A table is worked out afresh from the dataset.")
    source._check_policy_acts("has no policy to start from")
    source._publish()
    return source


def inherited(source: Agent, options: dict[str, Any]) -> dict[str, Any]:
    """`options`, with those that shape the policy as `source` has them."""
    layers = source.policy_kwargs | {"net_arch": source.policy.net_arch}
    given = options | {"policy_kwargs": layers | (options.get("policy_kwargs") or {})}
    for name, value in (("policy_kwargs", layers), ("history", source.options.history)):
        if given.get(name) not in (None, value):
            raise ValueError(f"The policy of start_from settles {name}, as {value!r}. Leave that out.")
    return options | {"policy_kwargs": layers, "history": source.options.history}


def copy_policy(source: Agent, agent: Agent) -> None:
    for name in SPACES:
        ours, theirs = getattr(agent.policy, name), getattr(source.policy, name)
        if not agree(ours, theirs, bounds=False):
            raise ValueError(f"start_from has the {name} {theirs}, and this agent has {ours}.")
    if type(agent.policy) is not type(source.policy):
        raise ValueError(f"start_from has a {type(source.policy).__name__}, so this agent needs one too.")
    agent.policy.load_state_dict(source.policy.state_dict())


def copy_alike(source: nn.Module, target: nn.Module) -> bool:
    """Copy all of `source` if it has just the same tensors as `target`, and say whether it had."""
    ours, theirs = ({name: one.shape for name, one in each.state_dict().items()} for each in (target, source))
    if ours == theirs:
        target.load_state_dict(source.state_dict())
    return ours == theirs
