"""Dual solvers and model-based planners, and the plugin that registers the built-in ones."""

from dualrl_plugins.hookspecs import Factories, hookimpl


@hookimpl
def dualrl_solvers() -> Factories:
    from dualrl_plugins.solvers.policy_iteration import PolicyIteration

    return {
        "policy_iteration": PolicyIteration,
    }
