"""Small simulators that defaults may be chosen on. They have the methods that sims.py asks for."""

import numpy as np
from gymnasium import spaces


class Simulator:
    horizon = 100

    def observe(self, state):
        return state.astype(np.float32)


class Campaigns(Simulator):
    """Spending on three channels, at one of four levels each. Awareness fades, and sales are noisy.

    The log seldom leaves the lowest level, and the better ones pay only later.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (5,), np.float32)
    action_space = spaces.MultiDiscrete([4, 4, 4])
    WORTH = np.array([2.0, 5.0, 8.0])

    def start(self, n, rng):
        return np.column_stack([rng.uniform(0, 2, (n, 3)), rng.normal(size=(n, 2))])

    def move(self, state, action, rng):
        awareness, season = state[:, :3], state[:, 3]
        sales = rng.poisson((6 + np.sqrt(0.5 + awareness) @ self.WORTH) * np.exp(0.15 * season) / 3)
        drift = 0.9 * state[:, 3:] + rng.normal(0, 0.44, (len(state), 2))
        following = np.column_stack([0.75 * awareness + 0.25 * action, drift])
        return following, 3.0 * sales - 1.2 * action.sum(1), np.zeros(len(state))

    def logging_policy(self, obs, rng):
        return np.where(rng.random((len(obs), 3)) < 0.2, rng.integers(0, 4, (len(obs), 3)), 0)

    def reference_policy(self, obs):
        return np.tile([0, 3, 3], (len(obs), 1))


class Irrigation(Simulator):
    """Wait (0) or water (1). The soil's dryness is hidden behind a poor probe."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def start(self, n, rng):
        dryness = rng.uniform(0, 4, n)
        return np.column_stack([dryness + rng.normal(0, 3, n), dryness])

    def observe(self, state):
        return state[:, :1].astype(np.float32)

    def move(self, state, action, rng):
        dryness = state[:, 1]
        reward = 2 - 0.04 * dryness**2 - 7.0 * action
        dryness = np.minimum(dryness + rng.exponential(0.3, len(state)), 12) * (action == 0)
        return np.column_stack([dryness + rng.normal(0, 3, len(state)), dryness]), reward, 0 * reward

    def logging_policy(self, obs, rng):
        return ((obs[:, 0] > 10) | (rng.random(len(obs)) < 0.02)).astype(int)

    def reference_policy(self, obs):
        return (obs[:, 0] > 8).astype(int)


class Beds(Simulator):
    """Admit a case to one of three wards, or send it on (3). The log never tries a full ward."""

    observation_space = spaces.Box(-np.inf, np.inf, (5,), np.float32)
    action_space = spaces.Discrete(4)
    BEDS, CARE = np.array([2, 3, 4]), np.array([1.0, 0.7, 0.4])

    def legal(self, obs):
        return np.column_stack([obs[:, :3] < self.BEDS, np.ones(len(obs), bool)])

    def _cases(self, n, rng):
        return np.column_stack([rng.lognormal(0.5, 0.9, n), rng.normal(size=n)])

    def start(self, n, rng):
        return np.column_stack([rng.binomial(self.BEDS, 0.5, (n, 3)), self._cases(n, rng)])

    def move(self, state, action, rng):
        legal = self.legal(state)[np.arange(len(state)), action]
        admitted = np.eye(4)[action][:, :3] * legal[:, None]
        reward = admitted @ self.CARE * state[:, 3] - 0.3 * admitted.sum(1) - 6.0 * ~legal
        occupied = rng.binomial((state[:, :3] + admitted).astype(int), 0.93)
        return np.column_stack([occupied, self._cases(len(state), rng)]), reward, 1.0 * ~legal

    def logging_policy(self, obs, rng):
        legal = self.legal(obs)
        return np.where(
            rng.random(len(obs)) < 0.15, (rng.random(legal.shape) * legal).argmax(1), legal.argmax(1)
        )

    def reference_policy(self, obs):
        gains = np.column_stack([self.CARE * obs[:, 3:4] - [2.2, 1.3, 0.7], np.zeros(len(obs))])
        return np.where(self.legal(obs), gains, -np.inf).argmax(1)
