import io

import gymnasium as gym
import numpy as np
import pytest

from dualrl_agents import CDPO, DualV
from dualrl_plugins import Dataset, TabularMDP, solve
from dualrl_plugins.plots.agents import agent_figures
from dualrl_plugins.plots.curves import curves_figure
from dualrl_plugins.plots.posterior import relative_action_values


def trained(env):
    return DualV("TabularPolicy", env, dataset=Dataset.uniform(env, 20_000), standard_errors=0).learn(1)


def test_value_maps_put_position_across_and_share_one_scale():
    env = gym.make("dualrl_envs:dualrl/DiscreteMountainCar-v0", bins=12)
    agent = trained(env)
    optimal, learned, achieved = (axes.collections[0] for axes in agent_figures(agent)["values"].axes[:3])
    goal = env.unwrapped.discretize([0.59, 0.0])
    assert optimal.get_array()[6, 11] == solve(TabularMDP.from_env(env)).values[goal]
    assert learned.get_array()[6, 11] == agent.values(goal)
    assert optimal.get_clim() == learned.get_clim() == achieved.get_clim()


def test_a_grid_world_is_drawn_as_it_is_laid_out():
    axes = agent_figures(trained(gym.make("CliffWalking-v1")))["values"].axes[0]
    assert axes.collections[0].get_array().shape == (4, 12) and axes.yaxis_inverted()


@pytest.mark.parametrize(("env", "names"), [("MountainCar-v0", ["values"]), ("CartPole-v1", [])])
def test_networks_get_a_map_where_states_span_a_plane(env, names):
    assert list(agent_figures(DualV("MlpPolicy", env))) == names


def test_the_posterior_centres_on_the_truth_and_drawing_it_changes_nothing():
    env = gym.make("dualrl_envs:dualrl/NChain-v0", n=4)
    agent = CDPO("TabularPolicy", env, dataset=Dataset.uniform(env, 50_000), seed=0).learn(1)
    state, mdp = agent.rng.bit_generator.state, TabularMDP.from_env(env)
    values = solve(mdp).values
    assert relative_action_values(agent).mean(0) == pytest.approx(
        mdp.action_values(values, 0.99) - values.mean(), abs=0.03
    )
    assert list(agent_figures(agent)) == ["values", "posterior"] and agent.rng.bit_generator.state == state


def test_curves_stop_where_the_shortest_seed_does_and_names_stay_text():
    seeds = [np.array([[0, 2, 4], [0, 2, 4]]), np.array([[0, 1, 3], [0, 3, 9]])]
    figure = curves_figure({r"$\bad$": {r"$\worse$": seeds, "failed": []}}, "x", "y")
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[0, 0], [1, 2], [3, 6]]
    figure.savefig(io.BytesIO())
    assert [text.get_text() for text in figure.legends[0].texts] == [r"$\worse$"]
