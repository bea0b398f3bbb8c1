"""Experiment trackers, and the plugin that registers the built-in one."""

from dualrl_plugins.core.hookspecs import Factories, hookimpl


@hookimpl
def dualrl_loggers() -> Factories:
    from dualrl_plugins.tracking.wandb_logger import WandbLogger

    return {"wandb": WandbLogger}
