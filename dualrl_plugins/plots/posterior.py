"""What model-based agents believe each action is worth."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dualrl_plugins.plots.style import add_legend, draw_band, panels
from dualrl_plugins.tabular.batch import MDPBatch

if TYPE_CHECKING:
    from matplotlib.figure import Figure

N_DRAWS = 400


def posterior_figure(agents: Mapping[str, Mapping[str, Any]], actions: Sequence[str], title: str) -> Figure:
    """A panel for each of `agents[row][column]`, with each action's median value and 90% of the draws."""
    columns = max(map(len, agents.values()))
    with panels(len(agents), columns, title, sharey="row") as (figure, grid):
        drawn = {}
        for row, (group, members) in zip(grid, agents.items(), strict=True):
            for axes, (name, agent) in zip(row, members.items(), strict=True):
                bands = np.quantile(relative_action_values(agent), [0.5, 0.05, 0.95], axis=0)
                for index, action in enumerate(actions):
                    middle, low, high = bands[..., index]
                    drawn[action] = draw_band(axes, range(len(low)), middle, low, high, index, marker=".")
                axes.set(title=", ".join(filter(None, (name, group))), xlabel="state")
                axes.locator_params("x", integer=True)
            row[0].set_ylabel("Q(s, a) − mean V")
        add_legend(figure, drawn)
    return figure


def relative_action_values(agent: Any) -> np.ndarray:
    """Q of the posterior mean's best policy in each draw from the agent's model, shape (draws, S, A).

    Each draw's mean V is taken off: doubt about it is common to all actions, and would hide the rest.
    """
    model, gamma = agent.model.impartial(), agent.gamma
    policy, _ = MDPBatch.of(model.reference(optimistic=False)).optimise(agent.policy.table, gamma)
    draws = MDPBatch.of(model.sample(N_DRAWS, np.random.default_rng(0)))  # the agent's generator stays put
    values = draws.evaluate(policy, gamma)
    return draws.action_values(values, gamma) - values.mean(axis=1)[:, None, None]
