"""Models of the env, and the plugin that registers the built-in ones."""

from dualrl_plugins.core.hookspecs import Factories, hookimpl


@hookimpl
def dualrl_models() -> Factories:
    from dualrl_plugins.models.dirichlet import Dirichlet
    from dualrl_plugins.models.ensemble import Ensemble

    return {"dirichlet": Dirichlet, "ensemble": Ensemble}
