"""The command that goes from a log to a policy and its report."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Option

from dualrl_plugins.cli.data import Ends, Log, OneStep, read_log
from dualrl_plugins.cli.options import Columns, Env, EnvArgs, Seed
from dualrl_plugins.cli.output import print_table


def fit(
    log: Log,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for model.zip and report.html.")],
    columns: Columns = None,
    one_step: OneStep = False,
    ends: Ends = None,
    env: Env = None,
    env_args: EnvArgs = None,
    gamma: Annotated[float, Option(metavar="X", help="The discount.")] = 0.99,
    candidates: Annotated[
        list[str] | None,
        Option("--candidate", metavar="AGENT", help="Try this, beside the clone. May be repeated."),
    ] = None,
    updates: Annotated[int | None, Option(metavar="N", help="For each candidate.")] = None,
    refit: Annotated[bool, Option(help="Let the winner learn afresh from the whole log.")] = True,
    time_limit: Annotated[float | None, Option(metavar="SECONDS", help="Train less, to end by then.")] = None,
    budgets: Annotated[
        list[float] | None, Option("--budget", metavar="X", help="A bound on a cost. One for each cost.")
    ] = None,
    history: Annotated[int | None, Option(metavar="N", help="Let policies see this many past steps.")] = None,
    device: Annotated[
        str, Option(metavar="NAME", help="Where candidates learn, such as cpu or cuda.")
    ] = "auto",
    wandb: Annotated[str | None, Option(metavar="PROJECT", help="Log to this wandb project.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a model that is in DIR.")] = False,
    seed: Seed = 0,
) -> None:
    """Learn a policy from a log, and report whether it is better than the one that made the log.

    No env is needed. Ctrl-C ends the search, and saves the best so far.
    """
    import tempfile

    from dualrl_plugins.core import registry
    from dualrl_plugins.core.environments import make_env
    from dualrl_plugins.fitting import result, search
    from dualrl_plugins.runs.settings import parse_pairs

    if not overwrite and any((out / name).exists() for name in (result.MODEL, result.REPORT)):
        raise ValueError(
            f"{out} already holds a model or a report. Choose another --out, or pass --overwrite."
        )
    with make_env(env, parse_pairs(env_args or [])) if env else nullcontext() as home:
        data = read_log(log, columns, one_step, ends, home)
    out.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=out).close()  # a folder that cannot be written to should not cost a search
    found = search.fit(
        data,
        gamma,
        seed,
        candidates=candidates or search.DEFAULT_CANDIDATES,
        refit=refit,
        updates=updates,
        time_limit=time_limit,
        budget=budgets or None,
        history=history,
        device=device,
    )
    found.save(out)
    if wandb is not None:
        found.track(registry.get("logger", "wandb")(project=wandb))
    print_table(found.table())
    print(f"\n{found.summary}\nThe model and report.html are in {out}")
