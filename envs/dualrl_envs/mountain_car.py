"""The mountain car on a grid of positions and velocities."""

import functools
from typing import Any

import numpy as np

from dualrl_envs.canvas import BLUE, GOLD, GREY, Canvas
from dualrl_envs.tabular import Step, TabularEnv
from dualrl_envs.vector import TabularVectorEnv
from dualrl_plugins.core.checks import check_count
from dualrl_plugins.tabular.outcomes import Outcomes

# The constants of Gymnasium's MountainCar-v0.
POSITIONS, VELOCITIES, START_POSITIONS = (-1.2, 0.6), (-0.07, 0.07), (-0.6, -0.4)
GOAL, FORCE, GRAVITY = 0.5, 0.001, 0.0025
N_ACTIONS = 3
POINTS_PER_BIN = 8


def drive(position: Any, velocity: Any, action: Any) -> tuple[Any, Any, Any]:
    """One step of the continuous car: its position, its velocity and whether it has arrived."""
    velocity = _clip(velocity + (action - 1) * FORCE - GRAVITY * np.cos(3 * position), *VELOCITIES)
    position = _clip(position + velocity, *POSITIONS)
    velocity = velocity * ((position > POSITIONS[0]) | (velocity > 0))  # the left wall stops the car
    return position, velocity, (position >= GOAL) & (velocity >= 0)


def cell(position: Any, velocity: Any, bins: int) -> Any:
    """The state that holds a point, numbered row-major over position and velocity."""
    row, column = (
        _clip((value - low) / (high - low) * bins, 0, bins - 1).astype(np.int64)
        for value, (low, high) in ((position, POSITIONS), (velocity, VELOCITIES))
    )
    return row * bins + column


def _clip(value: Any, low: float, high: float) -> Any:
    return np.minimum(np.maximum(value, low), high)  # np.clip costs several times more on small inputs


def _midpoints(low: float, high: float, count: int) -> np.ndarray:
    return low + (np.arange(count) + 0.5) * (high - low) / count


@functools.lru_cache(maxsize=2)
def count_outcomes(bins: int) -> Outcomes:
    """Where a regular grid of points in each cell goes. Work proceeds by position bin, to stay in cache."""
    positions = _midpoints(*POSITIONS, bins * POINTS_PER_BIN).reshape(bins, POINTS_PER_BIN, 1)
    velocities = _midpoints(*VELOCITIES, bins * POINTS_PER_BIN).reshape(bins, 1, 1, POINTS_PER_BIN)
    actions = np.arange(N_ACTIONS).reshape(N_ACTIONS, 1, 1)
    pairs_in_row = np.arange(bins * N_ACTIONS).reshape(bins, N_ACTIONS, 1, 1)
    shape = (N_ACTIONS * bins**2, bins**2, 2)
    counted = []
    for row in range(bins):
        position, velocity, arrived = drive(positions[row], velocities, actions)
        pairs = row * bins * N_ACTIONS + pairs_in_row
        keys = (pairs * bins**2 + cell(position, velocity, bins)) * 2 + arrived
        counted.append(np.unique(keys, return_counts=True))
    keys, counts = np.concatenate(counted, axis=1)
    pairs, next_states, arrived = np.unravel_index(keys, shape)
    rewards = np.broadcast_to(-1.0, len(keys))
    return Outcomes(pairs, counts / POINTS_PER_BIN**2, next_states, rewards, arrived.astype(bool))


class DiscreteMountainCar(TabularEnv):
    """Steps are drawn from the tabular model, or with `physics` come from the continuous car."""

    def __init__(self, bins: int = 50, physics: bool = False, render_mode: str | None = None) -> None:
        self.bins, self.physics = check_count("bins", bins, least=2), physics
        self.state_grid = {
            "position": np.linspace(*POSITIONS, self.bins + 1),
            "velocity": np.linspace(*VELOCITIES, self.bins + 1),
        }
        overlaps = np.diff(self.state_grid["position"].clip(*START_POSITIONS)).round(12)
        initial = np.zeros((self.bins, self.bins))
        initial[:, self.bins // 2] = overlaps / overlaps.sum()
        super().__init__(count_outcomes(self.bins), initial.ravel(), N_ACTIONS, render_mode)

    def discretize(self, observation: Any) -> Any:
        """The state of a `MountainCar-v0` observation, or an array of states for a batch of them."""
        points = np.asarray(observation, dtype=float)
        if points.shape[-1:] != (2,) or not np.isfinite(points).all():
            raise ValueError(f"Expected finite (position, velocity) pairs, not {observation!r}.")
        states = cell(points[..., 0], points[..., 1], self.bins)
        return states if states.ndim else int(states)

    def step(self, action: Any) -> Step:
        if not self.physics:
            return super().step(action)
        position, velocity, arrived = drive(self.state[0], self.state[1], self._checked(action))
        self.state = position, velocity
        return int(cell(position, velocity, self.bins)), -1.0, bool(arrived), False, {}

    def sample_starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        if not self.physics:
            return super().sample_starts(count, rng)
        return np.column_stack([rng.uniform(*START_POSITIONS, count), np.zeros(count)])

    def advance(
        self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if not self.physics:
            return super().advance(states, actions, rng)
        position, velocity, arrived = drive(states[:, 0], states[:, 1], actions.astype(int))
        return np.column_stack([position, velocity]), np.full(len(states), -1.0), arrived

    def observe(self, states: np.ndarray) -> np.ndarray:
        return cell(states[:, 0], states[:, 1], self.bins) if self.physics else super().observe(states)

    def draw(self, state: Any) -> np.ndarray:
        position = state[0] if self.physics else _midpoints(*POSITIONS, self.bins)[state // self.bins]
        canvas = Canvas(608, 400)
        scale = 608 / (POSITIONS[1] - POSITIONS[0])

        def on_hill(position: Any) -> tuple[Any, Any]:
            return (position - POSITIONS[0]) * scale, 170 + 140 * np.sin(3 * position)

        canvas.fill(canvas.y <= on_hill(POSITIONS[0] + canvas.x / scale)[1], GREY)
        x, y = on_hill(GOAL)
        canvas.box(x - 1, x + 1, y, y + 56, GOLD)
        canvas.box(x, x + 24, y + 38, y + 56, GOLD)
        x, y = on_hill(position)
        slope = 420 * np.cos(3 * position) / scale
        lift = 14 / np.hypot(1, slope)
        canvas.disc(x - lift * slope, y + lift, 14, BLUE)
        return canvas.pixels


class DiscreteMountainCarVector(TabularVectorEnv):
    env_class = DiscreteMountainCar
