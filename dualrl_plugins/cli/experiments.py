"""The commands that make runs and report on them."""

import signal
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from dualrl_plugins.cli.data import Ends, OneStep
from dualrl_plugins.cli.options import Columns, Env, EnvArgs, Seed
from dualrl_plugins.cli.output import one_line, print_metrics, print_table, watched

Metrics = Annotated[
    list[str] | None, Option("--metric", metavar="NAME", help="What to show. May be repeated.")
]


def demo(
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the results.")] = Path("runs/demo"),
    seed: Seed = 0,
) -> None:
    """Fit a policy to a small log and report on it, and run the tabular experiments."""
    from dualrl_plugins.cli import demo, demo_log
    from dualrl_plugins.core.progress import ProgressBar

    out = out.expanduser()
    out.mkdir(parents=True, exist_ok=True)
    with ProgressBar(total=demo.N_STAGES, unit="run", leave=False, disable=not watched()) as bar:
        cars, chains = demo.mountain_car(out, seed, bar.update), demo.chains(out, seed, bar.update)
    print(
        f"Mountain car: the discounted return on the grid, and the mean of {demo.N_EPISODES} real episodes\n"
    )
    print_table(cars)
    print(f"\nN-chain: the interquartile mean of {demo.N_SEEDS} seeds, with its 95% interval\n")
    print_table(chains)
    print(f"\nWatering fields, from a log\n\n{demo_log.watering(out, seed)}")
    print(f"\nThe figures and report.html are in {out}")


def train(
    arguments: Annotated[
        list[str] | None, Argument(metavar="AGENT", help="A name from `dualrl plugins`, such as dual-v.")
    ] = None,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="A TOML file of settings. Flags override it.")
    ] = None,
    env: Env = None,
    env_args: EnvArgs = None,
    dataset: Annotated[
        str | None,
        Option(metavar="DATA", help="A file, a Minari id, uniform:N or random:N. Without one, learn online."),
    ] = None,
    columns: Columns = None,
    one_step: OneStep = False,
    ends: Ends = None,
    policy: Annotated[
        str | None, Option(metavar="NAME", help="By default, the one that suits the spaces.")
    ] = None,
    timesteps: Annotated[
        str | None, Option(metavar="N", help="Env steps, or updates offline.  [default: 20000]")
    ] = None,
    seed: Annotated[str | None, Option(metavar="N", help="The random seed.  [default: 0]")] = None,
    out: Annotated[
        str | None, Option(metavar="DIR", help="The folder for the model, config and metrics.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out.")] = False,
    wandb: Annotated[str | None, Option(metavar="PROJECT", help="Log to this wandb project.")] = None,
    loggers: Annotated[
        list[str] | None,
        Option("--logger", metavar="NAME", help="Log to a plugin's tracker. May be repeated."),
    ] = None,
) -> None:
    """Train an agent, online or from a dataset.

    Any other setting of the run or of the agent is a flag too: --eval-every 500, --alpha=0.01,
    --solver semi_gradient, --policy_kwargs.net_arch=[64,64].
    """
    from dualrl_plugins.runs import settings, training
    from dualrl_plugins.runs.supervisor import Interrupted

    flags, names = settings.parse_flags(arguments or [])
    if len(names) > 1:
        raise ValueError(f"Expected one agent, not {names}. Settings look like --key=value.")
    named = {
        "agent": names[0] if names else None,
        "env": env,
        "dataset": dataset,
        "policy": policy,
        "out": out,
        "timesteps": timesteps and settings.parse_value(timesteps),
        "seed": seed and settings.parse_value(seed),
        "env_args": settings.parse_pairs(env_args or []),
        "columns": settings.parse_columns(columns or []),
        "one_step": one_step or None,
        "ends": ends,
        "wandb": wandb,
        "loggers": loggers,
    }
    named = {key: value for key, value in named.items() if value not in (None, {}, [])}
    if twice := settings.flatten(flags).keys() & settings.flatten(named).keys():
        raise ValueError(f"{min(twice)} is given twice, and one would have no effect.")
    given = settings.merge(settings.read_settings(config or {}), flags, named)
    try:
        result = training.train(given, resume=resume, progress_bar=watched())
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        raise Exit(128 + stop.signal_number) from None
    print_metrics(result)
    print(
        f"\nThe run is in {given['out']}"
        if given.get("out")
        else "\nNo folder was written: --out keeps a run."
    )


def sweep(
    config: Annotated[
        Path, Argument(metavar="CONFIG", help="A TOML file of tasks, methods, a grid and seeds.")
    ],
    out: Annotated[Path | None, Option(metavar="DIR", help="The folder for the runs and the report.")] = None,
    workers: Annotated[
        int | None, Option(metavar="N", help="Local processes. By default they fill the cores.")
    ] = None,
    threads: Annotated[int, Option(metavar="N", help="Threads for each run.")] = 1,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    stack: Annotated[bool, Option(help="Let like offline runs share one batch where that is faster.")] = True,
    metrics: Metrics = None,
) -> None:
    """Run a grid of agents, settings and seeds, and compare them."""
    from dualrl_plugins.sweeps import runner

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that runs are saved as on Ctrl-C
    results = runner.sweep(
        config,
        out,
        workers=workers,
        threads=threads,
        scheduler=scheduler,
        stack=stack,
        metrics=metrics,
        progress_bar=watched(),
    )
    print(results.table())
    for run in results.failures:
        print(
            one_line(f"Error: {run.task}: {run.method}: seed {run.seed} failed. {run.error}"), file=sys.stderr
        )
    if results.failures:
        raise Exit(1)


def plot(
    runs: Annotated[list[Path], Argument(metavar="RUNS...", help="Run folders, or folders of them.")],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The folder for the figures. By default, the first of RUNS.")
    ] = None,
    metrics: Metrics = None,
    x: Annotated[str, Option(metavar="NAME", help="The x axis, such as time/learning_seconds.")] = "step",
    suffix: Annotated[str, Option("--format", metavar="SUFFIX", help="png, pdf or svg.")] = "png",
) -> None:
    """Draw learning curves, value maps and posteriors from runs."""
    from dualrl_plugins.plots.style import save_figure
    from dualrl_plugins.sweeps.figures import run_figures

    for name, figure in run_figures(runs, metrics or [], x):
        save_figure(figure, path := (out or runs[0]) / f"{name}.{suffix}")
        print(path)
