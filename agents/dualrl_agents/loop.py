"""The one learning loop, offline and online, behind Stable-Baselines3's `learn`."""

import sys
import time
from collections import deque
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    ProgressBarCallback,
    StopTrainingOnMaxEpisodes,
)
from stable_baselines3.common.logger import HumanOutputFormat, Logger
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import configure_logger
from stable_baselines3.common.vec_env import VecEnv

from dualrl_agents import environments, masks
from dualrl_agents.history import History
from dualrl_plugins.core.checks import check_count
from dualrl_plugins.core.spaces import agree
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.data.masks import allow, draw
from dualrl_plugins.data.replay import Replay, Transitions, map_leaves
from dualrl_plugins.data.schema import Schema


class LearningLoop(BaseAlgorithm):
    """Steps the env, calls the hooks and the callbacks, and logs. `Agent` builds what it works on."""

    policy: Any
    env: VecEnv
    has_env: bool
    dataset: Dataset | None
    replay: Replay
    rng: np.random.Generator
    history: History | None
    inferred_spaces: frozenset[str]
    schema: Schema | None  # of the table that it learned from
    masked: bool  # whether it has learned with action masks
    use_masking: bool
    _online: bool | None
    _last_masks: np.ndarray | None = None  # what each env allows now, if it says

    # Hooks for subclasses

    def _train(self) -> bool | None:
        """Do one timestep's learning. Offline, return True once more would change nothing."""
        raise NotImplementedError

    def _explore(self, observations: Any) -> np.ndarray:
        """The actions to take while learning online. One that `_last_masks` bars is replaced at random."""
        return self.policy.act(observations, self.rng, self._last_masks)

    def _observe(self, transitions: Transitions) -> None:
        """Take in one step of each env, as NumPy arrays."""
        self.replay.add(transitions)

    def _observe_starts(self, observations: Any) -> None:
        """Take in the first observations of new episodes."""

    def _plan_run(self, end: int) -> None:
        """Lay out schedules up to the timestep `end`. Resuming a run does not call this again."""
        self._total_timesteps = end

    def _finish(self) -> None:
        """Do what is left before `learn` returns."""

    def _metrics(self) -> dict[str, float]:
        """What to log now."""
        return {}

    # What subclasses may call

    def random_actions(self) -> np.ndarray:
        """A uniform draw for each env, among the actions that it allows now."""
        space: Any = self.action_space
        if self._last_masks is not None:
            return draw(space, self._last_masks, self.rng)
        shape = self.n_envs, *space.shape
        if isinstance(space, spaces.Box):
            return self.rng.uniform(space.low, space.high, shape).astype(space.dtype)
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return (self.rng.integers(sizes, size=shape) + space.start).astype(space.dtype)

    def _as_seen(self, dataset: Dataset) -> Dataset:
        """`dataset` as the policy sees it: in the agent's spaces, with its history, and masks if used."""
        shown, env = self.observation_space, self.env if self.has_env else None
        if self.history:
            shown, dataset = self.history.observed.space, getattr(dataset, "source", dataset)
        dataset = dataset.like(self.schema).for_env(
            env, shown, self.action_space, inferred=self.inferred_spaces
        )
        if not self.use_masking:
            dataset = Dataset._of(dataset._fields | {"action_masks": None, "next_action_masks": None})
        return self.history.widen_dataset(dataset) if self.history else dataset

    # Learning

    @property
    def online(self) -> bool:
        """Whether `learn` steps the env. Set it to go on online after learning offline."""
        return self.dataset is None if self._online is None else self._online

    @online.setter
    def online(self, online: bool) -> None:
        self._online = online

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1000,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Learn for `total_timesteps`, and log every `log_interval` of them.

        With `reset_num_timesteps=False`, an interrupted run goes on along the schedule it had planned.
        """
        online, unwatched = self.online, callback is None and not progress_bar
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name or type(self).__name__, progress_bar
        )
        interval = sys.maxsize if log_interval is None else check_count("log_interval", log_interval)
        logged_at, finished = self.num_timesteps, False
        # Offline these stand as they are, for callbacks that look for the ends of episodes.
        no_step = {"dones": np.zeros(self.n_envs, bool), "infos": [{} for _ in range(self.n_envs)]}
        callback.on_training_start(locals() | no_step, globals())
        try:
            callback.on_rollout_start()
            while self.num_timesteps < total_timesteps:
                self._current_progress_remaining = 1 - self.num_timesteps / self._total_timesteps
                if online:
                    self._step_env(None if unwatched else callback)
                    self._train()
                else:
                    finished = finished or bool(self._train())
                    self.num_timesteps = total_timesteps if finished and unwatched else self.num_timesteps + 1
                if not (unwatched or callback.on_step()):
                    break
                if (
                    self.num_timesteps // interval > logged_at // interval
                    and self.num_timesteps < total_timesteps
                ):
                    self._log_rollout(callback)
                    callback.on_rollout_start()
                    logged_at = self.num_timesteps
            self._finish()
            if log_interval is not None:
                self._log_rollout(callback)
        except BaseException:
            self._last_obs = None  # the env may have stopped halfway through a step
            raise
        finally:
            callback.on_training_end()
        return self

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        total_timesteps = check_count("total_timesteps", total_timesteps, least=0)
        if self.online and not self.has_env:
            raise ValueError(
                "There is nothing to learn from online. Pass env=, or dataset= to learn offline."
            )
        if not self.online and self.dataset is None:
            raise ValueError("Learning offline needs a dataset. Pass dataset=.")
        if reset_num_timesteps:
            self.num_timesteps = self._episode_num = self._total_timesteps = 0
        if reset_num_timesteps or self.ep_info_buffer is None:
            self.ep_info_buffer = deque(maxlen=self._stats_window_size)
            self.ep_success_buffer = deque(maxlen=self._stats_window_size)
        total_timesteps += self.num_timesteps
        if total_timesteps > self._total_timesteps:
            self._plan_run(total_timesteps)
        self.start_time, self._num_timesteps_at_start = time.time_ns(), self.num_timesteps
        if self.online and (reset_num_timesteps or self._last_obs is None):
            self._reset_env()
        if not self._custom_logger:
            # Stable-Baselines3's default would leave a folder in the temporary directory.
            self._logger = (
                configure_logger(self.verbose, self.tensorboard_log, tb_log_name, reset_num_timesteps)
                if self.tensorboard_log
                else Logger(None, [HumanOutputFormat(sys.stdout)] if self.verbose else [])
            )
        callback = self._init_callback(callback)
        if not self.online and _counts_episodes(callback):
            raise ValueError(
                "Learning offline plays no episodes, so StopTrainingOnMaxEpisodes cannot stop it."
            )
        if progress_bar:
            callback = CallbackList([callback, _ProgressBar()])
            callback.init_callback(self)
        return total_timesteps, callback

    def _reset_env(self) -> None:
        if not agree(self.observation_space, self.env.observation_space, bounds=False):
            raise ValueError(
                f"The model has only its log's states, {self.observation_space}, so it cannot learn those of "
                f"{self.env.observation_space}. Build a new agent with both env= and dataset=."
            )
        starts = environments.check_observations(environments.stacked(self.env.reset()))
        self._last_masks = (
            masks.read(self.env, self.action_space)
            if self.use_masking and self.env.has_attr("action_masks")
            else None
        )
        starts = self.history.widen(starts) if self.history else starts
        self._observe_starts(starts)
        self._last_obs = starts

    def _step_env(self, callback: BaseCallback | None) -> None:
        actions, allowed = self._explore(self._last_obs), self._last_masks
        if allowed is not None and (barred := ~allow(self.action_space, allowed, actions)).any():
            actions = np.array(actions)
            actions[barred] = self.random_actions()[barred]
        transitions, new_obs, dones, infos = environments.step(self.env, self._last_obs, actions)
        if allowed is not None:
            self._last_masks = masks.read(self.env, self.action_space)
            transitions = masks.attach(transitions, allowed, self._last_masks, infos)
        if self.history:
            transitions, new_obs = self.history.follow(transitions, new_obs, dones)
        self._last_obs = new_obs
        self.num_timesteps += self.n_envs
        self._observe(transitions)
        if True in dones.tolist():
            self._episode_num += int(dones.sum())
            self._update_info_buffer(infos, dones)
            self._observe_starts(
                environments.check_observations(map_leaves(lambda leaf: leaf[dones], new_obs))
            )
        if callback is not None:
            step = {"actions": actions, "new_obs": new_obs, "rewards": transitions.rewards}
            callback.update_locals({**step, "dones": dones, "infos": infos})

    def _log_rollout(self, callback: BaseCallback) -> None:
        callback.on_rollout_end()
        self.dump_logs()

    def dump_logs(self) -> None:
        seconds = max((time.time_ns() - self.start_time) / 1e9, 1e-9)
        metrics = self._metrics() | {
            "time/fps": int((self.num_timesteps - self._num_timesteps_at_start) / seconds),
            "time/time_elapsed": seconds,
            "time/total_timesteps": self.num_timesteps,
        }
        if self.ep_info_buffer:
            metrics["time/episodes"] = self._episode_num
            metrics["rollout/ep_rew_mean"] = float(np.mean([info["r"] for info in self.ep_info_buffer]))
            metrics["rollout/ep_len_mean"] = float(np.mean([info["l"] for info in self.ep_info_buffer]))
        if self.ep_success_buffer:
            metrics["rollout/success_rate"] = float(np.mean(self.ep_success_buffer))
        for key, value in metrics.items():
            self.logger.record(key, value)
        self.logger.dump(self.num_timesteps)


def _counts_episodes(callback: Any) -> bool:
    inner = getattr(callback, "callbacks", None) or [getattr(callback, "callback", None)]
    return isinstance(callback, StopTrainingOnMaxEpisodes) or any(map(_counts_episodes, filter(None, inner)))


class _ProgressBar(ProgressBarCallback):
    """Counts timesteps, which offline are not steps of the envs."""

    def _on_step(self) -> bool:
        self.pbar.update(self.num_timesteps - self.model._num_timesteps_at_start - self.pbar.n)
        return True
