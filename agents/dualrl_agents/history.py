"""The last few observations and actions as one wider observation, for systems that hide their state."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import Tensor, nn

from dualrl_plugins.core.spaces import Indexer, is_finite
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.data.fields import count_rows, take
from dualrl_plugins.data.replay import Transitions, as_tensors
from dualrl_plugins.nn.scaling import OneHot

MAX_COLUMNS = 20_000
CHUNK_ELEMENTS = 1 << 22
CPU = torch.device("cpu")


class Widened(Dataset):
    """A dataset whose observations hold their history."""

    source: Dataset


class Flat(nn.Module):
    """Elements of a space as rows of numbers, with a column for each category."""

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        if is_image_space(space):
            raise ValueError("history takes no images. Stack frames with Gymnasium's FrameStackObservation.")
        self.space, self.one_hot = space, OneHot(space) if is_finite(space) else None
        parts = [Flat(part) for part in space.values()] if isinstance(space, spaces.Dict) else []
        self.parts = nn.ModuleList(parts)
        own = np.float32 if parts or self.one_hot else space.dtype
        self.dtype: np.dtype = np.result_type(np.float32, own, *(part.dtype for part in parts))

    def check(self, elements: Any) -> None:
        if self.one_hot:
            Indexer(self.space)(elements)
        for key, part in self._keyed():
            part.check(elements[key])

    def forward(self, elements: Any) -> Tensor:
        if self.parts:
            return torch.cat([part(elements[key]) for key, part in self._keyed()], dim=1)
        rows = self.one_hot(elements) if self.one_hot else elements.reshape(-1, spaces.flatdim(self.space))
        return rows.to(getattr(torch, self.dtype.name))

    def _keyed(self) -> Any:
        return zip(getattr(self.space, "spaces", ()), self.parts, strict=False)


class History(nn.Module):
    """A wide observation is `length` observations, `length` actions (newest first), and how many are real.

    A state is the same less the newest observation, and is all zeros at the start of an episode. Before
    that start, the present observation and an action of 0, or no category, stand in.
    """

    idle: Tensor

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, length: int) -> None:
        super().__init__()
        self.length, self._seen, self._taken = length, *map(spaces.flatdim, (observation_space, action_space))
        width = length * (self._seen + self._taken) + 1
        if width > MAX_COLUMNS:
            raise ValueError(f"history={length} makes {width:,} columns, past the limit of {MAX_COLUMNS:,}.")
        self.observed, self.acted = Flat(observation_space), Flat(action_space)
        dtype: Any = np.result_type(self.observed.dtype, self.acted.dtype)
        self.space = spaces.Box(-np.inf, np.inf, (width,), dtype)
        self.state_space = spaces.Box(-np.inf, np.inf, (width - self._seen,), dtype)
        idle = np.zeros(self._taken, dtype)
        if isinstance(action_space, spaces.Box):
            idle = idle.clip(action_space.low.ravel(), action_space.high.ravel())
        self.register_buffer("idle", torch.tensor(idle))

    def forward(self, observations: Any, state: Tensor) -> Tensor:
        """Wide observations."""
        now, past = self.observed(observations).to(state.dtype), self.length - 1
        seen, taken, count = state.split([past * self._seen, self.length * self._taken, 1], dim=1)
        real = (torch.arange(self.length) < count)[:, :, None]
        seen = seen.unflatten(1, (past, self._seen)).where(real[:, :past], now[:, None])
        taken = taken.unflatten(1, (self.length, self._taken)).where(real, self.idle)
        return torch.cat([now, seen.flatten(1), taken.flatten(1), count], dim=1)

    def advance(self, wide: Tensor, actions: Tensor) -> Tensor:
        """The state once `actions` have been taken."""
        seen, taken, count = wide.split([self.length * self._seen, self.length * self._taken, 1], dim=1)
        kept = seen[:, : -self._seen], self.acted(actions).to(wide.dtype), taken[:, : -self._taken]
        return torch.cat([*kept, (count + 1).clamp(max=self.length)], dim=1)

    # On NumPy batches

    def start(self, n_rows: int) -> np.ndarray:
        return np.zeros((n_rows, *self.state_space.shape), self.state_space.dtype)

    def widen(self, observations: Any, state: np.ndarray | None = None) -> np.ndarray:
        """With no `state`, these are the first observations of episodes."""
        self.observed.check(observations)
        state = self.start(count_rows(observations)) if state is None else state
        return self.forward(as_tensors(observations, CPU), as_tensors(state, CPU)).numpy()

    def after(self, wide: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return self.advance(as_tensors(wide, CPU), as_tensors(actions, CPU)).numpy()

    def follow(self, step: Transitions, following: Any, dones: np.ndarray) -> tuple[Transitions, np.ndarray]:
        """For a step from wide observations, widen where it led, and the observations to act on next."""
        state = self.after(step.observations, step.actions)
        reached = self.widen(step.next_observations, state)
        following = self.widen(following, state * ~dones[:, None]) if dones.any() else reached
        return step._replace(next_observations=reached), following

    def widen_dataset(self, data: Dataset) -> Widened:
        if not data.n_episodes:
            raise ValueError("history needs a dataset whose rows are episodes in order, which these are not.")
        rows = np.arange(len(data))
        elapsed = rows - np.repeat(data.episode_ends + 1 - data.episode_lengths(), data.episode_lengths())
        wide, following = (np.empty((len(data), *self.space.shape), self.space.dtype) for _ in range(2))
        for chunk in np.array_split(rows, wide.size // CHUNK_ELEMENTS + 1):
            state = self.recall(data.observations, data.actions, chunk, elapsed[chunk])
            wide[chunk] = self.widen(take(data.observations, chunk), state)
            state = self.after(wide[chunk], data.actions[chunk])
            following[chunk] = self.widen(take(data.next_observations, chunk), state)
        starts = None if data.initial_observations is None else self.widen(data.initial_observations)
        observed = {"observations": wide, "next_observations": following, "initial_observations": starts}
        widened: Any = Widened._of(
            data._fields | observed | {"observation_space": self.space, "schema": None}
        )
        widened.source = data
        return widened

    def recall(
        self, observations: Any, actions: np.ndarray, rows: np.ndarray, elapsed: np.ndarray
    ) -> np.ndarray:
        """The states at `rows`. What they take from an earlier episode is not counted as real."""
        before = (rows[:, None] - 1 - np.arange(self.length)).clip(min=0)
        seen = self.observed(as_tensors(take(observations, before.ravel()), CPU)).view(len(rows), -1)
        taken = self.acted(as_tensors(actions[before.ravel()], CPU)).view(len(rows), -1)
        columns = seen[:, : -self._seen].numpy(), taken.numpy(), elapsed.clip(max=self.length)[:, None]
        return np.concatenate(columns, axis=1, dtype=self.space.dtype)


class Recurrent(nn.Module):
    """A policy with its history, for export: from observations and a state to actions and the next state."""

    def __init__(self, policy: nn.Module, history: History) -> None:
        super().__init__()
        self.policy, self.history, space = policy, history, history.observed.space
        self._keyed, self.action_space = isinstance(space, spaces.Dict), history.acted.space
        inputs = dict(space.spaces) if isinstance(space, spaces.Dict) else {"observations": space}
        if "state" in inputs:
            raise ValueError('The exported history is an input called "state", so rename that observation.')
        self.observation_space = spaces.Dict([*inputs.items(), ("state", history.state_space)])

    def forward(self, inputs: dict[str, Tensor], masks: Tensor | None = None) -> tuple[Tensor, Tensor]:
        wide = self.history(inputs if self._keyed else inputs["observations"], inputs["state"])
        actions = self.policy(wide, masks)
        return actions, self.history.advance(wide, actions)
