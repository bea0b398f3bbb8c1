"""Value maps: the optimal value, the learned value, and the exact value of the learned policy."""

from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from dualrl_plugins.data.fields import in_chunks
from dualrl_plugins.evaluation.episodes import exact_model, policy_table
from dualrl_plugins.plots.style import COLOURS, panels
from dualrl_plugins.tabular.solve import solve

if TYPE_CHECKING:
    from matplotlib.figure import Figure

OPTIMAL, LEARNED, ACHIEVED = "Optimal value", "Learned value", "Value of the learned policy"
PLANE_BINS = 80

Grid = dict[str, np.ndarray]  # the bin edges of two named axes; states are row-major over them


def value_figure(agent: Any, env: gym.Env | None, title: str | None = None) -> Figure | None:
    """What can be drawn of an agent with `values`. None unless its states are numbered, or span a plane."""
    space, grid = agent.observation_space, None if env is None else _state_grid(env.unwrapped)
    if isinstance(space, spaces.Discrete):
        maps = {LEARNED: in_chunks(agent.values, np.arange(space.n) + space.start)}
        if env is not None and (mdp := exact_model(env)):
            achieved = mdp.evaluate(policy_table(agent), agent.gamma)
            maps = {OPTIMAL: solve(mdp, agent.gamma).values, **maps, ACHIEVED: achieved}
    elif isinstance(space, spaces.Box) and list(space.shape) == [2] and space.is_bounded():
        edges = np.linspace(space.low, space.high, PLANE_BINS + 1).T
        grid = {f"observation {axis}": edges[axis] for axis in range(2)}
        centres = np.meshgrid(*(edges[:, 1:] + edges[:, :-1]) / 2, indexing="ij")
        maps = {LEARNED: agent.values(np.stack(centres, axis=-1).reshape(-1, 2).astype(space.dtype))}
    else:
        return None
    if grid is None or np.prod([len(edges) - 1 for edges in grid.values()]) != len(maps[LEARNED]):
        return _lines(maps, title)
    return _maps(maps, grid, title)


def _state_grid(env: Any) -> Grid | None:
    if hasattr(env, "state_grid"):
        return env.state_grid
    # Gymnasium's toy-text worlds give their size in one of two ways.
    shape: Any = (env.nrow, env.ncol) if hasattr(env, "nrow") else getattr(env, "shape", ())
    if len(shape) != 2:
        return None
    return {"row": np.arange(shape[0] + 1) - 0.5, "column": np.arange(shape[1] + 1) - 0.5}


def _maps(maps: dict[str, np.ndarray], grid: Grid, title: str | None) -> Figure:
    truth = maps.get(OPTIMAL, maps[LEARNED])
    shared = {"vmin": truth.min(), "vmax": truth.max()}
    (first, first_edges), (second, second_edges) = grid.items()
    with panels(1, len(maps), title, sharey=True) as (figure, axes_grid):
        for axes, (name, values) in zip(axes_grid.flat, maps.items(), strict=True):
            # Imitation learns values on a scale of its own.
            comparable = name != LEARNED or np.abs(values - truth).mean() <= np.ptp(truth) / 4
            table = values.reshape(len(first_edges) - 1, -1)
            style = {"cmap": "viridis", "rasterized": True} | (shared if comparable else {})
            if first == "row":
                mesh = axes.pcolormesh(second_edges, first_edges, table, **style)
                axes.set(xlabel=second, ylabel=first, ylim=first_edges[[-1, 0]])
                axes.locator_params(integer=True)
            else:
                mesh = axes.pcolormesh(first_edges, second_edges, table.T, **style)
                axes.set(xlabel=first, ylabel=second)
            axes.set_title(name if comparable else f"{name}, on its own scale")
            axes.label_outer()
            axes.spines[:].set_visible(False)
            figure.colorbar(mesh, pad=0.02).outline.set_visible(False)
    return figure


def _lines(maps: dict[str, np.ndarray], title: str | None) -> Figure:
    """For states with no layout. Past a few dozen, their order says more than their numbers."""
    truth = maps.get(OPTIMAL, maps[LEARNED])
    ranked = len(truth) > 50
    order = np.argsort(truth) if ranked else np.arange(len(truth))
    with panels(1, 1, title) as (figure, [[axes]]):
        styles: dict[str, Any] = {
            OPTIMAL: {"color": "0.75", "linewidth": 4},
            LEARNED: {"color": COLOURS[0]},
            ACHIEVED: {"color": COLOURS[1], "linestyle": "", "marker": ".", "markersize": 3 if ranked else 8},
        }
        for name, values in maps.items():
            axes.plot(values[order], label=name, **styles[name])
        axes.set(xlabel="states, from the worst to the best" if ranked else "state", ylabel="value")
        axes.legend()
    return figure
