"""Two exploration problems on a row of states, where the reward worth having is at the far right."""

import math

import numpy as np

from dualrl_envs.canvas import BLUE, GOLD, GREY, Canvas
from dualrl_envs.tabular import TabularEnv
from dualrl_envs.vector import TabularVectorEnv
from dualrl_plugins.core.checks import check_count
from dualrl_plugins.tabular.outcomes import Outcomes

LEFT, RIGHT = 0, 1


class Chain(TabularEnv):
    """Starts in the first state and never terminates."""

    metadata = {**TabularEnv.metadata, "render_fps": 4}  # noqa: RUF012

    def __init__(self, n: int, reward_noise: float, render_mode: str | None) -> None:
        self.n = n
        rows = [
            (2 * state + action, probability, min(max(target, 0), n - 1), reward, False)
            for state in range(n)
            for action in (LEFT, RIGHT)
            for probability, target, reward in self.moves(state, action)
        ]
        super().__init__(Outcomes.from_rows(rows, reward_noise), np.eye(1, n)[0], 2, render_mode)

    def moves(self, state: int, action: int) -> list[tuple[float, int, float]]:
        """(probability, next state, mean reward) triples. A move off either end stays there."""
        raise NotImplementedError

    def draw(self, state: int) -> np.ndarray:
        canvas, spacing = Canvas(608, 96), 608 / self.n
        radius = min(0.35 * spacing, 30)
        canvas.box(spacing / 2, 608 - spacing / 2, 47, 49, GREY)
        from_centre = canvas.x % spacing - spacing / 2
        canvas.fill(from_centre**2 + (canvas.y - 48) ** 2 <= radius**2, GREY)
        canvas.disc(608 - spacing / 2, 48, max(radius, 4), GOLD)
        canvas.disc((state + 0.5) * spacing, 48, max(0.7 * radius, 3), BLUE)
        return canvas.pixels


class NChain(Chain):
    """The N-chain of Zhang, "Conservative Dual Policy Optimization" (2022), appendix F.2."""

    def __init__(self, n: int = 8, render_mode: str | None = None) -> None:
        n = check_count("n", n, least=2)
        self.delta = 0.1 * math.exp(-n / 4)
        super().__init__(n, self.delta, render_mode)

    def moves(self, state: int, action: int) -> list[tuple[float, int, float]]:
        if action == LEFT:
            return [(1.0, state - 1, 0.0)]
        target, reward = (0, 1.0) if state == self.n - 1 else (state + 1, -self.delta)
        return [(1 - 1 / self.n, target, reward), (1 / self.n, state - 1, reward)]


class RiverSwim(Chain):
    """Swimming against a current to a large reward, with a small one at the start."""

    def __init__(self, n: int = 6, render_mode: str | None = None) -> None:
        super().__init__(check_count("n", n, least=2), 0.0, render_mode)

    def moves(self, state: int, action: int) -> list[tuple[float, int, float]]:
        if action == LEFT:
            return [(1.0, state - 1, 0.005 if state == 0 else 0.0)]
        reward = float(state == self.n - 1)
        return [(0.35, state + 1, reward), (0.6, state, reward), (0.05, state - 1, reward)]


class NChainVector(TabularVectorEnv):
    env_class = NChain


class RiverSwimVector(TabularVectorEnv):
    env_class = RiverSwim
