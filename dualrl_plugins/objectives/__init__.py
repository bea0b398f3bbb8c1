"""The built-in objectives, and the plugin that registers the baselines among them."""

from dualrl_plugins.core.hookspecs import Factories, hookimpl


@hookimpl
def dualrl_objectives() -> Factories:
    from dualrl_plugins.objectives.bc import BC
    from dualrl_plugins.objectives.iql import IQL
    from dualrl_plugins.objectives.rebrac import ReBRAC

    return {"bc": BC, "iql": IQL, "rebrac": ReBRAC}
