from typing import Any

import gymnasium
import numpy as np

from dualrl_plugins import TabularMDP


class Corridor(gymnasium.Env):
    """Walk left (0) or right (1). Leaving by the right end pays 1. `mdp` gives exact returns and regret."""

    def __init__(self, length: int = 5) -> None:
        self.observation_space = gymnasium.spaces.Discrete(length)
        self.action_space = gymnasium.spaces.Discrete(2)
        self._following = (np.arange(length)[:, None] + [-1, 1]).clip(min=0)
        outcomes = np.eye(length + 1)[self._following]
        leaves = outcomes[..., -1]
        self.mdp = TabularMDP(outcomes[..., :-1], leaves, np.eye(length)[0], terminations=leaves)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = 0
        return self._state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        ended = bool(self.mdp.terminations[self._state, action])
        if not ended:
            self._state = int(self._following[self._state, action])
        return self._state, float(ended), ended, False, {}
