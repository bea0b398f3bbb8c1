"""The plugin's hooks. Every dualrl command loads this file, so each hook imports its own parts."""

from dualrl_plugins import hookimpl


@hookimpl
def dualrl_divergences() -> dict[str, type]:
    from dualrl_example.divergence import LeCam

    return {"le_cam": LeCam}


@hookimpl
def dualrl_models() -> dict[str, type]:
    from dualrl_example.model import Bootstrap

    return {"bootstrap": Bootstrap}


@hookimpl
def dualrl_solvers() -> dict[str, type]:
    from dualrl_example.planner import Mixture
    from dualrl_example.solver import Residual

    return {"residual": Residual, "mixture": Mixture}


@hookimpl
def dualrl_objectives() -> dict[str, type]:
    from dualrl_example.objective import Filtered

    return {"filtered": Filtered}


@hookimpl
def dualrl_agents() -> dict[str, type]:
    from dualrl_example.agent import QLearning

    return {"q-learning": QLearning}


@hookimpl
def dualrl_loggers() -> dict[str, type]:
    from dualrl_example.logger import CsvLogger

    return {"csv": CsvLogger}


@hookimpl
def dualrl_envs() -> None:
    import gymnasium

    gymnasium.register("example/Corridor-v0", "dualrl_example.env:Corridor", max_episode_steps=50)
