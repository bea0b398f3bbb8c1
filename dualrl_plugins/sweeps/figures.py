"""The figures of run folders."""

import os
from collections.abc import Iterator, Sequence

from matplotlib.figure import Figure

from dualrl_plugins.core import archive
from dualrl_plugins.plots.agents import agent_figures
from dualrl_plugins.plots.style import file_stem
from dualrl_plugins.runs.saved import home_env, load_model
from dualrl_plugins.sweeps.results import USUAL_METRICS, Results


def run_figures(
    paths: Sequence[str | os.PathLike[str]], metrics: Sequence[str], x: str
) -> Iterator[tuple[str, Figure]]:
    """Learning curves of all runs in and below `paths`, then the figures of each group's first model."""
    results = Results.read(*paths)
    logged = results.metrics()
    training = [name for name in logged if name.startswith("train/")]
    for metric in metrics or [name for name in USUAL_METRICS if name in logged] or training:
        yield file_stem(metric), results.figure(metric, x)
    groups = results.groups()
    for (task, method), (run, *_) in groups.items():
        if archive.is_model(run.folder.model):
            model = load_model(run.folder.model)
            try:
                env = home_env(run.folder.path, model)
            except ValueError:  # what was learned can still be drawn
                env = None
            for name, figure in agent_figures(model, env).items():
                if len(groups) > 1:
                    figure.suptitle(f"{task}: {method}", parse_math=False)
                yield file_stem(f"{name} {task} {method}" if len(groups) > 1 else name), figure
