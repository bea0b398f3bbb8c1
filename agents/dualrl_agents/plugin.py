"""Registers the agents with the host: its own, and one for each registered objective."""

from dualrl_plugins.core import registry
from dualrl_plugins.core.hookspecs import Factories, hookimpl


@hookimpl
def dualrl_agents() -> Factories:
    from dualrl_agents import CDPO, HUCRL, ILQ, PSRL, DualQ, DualV, agent_for

    hosted = registry.host().derive("objective", agent_for)
    return hosted | {
        "dual-v": DualV,
        "dual-q": DualQ,
        "il-q": ILQ,
        "cdpo": CDPO,
        "psrl": PSRL,
        "hucrl": HUCRL,
    }
