"""What happens between a run's timesteps: metrics, evaluations, checkpoints and stopping."""

import shutil
import signal
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from dualrl_plugins.evaluation.episodes import evaluate
from dualrl_plugins.runs.config import RunConfig
from dualrl_plugins.runs.folder import CPU, WALL, Row, RunFolder
from dualrl_plugins.tracking.base import save_model

EVALUATION_SEED = 1_000_000  # apart from the seeds that training uses
RETRY_SECONDS = 5.0


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def can_resume(agent: Any) -> bool:
    """Stable-Baselines3's own files hold pickles, which are never loaded."""
    return type(agent).save is not BaseAlgorithm.save


class Supervisor(BaseCallback):
    """A step's row is written before its checkpoint, so a resumed run neither skips nor repeats one."""

    model: Any

    def __init__(
        self, config: RunConfig, eval_env: gym.Env | None, folder: RunFolder | None, last: Row
    ) -> None:
        super().__init__()
        self.config, self.eval_env, self.folder, self.row = config, eval_env, folder, last
        self.resumed_at = last.get("step", 0)
        self.stop_signal: int | None = None
        self._saved_at: int | None = None
        self._spent = last.get(WALL, 0.0), last.get(CPU, 0.0)

    def record(self, metrics: dict[str, float], step: int) -> None:
        self.row = {"step": step, **metrics}
        if self.folder is not None:
            self.folder.append(self.row)

    def _on_training_start(self) -> None:
        self._plan()
        self._next_checkpoint = time.monotonic() + self.config.checkpoint_seconds
        self.start_clocks()

    def _on_training_end(self) -> None:
        self.stop_clocks()
        self._saved_at = None  # an agent may do more after its last timestep

    def start_clocks(self) -> None:
        self._started = time.perf_counter(), time.process_time()

    def stop_clocks(self, share: float = 1.0) -> None:
        wall, cpu = time.perf_counter() - self._started[0], time.process_time() - self._started[1]
        self._spent = self._spent[0] + share * wall, self._spent[1] + share * cpu

    def _plan(self) -> None:
        step = self.model.num_timesteps
        log_every, eval_every = self.config.log_every or 1, self.config.eval_every
        self._next_eval = (step // eval_every + 1) * eval_every if eval_every else float("inf")
        self.next_row = min((step // log_every + 1) * log_every, self._next_eval)

    def _on_step(self) -> bool:
        due = self.num_timesteps >= self.next_row or time.monotonic() >= self._next_checkpoint
        if (due or self.stop_signal) and self.num_timesteps < self.config.timesteps:
            self.stop_clocks()  # what follows is not learning
            self.attend()
            if self.stop_signal:
                self.stop(self.stop_signal)
            self.start_clocks()
        return True

    def attend(self) -> None:
        """Write the row and the checkpoint, if they are due."""
        step = self.model.num_timesteps
        if step >= self.next_row:
            self.dump(self.config.eval_episodes if step >= self._next_eval else 0)
            self._plan()
        if time.monotonic() >= self._next_checkpoint:
            if self.folder is not None and can_resume(self.model):
                self.checkpoint(self.folder)
            self._next_checkpoint = time.monotonic() + self.config.checkpoint_seconds

    def stop(self, signal_number: int) -> None:
        message = f"Stopped at timestep {self.model.num_timesteps:,}."
        if self.folder is not None:
            self.save(self.folder)
            message += " The model is saved." + " Add --resume to go on." * can_resume(self.model)
        raise Interrupted(message, signal_number)

    def dump(self, n_episodes: int) -> None:
        """Write a row of metrics, with an evaluation if `n_episodes` is above 0."""
        metrics = dict(zip((WALL, CPU), self._spent, strict=True))
        if n_episodes and self.eval_env is not None:
            seed = EVALUATION_SEED + self.config.seed
            metrics |= evaluate(self.model, self.eval_env, n_episodes, seed=seed).metrics()
        for name, value in metrics.items():
            self.model.logger.record(name, value)
        self.model.dump_logs()

    def _write(self, path: Path) -> None:
        online = can_resume(self.model) and getattr(self.model, "online", False)
        save_model(self.model, path, include=["replay_buffer"] if online else None)

    def _store(self, folder: RunFolder) -> None:
        folder.flush()
        if self._saved_at != self.model.num_timesteps:
            self._write(folder.model)
            self._saved_at = self.model.num_timesteps

    def checkpoint(self, folder: RunFolder) -> None:
        try:
            self._store(folder)
        except OSError as error:
            warnings.warn(
                f"No checkpoint could be written ({error.strerror}). The run goes on.", stacklevel=1
            )

    def save(self, folder: RunFolder, result: Row | None = None) -> None:
        """Write the whole run, if need be to the temporary directory, or else wait until there is room."""
        while True:
            try:
                self._store(folder)
                if result is not None:
                    folder.write_result(result)
                return
            except OSError as error:
                problem = f"The run could not be written to {folder.path} ({error.strerror})."
            if rescued := self._rescue(folder, result):
                raise OSError(
                    f"{problem} It is safe at {rescued}: make room, move it to {folder.model}, and --resume."
                )
            warnings.warn(f"{problem} Make room: the run waits, and saves once it can.", stacklevel=1)
            time.sleep(RETRY_SECONDS)

    def _rescue(self, folder: RunFolder, result: Row | None) -> Path | None:
        with suppress(OSError), ExitStack() as unless_saved:
            file = Path(tempfile.mkdtemp(prefix="dualrl-"), folder.model.name)
            unless_saved.callback(shutil.rmtree, file.parent)
            self._write(file)
            folder.pack_into(file, result)
            unless_saved.pop_all()
            return file
        return None

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """SIGINT and SIGTERM stop the run between two timesteps. A second Ctrl-C stops it at once."""

        def request_stop(number: int, _frame: Any) -> None:
            if self.stop_signal == number == signal.SIGINT:
                raise KeyboardInterrupt
            self.stop_signal = number

        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
        previous = {number: signal.signal(number, request_stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
