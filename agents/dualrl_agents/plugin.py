"""Registers the agents with the host."""

from dualrl_plugins.core.hookspecs import Factories, hookimpl


@hookimpl
def dualrl_agents() -> Factories:
    from dualrl_agents import CDPO, HUCRL, ILQ, PSRL, DualQ, DualV

    return {"dual-v": DualV, "dual-q": DualQ, "il-q": ILQ, "cdpo": CDPO, "psrl": PSRL, "hucrl": HUCRL}
