"""Runs a sweep and reports on it."""

import importlib
import os
import warnings
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

import psutil

from dualrl_plugins.core.checks import check_count
from dualrl_plugins.core.progress import ProgressBar
from dualrl_plugins.runs.folder import RunFolder, write_text
from dualrl_plugins.runs.settings import Source, read_settings
from dualrl_plugins.sweeps import executors
from dualrl_plugins.sweeps.grid import Job, expand
from dualrl_plugins.sweeps.results import Results, Run
from dualrl_plugins.sweeps.worker import Failure


def sweep(
    config: Source,
    out: str | os.PathLike[str] | None = None,
    *,
    workers: int | None = None,
    threads: int = 1,
    scheduler: str | None = None,
    stack: bool = True,
    metrics: Sequence[str] | None = None,
    report: bool = True,
    progress_bar: bool = False,
) -> Results:
    """Run all that a mapping or a TOML file describes. Finished runs are skipped, and others resumed.

    Args:
        out: the folder for the runs, in place of the config's.
        workers: how many local processes to use. By default they fill the cores. 0 uses this process.
        threads: how many each run may use.
        scheduler: the address of a Dask scheduler, whose workers must see `out` and the data.
        stack: whether like offline runs share one batch where that is faster.
        metrics: what to compare, in place of the config's.
        report: whether to write the table and the curves into `out`.
    """
    settings, threads = read_settings(config), check_count("threads", threads)
    if workers is not None and scheduler is not None:
        raise ValueError("workers counts local processes. With a scheduler, the cluster's workers are used.")
    workers = (
        max(usable_cores() // threads, 1) if workers is None else check_count("workers", workers, least=0)
    )
    own_out, own_metrics = settings.pop("out", None), settings.pop("metrics", [])
    out, metrics = out or own_out, metrics or own_metrics
    if not isinstance(metrics, list | tuple) or not all(isinstance(name, str) for name in metrics):
        raise ValueError(f"metrics must be a list of names, not {metrics!r}.")
    if not isinstance(out, str | os.PathLike):
        raise ValueError("A sweep needs a folder for its runs: give --out, or `out` in its config.")
    out = Path(out).expanduser().absolute()
    jobs = expand(settings, out)
    runs = {job.settings["out"]: job.settings for job in jobs}
    pending = [run for folder, run in runs.items() if not RunFolder(folder).result.exists()]
    if scheduler is not None:
        endings = executors.on_cluster(pending, threads, stack, scheduler)
    elif workers:
        endings = executors.on_this_machine(pending, threads, stack, workers)
    else:
        endings = executors.in_this_process(pending, threads, stack)
    done, failures = len(runs) - len(pending), {}
    with closing(endings):
        for folder, failure in ProgressBar(
            endings, total=len(runs), initial=done, unit="run", disable=not progress_bar
        ):
            failures[folder] = failure
            if report:
                importlib.import_module("matplotlib.figure")  # while the other runs go on

    results = Results([_ended_run(job, failures.get(job.settings["out"])) for job in jobs], metrics)
    if report:
        try:
            _report(results, out)
        except OSError as error:  # the runs' own errors may say where a full disk sent their models
            warnings.warn(f"The report could not be written: {error}", stacklevel=2)
    return results


def _ended_run(job: Job, failure: Failure) -> Run:
    folder, error = RunFolder(job.settings["out"]), None
    try:
        result = folder.read_result()
    except ValueError as damage:
        result, failure = None, {"error": str(damage)}
    if result is None:
        failure = failure or {"error": f"Its worker and this machine do not share {folder.path}."}
        error = failure["error"]
        with suppress(OSError):
            write_text(folder.path / "error.txt", failure.get("traceback", error))
    else:
        (folder.path / "error.txt").unlink(missing_ok=True)
    return Run(job.task, job.method, job.settings["seed"], folder, result, error)


def _report(results: Results, out: Path) -> None:
    from dualrl_plugins.plots.style import file_stem, save_figure

    write_text(out / "summary.md", results.table() + "\n")
    for metric in results.shown or results.metrics()[:1]:
        try:
            save_figure(results.figure(metric), out / f"{file_stem(metric)}.png")
        except ValueError as error:
            warnings.warn(str(error), stacklevel=3)


def usable_cores() -> int:
    """The cores that this process may run on, which under Slurm or `taskset` are not all of them."""
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
