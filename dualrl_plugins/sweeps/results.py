"""What a set of runs came to."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from dualrl_plugins.evaluation.statistics import estimate
from dualrl_plugins.runs.folder import CPU, WALL, Row, RunFolder, find_runs
from dualrl_plugins.runs.labels import label_runs

if TYPE_CHECKING:
    from matplotlib.figure import Figure

USUAL_METRICS = ("eval/mean_reward", "rollout/regret", "rollout/ep_rew_mean")


@dataclass(frozen=True)
class Run:
    task: str
    method: str
    seed: int
    folder: RunFolder
    result: Row | None
    """The last row of metrics. None unless the run finished."""
    error: str | None = None

    def curve(self, metric: str, x: str = "step") -> np.ndarray:
        """The values of `x` and of `metric` in the rows that have it, shape (2, rows)."""
        rows = [(row[x], row[metric]) for row in self.folder.read_metrics() if metric in row and x in row]
        return np.array(rows, float).reshape(-1, 2).T


@dataclass(frozen=True)
class Results:
    runs: list[Run]
    shown: Sequence[str] = ()
    """The metrics that `table` and `figure` show unless told otherwise."""

    @classmethod
    def read(cls, *paths: str | os.PathLike[str]) -> Self:
        """The runs in and below `paths`. Those that differ only in their seed form a group."""
        folders = list({run.path.resolve(): run for path in paths for run in find_runs(path)}.values())
        configs = [folder.read_config() for folder in folders]
        return cls(
            [
                Run(task, method, config["seed"], folder, folder.read_result())
                for folder, config, (task, method) in zip(folders, configs, label_runs(configs), strict=True)
            ]
        )

    @property
    def failures(self) -> list[Run]:
        return [run for run in self.runs if run.error is not None]

    def groups(self) -> dict[tuple[str, str], list[Run]]:
        """The runs of each task and method."""
        groups = defaultdict(list)
        for run in self.runs:
            groups[run.task, run.method].append(run)
        return dict(groups)

    def scores(self, metric: str) -> dict[tuple[str, str], np.ndarray]:
        """For each task and method, the metric's last value in each finished run."""
        return {
            group: np.array([run.result[metric] for run in runs if run.result and metric in run.result])
            for group, runs in self.groups().items()
        }

    def metrics(self) -> list[str]:
        """The names of all that was logged, the most telling first."""
        names = {name for run in self.runs for row in run.folder.read_metrics() for name in row} - {"step"}
        rest = sorted(names - {*USUAL_METRICS}, key=lambda name: (not name.startswith("train/"), name))
        return [name for name in USUAL_METRICS if name in names] + rest

    def table(self, *metrics: str) -> str:
        """Markdown: each metric's interquartile mean over seeds, with its 95% bootstrap interval."""
        names = [*(metrics or self.shown or self.metrics()[:1]), WALL, CPU]
        columns = [self.scores(name) for name in names]
        rows = [["Task", "Method", "Runs", *names[:-2], "Seconds", "CPU seconds"]]
        for group, runs in self.groups().items():
            finished = sum(run.result is not None for run in runs)
            count = str(finished) if finished == len(runs) else f"{finished} of {len(runs)}"
            cells = [
                _cell(column[group], interval=name not in (WALL, CPU))
                for name, column in zip(names, columns, strict=True)
            ]
            rows.append([*map(_escaped, group), count, *cells])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        return "\n".join(f"| {' | '.join(map(str.ljust, row, widths, strict=False))} |" for row in rows)

    def figure(self, metric: str | None = None, x: str = "step") -> Figure:
        """Learning curves: a panel for each task, and a line with its band for each method."""
        from dualrl_plugins.plots.curves import curves_figure

        known = self.metrics()
        metric = metric or next(iter(self.shown or known), "anything")
        for name in (metric, x):
            if name not in (*known, "step"):
                raise ValueError(f"No run logged {name}. Logged: {', '.join(known) or 'nothing'}.")
        panels: dict[str, dict[str, list[np.ndarray]]] = defaultdict(dict)
        for (task, method), runs in self.groups().items():
            chosen = [run for run in runs if run.result] or runs  # a run cut short would bend the curve
            panels[task][method] = [curve for run in chosen if (curve := run.curve(metric, x)).size]
        return curves_figure(panels, "timesteps" if x == "step" else x, metric)


def _cell(scores: np.ndarray, interval: bool) -> str:
    if not len(scores):
        return ""
    middle, low, high = map(_number, estimate(scores))
    return f"{middle} [{low}, {high}]" if interval and len(scores) > 1 else middle


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _escaped(text: str) -> str:
    return re.sub(r"[\\|<*`]|\](?=\()", r"\\\g<0>", " ".join(text.split()))
