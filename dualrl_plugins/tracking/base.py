"""The interface of an experiment tracker."""

import sys
import tempfile
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter

from dualrl_plugins.core.sharing import split_arguments

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class TrackingWarning(UserWarning):
    """A tracker failed. Learning goes on without it."""


class Logger(BaseCallback):
    """Records a run of any Stable-Baselines3 algorithm: pass it as `learn(callback=...)`.

    A subclass writes `log`, and as many of the other four methods as it needs. An error in one of
    them is a warning, and never stops learning.
    """

    error: BaseException | None = None
    """For `close`: what ended the run, if it did not finish."""
    _earlier_error: BaseException | None = None
    _outputs: list[KVWriter] | None = None  # those of the model, while this is among them

    def start(self, config: dict[str, Any]) -> None:
        """Begin a run with these settings. `self.model` is the agent."""

    @abstractmethod
    def log(self, metrics: dict[str, float], step: int) -> None:
        """Record one row of metrics."""

    def log_figure(self, name: str, figure: Figure, step: int) -> None:
        """Record a picture of what was learned. None is drawn unless this is overridden."""

    def log_model(self, path: Path) -> None:
        """Record the learned model, from a file that is deleted afterwards."""

    def close(self) -> None:
        """End the run."""

    def attach(
        self, model: BaseAlgorithm, config: dict[str, Any] | None = None, logged_until: int = -1
    ) -> None:
        """Call `start`, then `log` for every row that `model` dumps after the step `logged_until`."""
        self.abandon()
        self.model, self._logged_until, self.error = model, logged_until, None
        self._failed: set[str] = set()
        self._writer = MetricsWriter(self._write)
        with self._surviving("start"):
            self.start(config_of(model) | (config or {}))
            self._outputs = model.logger.output_formats
            self._outputs.append(self._writer)

    def abandon(self) -> None:
        """End a run that is still open. Stable-Baselines3 tells no callback of a crash."""
        self.detach(results=False, error=RuntimeError("Learning stopped before its end."))

    def detach(self, results: bool = True, error: BaseException | None = None) -> None:
        """Record the figures and the model if `results`, then `close`. A second call does nothing."""
        if self._outputs is None:
            return
        self._outputs.remove(self._writer)
        self._outputs, self.error = None, error
        if results and type(self).log_figure is not Logger.log_figure:
            with self._surviving("log_figure"):
                from dualrl_plugins.plots.agents import agent_figures

                for name, figure in agent_figures(self.model).items():
                    self.log_figure(name, figure, self.model.num_timesteps)
        if results and type(self).log_model is not Logger.log_model:
            with self._surviving("log_model"), tempfile.TemporaryDirectory() as folder:
                save_model(self.model, path := Path(folder, "model.zip"))
                self.log_model(path)
        with self._surviving("close"):
            self.close()

    def _write(self, metrics: dict[str, float], step: int) -> None:
        if step > self._logged_until:
            with self._surviving("log"):
                self.log(metrics, step)

    @contextmanager
    def _surviving(self, method: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if method not in self._failed:
                self._failed.add(method)
                message = f"{type(self).__name__}.{method} failed, and learning goes on: {error!r}"
                warnings.warn(message, TrackingWarning, stacklevel=3)

    def _on_training_start(self) -> None:
        self._earlier_error = sys.exception()  # `learn` may be called from an `except` block
        self.attach(self.model)

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        if self._outputs is not None:
            self.detach(error=None if sys.exception() is self._earlier_error else sys.exception())


class MetricsWriter(KVWriter):
    """Hands the numbers in each row of a Stable-Baselines3 logger to a function."""

    def __init__(self, receive: Callable[[dict[str, float], int], None]) -> None:
        self._receive = receive

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, Any], step: int = 0) -> None:
        numbers = {
            key: np.asarray(value).item() for key, value in key_values.items() if isinstance(value, Real)
        }
        if numbers:
            self._receive(numbers, int(step))

    def close(self) -> None:
        pass


def config_of(model: BaseAlgorithm) -> dict[str, Any]:
    """An agent's `config`, or the public numbers and flags of an algorithm that has none."""
    if hasattr(model, "config"):
        return model.config
    plain = {name: value for name, value in vars(model).items() if isinstance(value, str | int | float)}
    shared, _ = split_arguments({name: plain[name] for name in plain if name[0] != "_"})
    return {"agent": type(model).__name__} | shared


def save_model(model: BaseAlgorithm, path: Path, **options: Any) -> None:
    """Stable-Baselines3 would put the path of its logs into the file."""
    model.save(path, exclude=["tensorboard_log"], **options)
