"""What model-based agents believe each action is worth."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dualrl_plugins.plots.style import add_legend, draw_band, panels

N_DRAWS = 200


def posterior_figure(agents: Mapping[str, Mapping[str, Any]], actions: Sequence[str], title: str) -> Figure:
    """A row for each group of `agents[group][name]`, and a column for each action.

    Each line is the median of the posterior over Q(s, a), and its band holds 90% of it.
    """
    with panels(len(agents), len(actions), title, sharey="row") as (figure, grid):
        drawn = {}
        for row, (group, members) in zip(grid, agents.items(), strict=True):
            for index, (name, agent) in enumerate(members.items()):
                quantiles = np.quantile(agent.posterior_action_values(N_DRAWS), [0.5, 0.05, 0.95], axis=0)
                for axes, action, band in zip(row, actions, quantiles.transpose(2, 0, 1), strict=True):
                    states = np.arange(band.shape[1])
                    drawn[name] = draw_band(axes, states, *band, index=index, marker=".")  # type: ignore[misc]
                    axes.set(title=": ".join(filter(None, (group, action))), xlabel="state")
                    axes.locator_params("x", integer=True)
            row[0].set_ylabel("posterior action value")
        add_legend(figure, drawn)
    return figure
