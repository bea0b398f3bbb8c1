"""The exact solution of a finite MDP."""

import numpy as np

from dualrl_plugins.checks import check_gamma
from dualrl_plugins.tabular.mdp import TabularMDP
from dualrl_plugins.tabular.solution import Solution


def solve(mdp: TabularMDP, gamma: float = 0.99) -> Solution:
    gamma = check_gamma(gamma)
    states, actions = np.arange(mdp.n_states), mdp.rewards.argmax(axis=1)
    while True:
        policy = np.eye(mdp.n_actions)[actions]
        values = mdp.evaluate(policy, gamma)
        backup = mdp.action_values(values, gamma)
        gain = backup.max(axis=1) - backup[states, actions]
        better = gain > 1e-14 * np.abs(values).max()
        if not better.any():
            occupancy = mdp.occupancy(policy, gamma)
            return Solution(values, policy, occupancy, float((occupancy * mdp.rewards).sum()), gain.max())
        actions = np.where(better, backup.argmax(axis=1), actions)
