"""The tabular experiments of the dual RL tutorial and of the CDPO paper."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from dualrl_plugins.core import registry
from dualrl_plugins.core.environments import discretized, make_env
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.evaluation.episodes import evaluate, exact_returns
from dualrl_plugins.evaluation.statistics import estimate
from dualrl_plugins.plots.curves import curves_figure
from dualrl_plugins.plots.posterior import posterior_figure
from dualrl_plugins.plots.style import save_figure
from dualrl_plugins.plots.values import value_figure
from dualrl_plugins.tabular.mdp import TabularMDP
from dualrl_plugins.tabular.solve import solve

DUAL_AGENTS = {"dual-q": "Dual-Q*", "dual-v": "Dual-V*", "il-q": "IL-Q*"}
N_TRANSITIONS, N_DEMONSTRATIONS, N_EPISODES = 300_000, 50, 100
CHAIN_AGENTS = {"cdpo": "CDPO", "psrl": "PSRL"}
CHAIN_STEPS, N_SEEDS, N_POINTS = {8: 3000, 15: 5000}, 5, 50
N_STAGES = len(DUAL_AGENTS) + len(CHAIN_AGENTS) * len(CHAIN_STEPS) * N_SEEDS

Table = list[list[str]]


def mountain_car(out: Path, seed: int, advance: Callable[[], Any]) -> Table:
    """Draws each dual agent's value maps, and compares its returns with the optimal policy's."""
    env = make_env("dualrl/DiscreteMountainCar-v0")
    mdp, continuous = TabularMDP.from_env(env), discretized(make_env("MountainCar-v0"), env)
    best_actions = solve(mdp).policy.argmax(axis=1)
    uniform = Dataset.uniform(env, N_TRANSITIONS, seed)
    expert = Dataset.collect(env, best_actions.item, 200 * N_DEMONSTRATIONS, seed).episodes(
        slice(N_DEMONSTRATIONS)
    )
    table = [["Agent", "Data", "Exact return", "Optimum", "On MountainCar-v0"]]
    for name, title in DUAL_AGENTS.items():
        imitates = name == "il-q"
        agent = registry.get("agent", name)(
            "TabularPolicy", env, dataset=expert if imitates else uniform, seed=seed
        )
        agent.learn(20_000)
        returns = (
            *exact_returns(agent, mdp),
            evaluate(agent, continuous, N_EPISODES, seed=seed).returns.mean(),
        )
        data = f"{N_DEMONSTRATIONS} expert episodes" if imitates else f"{N_TRANSITIONS:,} uniform steps"
        table.append([title, data, *(f"{value:.2f}" for value in returns)])
        figure: Any = value_figure(agent, env, f"{title} on the mountain car, from {data}")
        save_figure(figure, out / f"{name}.png")
        advance()
    return table


def chains(out: Path, seed: int, advance: Callable[[], Any]) -> Table:
    """Draws CDPO's and PSRL's posteriors and regret curves, and compares their last regrets."""
    agents: dict[str, dict[str, Any]] = {}
    curves: dict[str, dict[str, list[np.ndarray]]] = {}
    table = [["Chain", "Steps", *(f"{title} regret" for title in CHAIN_AGENTS.values())]]
    for length, steps in CHAIN_STEPS.items():
        chain, cells = f"N = {length}", []
        for name, title in CHAIN_AGENTS.items():
            seeds = curves.setdefault(chain, {}).setdefault(title, [])
            for offset in range(N_SEEDS):
                env = make_env("dualrl/NChain-v0", {"n": length, "max_episode_steps": -1})
                agent = registry.get("agent", name)("TabularPolicy", env, seed=seed + offset)
                seeds.append(_regret_curve(agent, steps))
                agents.setdefault(chain, {}).setdefault(title, agent)
                advance()
            cells.append("{:.1f} [{:.1f}, {:.1f}]".format(*estimate([curve[1, -1] for curve in seeds])))
        table.append([chain, f"{steps:,}", *cells])
    title = "Posterior action values on the chain (median and 90% of the draws)"
    save_figure(posterior_figure(agents, ["left", "right (optimal)"], title), out / "chain-posterior.png")
    title = f"Regret on the chain (interquartile mean of {N_SEEDS} seeds, 95% interval)"
    save_figure(curves_figure(curves, "timesteps", "regret", title), out / "chain-regret.png")
    return table


def _regret_curve(agent: Any, steps: int) -> np.ndarray:
    points = [(0, 0.0)]
    for _ in range(N_POINTS):
        agent.learn(steps // N_POINTS, log_interval=None, reset_num_timesteps=False)
        points.append((agent.num_timesteps, agent.regret))
    return np.array(points).T
