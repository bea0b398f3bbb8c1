"""What follows a state and an action, going by the logged steps most like them."""

from typing import Any

import numpy as np
from gymnasium import spaces
from scipy.spatial import KDTree

from dualrl_plugins.data.fields import take
from dualrl_plugins.data.replay import Transitions
from dualrl_plugins.evaluation.features import Encoder, Regression

FEW_NEIGHBOURS, MAX_NEIGHBOURS = 8, 32
EASY_DIMENSIONS = 8  # past this, the search for neighbours loosens to stay quick
JITTER = 1e-3  # so that equal rows take turns
REACH_QUANTILE, REACH_PROBES, LONGEST_REACH = 0.999, 4096, 2.5
MAX_SHIFTED = 1024  # numbers in one array of an observation
MIN_AT_WALL = 3


class Coordinates:
    """The real-valued parts of observations, as one matrix. Categories and images are no part of it."""

    def __init__(self, space: Any) -> None:
        parts = space.items() if isinstance(space, spaces.Dict) else [(None, space)]
        self._boxes = {
            key: box
            for key, box in parts
            if isinstance(box, spaces.Box) and box.low.dtype.kind == "f" and box.low.size <= MAX_SHIFTED
        }

    def read(self, observations: Any, n_rows: int) -> np.ndarray:
        arrays = (observations if key is None else observations[key] for key in self._boxes)
        return np.hstack([np.empty((n_rows, 0)), *(array.reshape(n_rows, -1) for array in arrays)])

    def write(self, observations: Any, matrix: np.ndarray) -> Any:
        """`observations` with `matrix` for their real-valued parts, kept within the space."""
        for key, box in self._boxes.items():
            columns, matrix = np.hsplit(matrix, [box.low.size])
            array = columns.reshape(-1, *box.shape).clip(box.low, box.high).astype(box.dtype)
            observations = array if key is None else observations | {key: array}
        return observations


class Walls:
    """Limits on single coordinates, past which every logged step ended its episode."""

    def __init__(self, arrivals: np.ndarray, ended: np.ndarray) -> None:
        signed = np.hstack([arrivals, -arrivals])
        furthest = signed[~ended].max(axis=0, initial=-np.inf)
        past = signed[ended] > furthest
        self._limits = np.full(len(furthest), np.inf)
        # Take the fewest that explain the ends: speeds also peak at a fall, but do not cause it.
        while past.size and (explained := past.sum(axis=0)).max() >= MIN_AT_WALL:
            wall = explained.argmax()
            self._limits[wall], past = furthest[wall], past[~past[:, wall]]

    def crossed(self, arrivals: np.ndarray) -> np.ndarray:
        return np.count_nonzero(np.hstack([arrivals, -arrivals]) > self._limits, axis=1) > 0


class Spheres:
    """Groups of coordinates whose squares add up to 1, as an angle's cosine and sine do.

    The data says nothing of points off the sphere, so a path must not drift from it.
    """

    def __init__(self, arrivals: np.ndarray) -> None:
        squares = arrivals.astype(float) ** 2
        columns = np.flatnonzero((squares.max(axis=0) < 1.001) & (squares.std(axis=0) > 1e-4))
        squares = squares[:, columns]
        centred = squares - squares.mean(axis=0)
        spreads, directions = np.linalg.eigh(centred.T @ centred / len(centred))
        constant = directions[:, spreads < 1e-11]
        together = constant @ constant.T > 1e-2
        whole = (np.abs(squares @ together - 1) < 1e-4).all(axis=0)
        self._columns, self._members, self._groups = columns, columns[whole], together[:, whole]

    def nearest(self, points: np.ndarray) -> np.ndarray:
        points = points.copy()
        points[:, self._members] /= np.sqrt(points[:, self._columns] ** 2 @ self._groups).clip(min=1e-9)
        return points


class MatchedSteps:
    """A step repeats a nearby logged one, shifted by the difference that a regression predicts between them.

    The logged step brings the noise and whatever the regression misses.
    """

    def __init__(
        self, rows: Transitions, observation_space: Any, action_space: Any, rng: np.random.Generator
    ) -> None:
        self.rows, self._rng, n_rows = rows, rng, len(rows.actions)
        self.encode = Encoder(observation_space, rows.observations, rng)
        self._encode_action = Encoder(action_space, rows.actions, rng)
        self._coordinates = Coordinates(observation_space)
        keys = self.keys(rows.observations, rows.actions)
        self._tree = KDTree(self._jittered(keys))
        # More neighbours average out more noise.
        n_neighbours = int(np.clip(n_rows**0.5 / 4, FEW_NEIGHBOURS, MAX_NEIGHBOURS))
        self._ranks = list(range(1, min(n_neighbours, n_rows) + 1))
        # The policy is in the data while it is no further from it than its loneliest rows are.
        distances, _ = self.neighbours(keys[rng.permutation(n_rows)[:REACH_PROBES]])
        spacing = distances[:, :FEW_NEIGHBOURS].max(axis=1)
        self.reach = np.clip(np.quantile(spacing, REACH_QUANTILE), 20 * JITTER, LONGEST_REACH)

        arrivals = self._coordinates.read(rows.next_observations, n_rows)
        moves = arrivals - self._coordinates.read(rows.observations, n_rows)
        outcomes = np.column_stack([moves, rows.rewards, rows.terminations])
        self._regression = Regression(keys, outcomes, rng)
        self._residuals = outcomes - self._regression(keys)
        unpaid, unended = self._residuals[:, -2:].T
        self._end_bonus = unpaid @ unended / (unended @ unended + 1e-9)  # what ending adds to the reward
        self._walls, self._spheres = Walls(arrivals, rows.terminations), Spheres(arrivals)
        self._ends_inside = rows.terminations & ~self._walls.crossed(arrivals)
        spans = np.ptp(arrivals, axis=0)
        self._range = arrivals.min(axis=0) - spans, arrivals.max(axis=0) + spans  # extrapolation stays finite

    def keys(self, observations: Any, actions: np.ndarray) -> np.ndarray:
        return np.hstack([self.encode(observations), self._encode_action(actions)])

    def neighbours(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distances to the nearest logged rows and their numbers, each (batch, neighbours)."""
        return self._tree.query(
            self._jittered(keys), self._ranks, eps=max(1, keys.shape[1] / EASY_DIMENSIONS)
        )

    def step(
        self, observations: Any, keys: np.ndarray, like: np.ndarray
    ) -> tuple[np.ndarray, Any, np.ndarray]:
        """The rewards, next observations and terminations, if each step goes `like` that logged row."""
        outcomes = self._regression(keys) + self._residuals[like]
        arrivals = self._spheres.nearest(self._coordinates.read(observations, len(like)) + outcomes[:, :-2])
        ended = self._ends_inside[like] | self._walls.crossed(arrivals)
        rewards = outcomes[:, -2] + self._end_bonus * (ended - outcomes[:, -1])
        following = self._coordinates.write(
            take(self.rows.next_observations, like), arrivals.clip(*self._range)
        )
        return rewards, following, ended

    def _jittered(self, keys: np.ndarray) -> np.ndarray:
        return keys + JITTER * self._rng.standard_normal(keys.shape)
