"""The commands that use a saved model."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from dualrl_plugins.cli.data import Ends, OneStep, read_log
from dualrl_plugins.cli.options import Columns, Env, EnvArgs, SavedModel, Seed
from dualrl_plugins.cli.output import print_table, watched

N_STARTS = 1000


def evaluate(
    path: SavedModel,
    env: Env = None,
    env_args: EnvArgs = None,
    dataset: Annotated[
        str | None,
        Option(metavar="DATA", help="Estimate the discounted return from this log, and run nothing."),
    ] = None,
    columns: Columns = None,
    one_step: OneStep = False,
    ends: Ends = None,
    episodes: Annotated[int, Option(metavar="N", help="How many episodes to run.")] = 100,
    max_steps: Annotated[
        int | None, Option(metavar="N", help="Cut episodes here. By default the time limit, or else 10,000.")
    ] = None,
    stochastic: Annotated[
        bool, Option("--stochastic", help="Draw actions, rather than take the likeliest.")
    ] = False,
    seed: Seed = 0,
) -> None:
    """Measure a model's return, or estimate it from a dataset.

    The env is by default the one where it learned. A policy for a binned env also runs in the continuous one.
    """
    from dualrl_plugins.core.environments import describe_env
    from dualrl_plugins.evaluation import episodes as evaluation
    from dualrl_plugins.runs.saved import env_for, load_model
    from dualrl_plugins.runs.settings import parse_pairs

    model = load_model(path)
    model.set_random_seed(seed)
    arguments = parse_pairs(env_args or [])
    if dataset is not None:
        with env_for(path, model, env, arguments) if env or model.env_id else nullcontext() as home:
            data = read_log(dataset, columns, one_step, ends, home, like=getattr(model, "schema", None))
            print_table(list(_logged_facts(model, data, home, stochastic, seed).items()))
        return
    with env_for(path, model, env, arguments) as world:
        outcome = evaluation.evaluate(
            model,
            world,
            episodes,
            seed=seed,
            deterministic=not stochastic,
            max_steps=max_steps,
            progress_bar=watched(),
        )
        facts = (
            {"Env": describe_env(world)}
            | outcome.facts()
            | evaluation.exact_facts(model, world, deterministic=not stochastic)
        )
    print_table(list(facts.items()))


def _logged_facts(model: Any, data: Any, env: Any, stochastic: bool, seed: int) -> dict[str, str]:
    from dualrl_plugins.evaluation.estimate import weigh
    from dualrl_plugins.evaluation.question import Question

    starts = None
    if data.start_observations() is None and env is not None:
        starts = [env.reset(seed=None if draw else seed)[0] for draw in range(N_STARTS)]
    evidence = weigh(
        model, data, Question(model.gamma, not stochastic, initial_observations=starts, seed=seed)
    )
    return (
        {
            "Data": f"{len(data):,} steps",
            "Policy": "sampled" if stochastic else "deterministic",
            "Discount": f"{model.gamma:g}, with no time limit",
        }
        | evidence.worth.facts()
        | evidence.gain.facts()
    )


def export(
    path: SavedModel,
    out: Annotated[Path, Argument(metavar="FILE", help="Ends in .onnx, or in .pt2 for torch.export.")],
) -> None:
    """Write a model's policy as a file that runs without this library."""
    from dualrl_plugins.runs.saved import load_model

    load_model(path).export(out)
    print(out)
