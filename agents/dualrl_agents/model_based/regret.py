"""What learning has cost so far, in an env whose exact model is known."""

from functools import cached_property
from typing import Self

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from dualrl_plugins.core.environments import ask
from dualrl_plugins.data.replay import Transitions
from dualrl_plugins.evaluation.episodes import exact_model
from dualrl_plugins.tabular.mdp import TabularMDP
from dualrl_plugins.tabular.solve import solve


class Regret:
    """Adds up what each step loses in expectation, so that noise in the rewards stays out of it.

    Where no step ends the episode, that is the best long-run reward rate less the step's expected
    reward. Episodes have no such rate to compare with, so there it is V*(s) - Q*(s, a).
    """

    def __init__(self, mdp: TabularMDP, gamma: float) -> None:
        self._mdp, self._gamma = mdp, gamma

    @classmethod
    def of(cls, env: VecEnv, gamma: float) -> Self | None:
        """None unless `env` has a model of the states and actions that the agent sees."""
        seen = env.observation_space, env.action_space
        mdp = ask(env, exact_model) if isinstance(seen[0], spaces.Discrete) else None
        return cls(mdp, gamma) if mdp and seen == tuple(map(spaces.Discrete, mdp.rewards.shape)) else None

    @cached_property
    def _losses(self) -> np.ndarray:
        mdp = self._mdp
        if not mdp.terminations.any():
            return mdp.optimal_reward_rate() - mdp.rewards
        best = mdp.action_values(solve(mdp, self._gamma).values, self._gamma)
        return best.max(axis=1, keepdims=True) - best

    def __call__(self, transitions: Transitions) -> float:
        return sum(
            map(
                self._losses.item,
                transitions.observations.tolist(),
                transitions.actions.tolist(),
                strict=False,
            )
        )
