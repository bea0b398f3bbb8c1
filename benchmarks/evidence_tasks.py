"""Two simulators that took no part in choosing the estimator's settings. The suite must be on the path."""

import numpy as np
import sims
from gymnasium import spaces


class Staffing(sims.Sim):
    """Puts 0 to 5 clerks on a backlog. It sees the backlog, the demand's mood and an idle column."""

    horizon = 80
    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = spaces.Discrete(6)

    def start(self, n, rng):
        return np.column_stack([rng.integers(0, 10, n), rng.normal(0, 0.3, n), rng.normal(size=n)])

    def move(self, state, action, rng):
        backlog, mood, n = state[:, 0], state[:, 1], len(state)
        done = np.minimum(backlog, rng.binomial(3 * action, 0.6))
        backlog = np.minimum(backlog - done + rng.poisson(4.5 * np.exp(mood)), 150)
        columns = backlog, 0.8 * mood + rng.normal(0, 0.18, n), rng.normal(size=n)
        return np.column_stack(columns), 2 * done - 1.6 * action - 0.15 * backlog, np.zeros(n)

    def logging_policy(self, obs, rng):
        usual = np.clip(obs[:, 0] // 2 + 2, 0, 5).astype(int)
        return np.where(rng.random(len(obs)) < 0.25, rng.integers(0, 6, len(obs)), usual)

    def reference_policy(self, obs):
        return np.clip(obs[:, 0] // 2.2, 0, 5).astype(int)


class Reservoir(sims.Sim):
    """Releases water for power, and floods above a level of 10. It sees the level, inflow and price."""

    horizon = 150
    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = spaces.Box(0, 2, (1,), np.float32)

    def start(self, n, rng):
        return np.column_stack([rng.uniform(4, 6, n), rng.normal(1, 0.2, n), rng.normal(1, 0.3, n)])

    def move(self, state, action, rng):
        level, inflow, price = state.T
        released = np.minimum(np.clip(action[:, 0], 0, 2), level)
        reward = price * released * (0.6 + 0.08 * level) - 0.2 * released**2 - np.maximum(level - 10, 0)
        weather = 1 + 0.7 * (state[:, 1:] - 1) + rng.normal(size=(len(state), 2)) * [0.14, 0.21]
        level = np.clip(level - released + np.maximum(inflow, 0), 0, 14)
        return np.column_stack([level, weather]), reward, np.zeros(len(state))

    def logging_policy(self, obs, rng):
        noise = rng.normal(0, 0.25, (len(obs), 1))
        return np.clip(releasing(5, 0.25, 0)(obs, rng) + noise, 0, 2).astype(np.float32)

    def reference_policy(self, obs):
        return releasing(6, 0.2, 1)(obs, None)


def releasing(level, pull, keenness, base=1.0):
    return lambda obs, rng: np.clip(base + pull * (obs[:, :1] - level) + keenness * (obs[:, 2:] - 1), 0, 2)
