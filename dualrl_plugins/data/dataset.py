"""Transitions, checked once and held as NumPy arrays."""

import os
import warnings
from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Space

from dualrl_plugins.core.checks import check_number
from dualrl_plugins.core.environments import as_env
from dualrl_plugins.core.spaces import SPACES
from dualrl_plugins.data import collect, episodes, formats, inference
from dualrl_plugins.data.fields import DataWarning as DataWarning
from dualrl_plugins.data.fields import Field, Fields, take
from dualrl_plugins.data.formats.columns import ColumnMap
from dualrl_plugins.data.formats.options import Options
from dualrl_plugins.data.formats.sb3 import read_replay_buffer
from dualrl_plugins.data.joining import join_logs
from dualrl_plugins.data.masks import following_masks
from dualrl_plugins.data.schema import Schema, translation
from dualrl_plugins.data.settling import AMBIGUOUS, describe_ambiguity, fit_to_env
from dualrl_plugins.data.validation import PER_ROW, validate


class Dataset:
    """One row per step. A field is an array, or a dict of arrays for a Dict space, and is not copied.

    Demonstrations for `ILQ` may lack `actions`.

    With flags but no `next_observations`, the rows are episodes in order, and each step leads to the
    following row. The last step of an episode that did not terminate leads nowhere known: it gives the
    step before it a next observation, and is then left out and counted in `dropped_rows`.
    """

    def __init__(
        self,
        observations: Any,
        actions: Any = None,
        rewards: Any = None,
        next_observations: Any = None,
        terminations: Any = None,
        truncations: Any = None,
        costs: Any = None,
        initial_observations: Any = None,
        observation_space: Space | None = None,
        action_space: Space | None = None,
        action_masks: Any = None,
        next_action_masks: Any = None,
        propensities: Any = None,
    ) -> None:
        self._adopt({name: value for name, value in locals().items() if name != "self"})

    @classmethod
    def _of(cls, fields: Fields) -> Dataset:
        """A dataset that takes over `fields`, which may hold more than the constructor's arguments."""
        dataset = cls.__new__(cls)
        dataset._adopt(fields)
        return dataset

    def _adopt(self, fields: Fields) -> None:
        validate(fields)
        if "terminations" in fields and not fields.keys() & {"next_observations", "ambiguity"}:
            dropped = episodes.imply_next_observations(fields)
            fields["dropped_rows"] = fields.get("dropped_rows", 0) + dropped
            if dropped:
                warnings.warn(
                    f"Left out {dropped:,} rows: each is the last of an episode that did not terminate, so "
                    "its next observation is unknown. Give next observations to keep them.",
                    DataWarning,
                    stacklevel=3,
                )
        if fields.keys() >= {"action_masks", "next_observations"} and "next_action_masks" not in fields:
            fields["next_action_masks"] = following_masks(fields["action_masks"], episodes.find_ends(fields))
        self._fields = fields
        self.action_masks: np.ndarray | None = fields.get("action_masks")
        self.next_action_masks: np.ndarray | None = fields.get("next_action_masks")
        self.propensities: np.ndarray | None = fields.get("propensities")
        self.observations: Field = fields["observations"]
        self.actions: Field = fields.get("actions")
        self.rewards: np.ndarray | None = fields.get("rewards")
        self.next_observations: Field = fields.get("next_observations")
        self.costs: np.ndarray | None = fields.get("costs")
        self.initial_observations: Field = fields.get("initial_observations")
        self.observation_space: Space | None = fields.get("observation_space")
        self.action_space: Space | None = fields.get("action_space")
        self.schema: Schema | None = fields.get("schema")
        self.dropped_rows: int = fields.get("dropped_rows", 0)

    @classmethod
    def collect(
        cls,
        env: Any,
        policy: Any = None,
        n_steps: int = 10_000,
        seed: int | None = 0,
        *,
        deterministic: bool = False,
        progress_bar: bool = False,
    ) -> Dataset:
        """Run `policy` (None for random actions, an SB3 model, or observation -> action) for `n_steps`.

        `env` is an env, its id, a Gymnasium vector env or an SB3 VecEnv. `deterministic` goes to a model.
        """
        return cls._of(collect.roll_out(as_env(env), policy, n_steps, seed, deterministic, progress_bar))

    @classmethod
    def uniform(cls, env: Any, n_steps: int = 100_000, seed: int | None = 0) -> Dataset:
        """Independent transitions from uniformly drawn states and actions of a tabular env."""
        return cls._of(collect.sample_uniformly(as_env(env), n_steps, seed))

    @classmethod
    def load(
        cls,
        path_or_minari_id: str | os.PathLike[str],
        env: Any = None,
        columns: ColumnMap | None = None,
        *,
        one_step: bool = False,
        ends: str | None = None,
        like: Schema | None = None,
    ) -> Dataset:
        """Read a file or a folder in any registered format, or a Minari dataset by its id.

        The other arguments are as in `from_frame`.
        """
        options = Options.of(columns, one_step, ends, env is not None, like)
        return cls._read(formats.read(path_or_minari_id, options), env, options, like)

    @classmethod
    def from_frame(
        cls,
        frame: Any,
        env: Any = None,
        columns: ColumnMap | None = None,
        *,
        one_step: bool = False,
        ends: str | None = None,
        like: Schema | None = None,
    ) -> Dataset:
        """Read a data frame or a dict of columns, with one row per step.

        `env` gives the spaces, and tells time-outs from terminations. Without one, `ends` may.
        `columns` names those without a conventional name: `{"observations": ["x", "v"], "episodes": "run"}`.
        With `one_step`, each row is a whole episode. `like` is the schema of a model or of another dataset.
        """
        options = Options.of(columns, one_step, ends, env is not None, like)
        return cls._read(formats.read_frame(frame, options), env, options, like)

    @classmethod
    def from_replay_buffer(cls, buffer: Any, env: Any = None) -> Dataset:
        """Copy a Stable-Baselines3 replay buffer, oldest step first, with actions in the env's units."""
        return cls._read(read_replay_buffer(buffer), env, Options(), None)

    @classmethod
    def _read(cls, fields: Fields, env: Any, options: Options, like: Schema | None) -> Dataset:
        # One dict passes through every stage, so that an array is freed as soon as it is replaced.
        usual_ends = fields.pop("usual_ends", None)
        if options.one_step:
            fields.update(terminations=True, truncations=None, ambiguity=None, initial_observations=None)
            fields.update(next_observations=fields["observations"], next_action_masks=None)
        if like is not None and fields.get("schema"):
            translation.translate(fields, like)
        if env is not None or (fields.get("ambiguity") and (options.ends or usual_ends)):
            validate(fields)
            if ends := options.ends or (env is None and usual_ends):
                episodes.settle_without_env(fields, ends)
        if env is not None:
            fit_to_env(fields, env, {}, ())
        return cls._of(fields)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every field to an npz file. An old file is replaced only by a complete new one."""
        formats.write(path, self._fields)

    def save_minari(self, dataset_id: str) -> Path:
        """Write a new local Minari dataset, such as `cartpole/expert-v0`, and return its folder."""
        if self.actions is None:
            raise ValueError("A Minari dataset needs actions, and this one has none.")
        return formats.minari.write(dataset_id, self.for_env())

    def __len__(self) -> int:
        return len(self._flags[0])

    def __repr__(self) -> str:
        shape = f"in {self.n_episodes:,} episodes" if self.n_episodes else "not in episodes"
        return f"Dataset({len(self):,} steps, {shape})"

    @property
    def terminations(self) -> np.ndarray:
        """Whether each step ended its episode for good. An error while the data is `ambiguous`."""
        return self._settled_flags()[0]

    @property
    def truncations(self) -> np.ndarray:
        """Whether each step's episode was cut short there. An error while the data is `ambiguous`."""
        return self._settled_flags()[1]

    @property
    def ambiguous(self) -> bool:
        """Whether an env is still needed to tell time-outs from terminations."""
        return episodes.is_ambiguous(self._fields)

    @property
    def inferred_spaces(self) -> frozenset[str]:
        """Which of `observation_space` and `action_space` nobody stated, so that they follow the data."""
        return inference.inferred_names(self._fields)

    def spaces(self) -> tuple[Space, Space]:
        """The observation and action spaces, inferred where they are not set."""
        return inference.own_space(self._fields, SPACES[0]), inference.own_space(self._fields, SPACES[1])

    def for_env(
        self,
        env: Any = None,
        observation_space: Space | None = None,
        action_space: Space | None = None,
        *,
        inferred: Collection[str] = (),
    ) -> Dataset:
        """This data with both spaces set and checked, and time-outs settled. It shares these arrays.

        Each space is the first of: the argument, the env's, the dataset's own, one inferred from the data.
        `inferred` names the arguments that were themselves inferred, from another log: those refuse no row.
        """
        fields = dict(self._fields)
        fit_to_env(fields, env, dict(zip(SPACES, (observation_space, action_space), strict=True)), inferred)
        return self._of(fields)

    def like(self, schema: Schema | None) -> Dataset:
        """This table with the columns, categories and action labels of another's `schema`."""
        if schema is None or self.schema is None:
            return self
        fields = dict(self._fields)
        translation.translate(fields, schema)
        return self._of(fields)

    def for_model(self, model: Any, env: Any = None) -> Dataset:
        """`for_env` with the spaces of a model or policy, and in its schema's labels, where it has those."""
        self = self.like(getattr(model, "schema", None))
        spaces = [getattr(model, name, None) for name in SPACES]
        return self.for_env(env, *spaces, inferred=getattr(model, "inferred_spaces", ()))

    @cached_property
    def episode_ends(self) -> np.ndarray:
        """The last row of each episode, an unfinished one included. Empty for independent transitions."""
        return episodes.find_ends(self._fields)

    @property
    def n_episodes(self) -> int:
        return len(self.episode_ends)

    def episode_lengths(self) -> np.ndarray:
        return np.diff(self.episode_ends, prepend=-1)

    def episode_returns(self) -> np.ndarray:
        """Each episode's undiscounted sum of rewards, those of dropped rows included."""
        if self.rewards is None:
            raise ValueError("This dataset has no rewards.")
        rewards = self.rewards + self._fields.get("dropped_rewards", 0)
        return np.add.reduceat(rewards, episodes.first_rows(self.episode_ends), dtype=np.float64)

    def start_observations(self) -> Field:
        """`initial_observations`, else each episode's first observation, else None."""
        if self.initial_observations is not None or not self.n_episodes:
            return self.initial_observations
        return take(self.observations, episodes.first_rows(self.episode_ends))

    def episodes(self, which: Any) -> Dataset:
        """The episodes that an index, a slice, a list of indices or a mask picks."""
        if not self.n_episodes:
            raise ValueError("This dataset has no episodes: its rows are independent transitions.")
        starts = np.atleast_1d(episodes.first_rows(self.episode_ends)[which])
        lengths = np.atleast_1d(self.episode_lengths()[which])
        fields = self._take(episodes.spans(starts, lengths))
        episodes.close(fields, np.cumsum(lengths)[:-1] - 1)
        return self._of(fields)

    def split(self, fraction: float = 0.9, seed: int | None = 0) -> tuple[Dataset, Dataset]:
        """A random `fraction` of the episodes, or of independent transitions, and the rest."""
        fraction = check_number("fraction", fraction, 0, 1, open_low=True)
        count = self.n_episodes or len(self)
        if count < 2:
            raise ValueError("A dataset of one episode cannot be split.")
        chosen = np.random.default_rng(seed).permutation(count) < np.clip(
            round(fraction * count), 1, count - 1
        )
        # Spaces come from all the rows, so that what is learned from one part fits the other.
        fields = dict(self._fields)
        inference.settle_spaces(fields, {}, ())
        whole = self._of(fields)
        if self.n_episodes:
            return whole.episodes(chosen), whole.episodes(~chosen)
        return self._of(whole._take(chosen)), self._of(whole._take(~chosen))

    @classmethod
    def concatenate(cls, datasets: Iterable[Dataset]) -> Dataset:
        """The rows of `datasets` in turn. No episode runs on from one into the next."""
        parts = list(datasets)
        if not parts:
            raise ValueError("There are no datasets to concatenate.")
        if any(part.ambiguous for part in parts):
            raise ValueError(AMBIGUOUS)
        return cls._of(join_logs([dict(part._fields) for part in parts], cls._of))

    def _take(self, rows: np.ndarray) -> Fields:
        return {name: take(value, rows) if name in PER_ROW else value for name, value in self._fields.items()}

    @cached_property
    def _flags(self) -> tuple[np.ndarray, np.ndarray]:
        return episodes.flags(self._fields)

    def _settled_flags(self) -> tuple[np.ndarray, np.ndarray]:
        if self.ambiguous:
            raise ValueError(describe_ambiguity(self._fields))
        return self._flags
