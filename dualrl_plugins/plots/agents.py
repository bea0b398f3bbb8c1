"""Every figure that suits one agent."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from dualrl_plugins.interfaces.model import Model
from dualrl_plugins.nn.tabular_policy import TabularPolicy
from dualrl_plugins.plots.posterior import posterior_figure
from dualrl_plugins.plots.values import value_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_POSTERIOR_STATES, MAX_POSTERIOR_ACTIONS = 100, 4  # more would be unreadable


def agent_figures(agent: Any, env: gym.Env | None = None) -> dict[str, Figure]:
    """By name. Without `env`, the agent's own is used."""
    name, policy, figures = type(agent).__name__, agent.policy, {}
    if env is None:
        env = getattr(agent.get_env(), "envs", [None])[0]
    with suppress(NotImplementedError):  # the agent learns no values
        if hasattr(agent, "values") and (figure := value_figure(agent, env, name)):
            figures["values"] = figure
    if (
        isinstance(getattr(agent, "model", None), Model)
        and isinstance(policy, TabularPolicy)
        and policy.n_states <= MAX_POSTERIOR_STATES
        and policy.n_actions <= MAX_POSTERIOR_ACTIONS
    ):
        actions = [f"action {policy.first_action + action}" for action in range(policy.n_actions)]
        figures["posterior"] = posterior_figure({"": {name: agent}}, actions, "Posterior action values")
    return figures
