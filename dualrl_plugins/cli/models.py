"""The commands that use a saved model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dualrl_plugins.cli.options import Env, EnvArgs, SavedModel, Seed
from dualrl_plugins.cli.output import print_table, watched


def evaluate(
    path: SavedModel,
    env: Env = None,
    env_args: EnvArgs = None,
    episodes: Annotated[int, Option(metavar="N", help="How many episodes to run.")] = 100,
    max_steps: Annotated[
        int | None, Option(metavar="N", help="Cut episodes here. By default the time limit, or else 10,000.")
    ] = None,
    stochastic: Annotated[
        bool, Option("--stochastic", help="Draw actions, rather than take the likeliest.")
    ] = False,
    seed: Seed = 0,
) -> None:
    """Measure a model's return.

    The env is by default the one where it learned. A policy for a binned env also runs in the continuous one.
    """
    from dualrl_plugins import evaluation
    from dualrl_plugins.runs.envs import describe_env
    from dualrl_plugins.runs.saved import env_for, load_model
    from dualrl_plugins.runs.settings import parse_pairs

    model = load_model(path)
    model.set_random_seed(seed)
    with env_for(path, model, env, parse_pairs(env_args or [])) as world:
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


def export(
    path: SavedModel,
    out: Annotated[Path, Argument(metavar="FILE", help="Ends in .onnx, or in .pt2 for torch.export.")],
) -> None:
    """Write a model's policy as a file that runs without this library."""
    from dualrl_plugins.runs.saved import load_model

    load_model(path).export(out)
    print(out)
