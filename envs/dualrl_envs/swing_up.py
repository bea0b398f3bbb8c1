"""A cart and pole, simulated by MuJoCo, whose pole starts hanging down."""

import math
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from dualrl_envs.canvas import BLUE, GOLD, GREY, Canvas, check_render_mode
from dualrl_plugins.core.checks import check_number
from dualrl_plugins.core.extras import import_extra

PHYSICS_STEPS = 2
START_NOISE = 0.05
UPRIGHT_COSINE = 0.95  # within 18 degrees
OFF_CENTRE_PENALTY = 0.2  # the share of the dense reward that is lost at the rail's ends


class InvertedPendulumSwingUp(gymnasium.Env):
    """Observations are the cart's position, the cosine and sine of the pole's angle, and both velocities."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 25}  # noqa: RUF012

    def __init__(
        self, action_cost: float = 0.0, sparse: bool = False, render_mode: str | None = None
    ) -> None:
        self.action_cost, self.sparse = check_number("action_cost", action_cost), sparse
        self.render_mode = check_render_mode(render_mode)
        mujoco = import_extra("mujoco", "mujoco")
        self.model = mujoco.MjModel.from_xml_path(str(Path(__file__).with_suffix(".xml")))
        self.data = mujoco.MjData(self.model)
        self._simulate, self._clear = mujoco.mj_step, mujoco.mj_resetData
        self._rail_end = float(self.model.joint("slider").range[1])
        high = np.array([np.inf, 1, 1, np.inf, np.inf])
        self.observation_space = Box(-high, high, dtype=np.float64)
        self.action_space = Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._clear(self.model, self.data)
        self.data.qpos, self.data.qvel = self.np_random.uniform(-START_NOISE, START_NOISE, (2, 2))
        self.data.qpos[1] += math.pi
        return self._observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if np.shape(action) != (1,) or not math.isfinite(action[0]):
            raise ValueError(f"The action {action!r} is not in {self.action_space}.")
        self.data.ctrl[0] = push = min(max(float(action[0]), -1.0), 1.0)
        self._simulate(self.model, self.data, PHYSICS_STEPS)
        observation = self._observe()
        position, cosine = observation[:2].tolist()
        if self.sparse:
            reward = float(cosine > UPRIGHT_COSINE)
        else:
            reward = (1 + cosine) / 2 * (1 - OFF_CENTRE_PENALTY * (position / self._rail_end) ** 2)
        return observation, reward - self.action_cost * push**2, False, False, {}

    def render(self) -> Any:
        """A side view. It is drawn without OpenGL, so it works on a machine with no display."""
        if not self.render_mode:
            return None
        canvas, scale = Canvas(608, 224), 100
        position, angle = self.data.qpos
        x, y = 304 + scale * position, 112
        width, _, height = scale * self.model.geom("cart").size
        rail, pole = scale * self.model.geom("rail").size[1], 2 * scale * self.model.geom("pole").size[1]
        canvas.box(304 - rail, 304 + rail, y - 2, y + 2, GREY)
        canvas.box(x - width, x + width, y - height, y + height, BLUE)
        canvas.rod(x, y, pole * math.sin(angle), pole * math.cos(angle), 4, GOLD)
        return canvas.pixels

    def _observe(self) -> np.ndarray:
        position, angle = self.data.qpos.tolist()
        return np.array([position, math.cos(angle), math.sin(angle), *self.data.qvel.tolist()])
