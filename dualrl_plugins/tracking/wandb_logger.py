"""Tracking with Weights & Biases."""

import atexit
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, ClassVar

import wandb
from wandb.util import make_artifact_name_safe

from dualrl_plugins.tracking.base import Logger, TrackingWarning

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STEP = "global_step"  # wandb drops rows whose own step goes backwards, as it does in a second `learn`
# By default wandb uploads the command line, paths, the console, the host's name, the git remote and code.
PRIVATE = {
    "console": "off",
    "x_disable_meta": True,
    "host": "",
    "disable_git": True,
    "save_code": False,
    "disable_job_creation": True,
}


class WandbLogger(Logger):
    """Logs the config, the metrics, value maps and the model. Keyword arguments go to `wandb.init`.

    A run that is already active is used, and left open. Where wandb cannot be reached within
    `timeout` seconds, the run is recorded offline, for `wandb sync` to upload later.
    """

    _owner: ClassVar[WandbLogger | None] = None  # of the active run

    def __init__(self, project: str | None = None, *, timeout: float = 30.0, **arguments: Any) -> None:
        super().__init__()
        self.timeout, self.arguments = timeout, {"project": project, **arguments}
        self.run: Any = None

    def start(self, config: dict[str, Any]) -> None:
        if (owner := WandbLogger._owner) is not None and owner._crashed():
            owner.abandon()
        if wandb.run is None:
            self.run, WandbLogger._owner = self._init(), self
            self._learning = next(
                (frame for frame in _frames() if frame.f_locals.get("self") is self.model), None
            )
            atexit.register(self.abandon)
        else:
            self.run = wandb.run
        # What the user or a sweep has set stays as it is.
        self.run.config.setdefaults(config)
        self.run.define_metric(STEP, hidden=True)
        self._defined = {STEP}

    def _crashed(self) -> bool:
        """Whether the `learn` that started this run is gone, though it never said so."""
        return self._learning is not None and not any(
            self._learning in _frames(top) for top in sys._current_frames().values()
        )

    def _init(self) -> Any:
        # The last upload holds the model, so it gets longer. What it leaves stays on disk.
        timeouts = {"init_timeout": self.timeout, "finish_timeout": 4 * self.timeout}
        given = self.arguments.get("settings") or {}
        if isinstance(given, wandb.Settings):
            given = {name: getattr(given, name) for name in given.model_fields_set}
        arguments: dict[str, Any] = self.arguments | {"settings": PRIVATE | timeouts | given}
        if self.run is not None and self.model.num_timesteps:  # `learn` goes on where it stopped
            arguments |= {"id": self.run.id, "resume": "allow"}
        try:
            return wandb.init(**arguments)
        except wandb.Error as error:
            arguments["mode"] = "offline"
            run = wandb.init(**arguments)
            message = f"wandb did not start ({error}), so the run is recorded offline. "
            warnings.warn(f"{message}To upload it: wandb sync {Path(run.dir).parent}", TrackingWarning, 2)
            return run

    def log(self, metrics: dict[str, Any], step: int) -> None:
        for name in metrics.keys() - self._defined:  # one by one: a user's own metrics keep their axis
            self.run.define_metric(name, step_metric=STEP)
            self._defined.add(name)
        self.run.log(metrics | {STEP: step})

    def log_figure(self, name: str, figure: Figure, step: int) -> None:
        key = f"figures/{name}"
        with tempfile.TemporaryDirectory() as folder:
            figure.savefig(png := Path(folder, "figure.png"))
            # `log` would do the same with the image itself, but only after importing pandas to look at it.
            image = wandb.Image(png)
            image.bind_to_run(self.run, key, step)
            self.run.log({key: image.to_json(self.run), STEP: step})

    def log_model(self, path: Path) -> None:
        artifact = wandb.Artifact(make_artifact_name_safe(f"model-{self.run.id}"), type="model")
        artifact.add_file(str(path))
        self.run.log_artifact(artifact)

    def close(self) -> None:
        if WandbLogger._owner is self:
            WandbLogger._owner = self._learning = None
            atexit.unregister(self.abandon)
            self.run.finish(exit_code=int(self.error is not None))


def _frames(top: FrameType | None = None) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(top or sys._getframe())]
