"""Dual solvers and model-based planners, and the plugin that registers the built-in ones."""

from dualrl_plugins.core.hookspecs import Factories, hookimpl


@hookimpl
def dualrl_solvers() -> Factories:
    from dualrl_plugins.solvers.backprop import Backprop
    from dualrl_plugins.solvers.dyna import Dyna
    from dualrl_plugins.solvers.exact import Exact
    from dualrl_plugins.solvers.gradient import FullGradient, OrthogonalGradient, SemiGradient
    from dualrl_plugins.solvers.mpc import MPC
    from dualrl_plugins.solvers.policy_iteration import PolicyIteration

    return {
        "exact": Exact,
        "semi_gradient": SemiGradient,
        "full_gradient": FullGradient,
        "orthogonal": OrthogonalGradient,
        "policy_iteration": PolicyIteration,
        "dyna": Dyna,
        "backprop": Backprop,
        "mpc": MPC,
    }
