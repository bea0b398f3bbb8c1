"""The base of the tabular environments, which draw each step from a table of outcomes."""

import operator
from bisect import bisect_right
from functools import cached_property
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete

from dualrl_envs.canvas import check_render_mode
from dualrl_plugins.tabular.outcomes import Outcomes

if TYPE_CHECKING:
    from dualrl_plugins.tabular.mdp import TabularMDP

Step = tuple[int, float, bool, bool, dict[str, Any]]
Choices = tuple[list[float], list[tuple[int, float, bool]]]


class TabularEnv(gymnasium.Env):
    """Subclasses give the outcomes and the start distribution, and draw a state."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(
        self, outcomes: Outcomes, initial: np.ndarray, n_actions: int, render_mode: str | None
    ) -> None:
        self.outcomes, self.initial, self.n_actions = outcomes, initial, n_actions
        self.observation_space, self.action_space = Discrete(len(initial)), Discrete(n_actions)
        self.render_mode = check_render_mode(render_mode)
        self.state: Any = None
        self._start_states = np.flatnonzero(initial)
        self._start_thresholds = np.cumsum(initial[self._start_states])[:-1]
        self._choices: dict[int, Choices] = {}

    @cached_property
    def mdp(self) -> TabularMDP:
        """The exact model."""
        from dualrl_plugins.tabular.mdp import TabularMDP  # SciPy is slow to import

        return TabularMDP.from_outcomes(self.outcomes, (len(self.initial), self.n_actions), self.initial)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        states = self.sample_starts(1, self.np_random)
        self.state = states[0].tolist()
        return int(self.observe(states)[0]), {}

    def step(self, action: Any) -> Step:
        # Plain lists and floats: for one draw they are ten times faster than arrays.
        pair = self.state * self.n_actions + self._checked(action)
        thresholds, results = self._choices.get(pair) or self._list_choices(pair)
        rng = self.np_random
        self.state, reward, terminated = results[bisect_right(thresholds, rng.random())]
        if noise := self.outcomes.reward_noise:
            reward += noise * rng.standard_normal()
        return self.state, reward, terminated, False, {}

    def render(self) -> Any:
        return self.draw(self.state) if self.render_mode else None

    def draw(self, state: Any) -> np.ndarray:
        """An RGB picture of `state`."""
        raise NotImplementedError

    def sample_starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self._start_states[self._start_thresholds.searchsorted(rng.random(count), side="right")]

    def advance(
        self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The next states, rewards and termination flags of a batch."""
        return self.outcomes.sample(states * self.n_actions + actions, rng)

    def observe(self, states: np.ndarray) -> np.ndarray:
        """What the agent sees of a batch of states, as a new array."""
        return states.copy()

    def _checked(self, action: Any) -> int:
        if not 0 <= action < self.n_actions:
            raise ValueError(f"The action {action!r} is not in {self.action_space}.")
        return operator.index(action)

    def _list_choices(self, pair: int) -> Choices:
        table = self.outcomes
        entries = slice(*table.offsets[pair : pair + 2])
        columns = (
            column[entries].tolist() for column in (table.next_states, table.rewards, table.terminations)
        )
        thresholds = np.cumsum(table.probabilities[entries])[:-1].tolist()
        self._choices[pair] = thresholds, list(zip(*columns, strict=True))
        return self._choices[pair]
