"""The commands for datasets."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dualrl_plugins.cli.options import Columns, Env, EnvArgs, Seed
from dualrl_plugins.cli.output import watched


def collect(
    out: Annotated[Path, Option(metavar="FILE", help="The .npz file to write.")],
    env: Env = None,
    env_args: EnvArgs = None,
    steps: Annotated[int, Option(metavar="N", help="How many transitions to gather.")] = 10_000,
    model: Annotated[
        Path | None,
        Option("--model", metavar="MODEL", help="A model file or run folder. Without one, act at random."),
    ] = None,
    deterministic: Annotated[
        bool, Option("--deterministic", help="Take the model's likeliest actions.")
    ] = False,
    uniform: Annotated[
        bool, Option("--uniform", help="Draw a tabular env's states and actions uniformly.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file if it exists.")] = False,
    seed: Seed = 0,
) -> None:
    """Gather a dataset from an env."""
    from dualrl_plugins.core.environments import make_env
    from dualrl_plugins.data.dataset import Dataset
    from dualrl_plugins.data.summary import summarize
    from dualrl_plugins.runs.settings import parse_pairs

    if out.suffix.lower() != ".npz":
        raise ValueError(f"A dataset is saved as .npz, so --out cannot be {out}.")
    if out.exists() and not overwrite:
        raise ValueError(f"{out} exists. Choose another --out, or add --overwrite.")
    if model is not None:
        from dualrl_plugins.runs.saved import env_for, load_model

        if uniform:
            raise ValueError("--uniform draws its own actions, so it takes no --model.")
        policy = load_model(model)
        policy.set_random_seed(seed)
        world = env_for(model, policy, env, parse_pairs(env_args or []))
    elif env is not None:
        policy, world = None, make_env(env, parse_pairs(env_args or []))
    else:
        raise ValueError("Give an --env to act in, or a --model, which knows its own.")
    with world:
        if uniform:
            dataset = Dataset.uniform(world, steps, seed)
        else:
            dataset = Dataset.collect(
                world, policy, steps, seed, deterministic=deterministic, progress_bar=watched()
            )
    dataset.save(out)
    print(summarize(dataset))


def inspect(
    data: Annotated[str, Argument(metavar="DATA", help="A file, or a Minari dataset's id or folder.")],
    env: Env = None,
    env_args: EnvArgs = None,
    columns: Columns = None,
) -> None:
    """Show what a dataset holds, and what looks wrong with it."""
    from dualrl_plugins.core.environments import make_env
    from dualrl_plugins.data.dataset import Dataset
    from dualrl_plugins.data.summary import summarize
    from dualrl_plugins.runs.settings import parse_columns, parse_pairs

    world = None if env is None else make_env(env, parse_pairs(env_args or []))
    print(summarize(Dataset.load(data, world, parse_columns(columns or []) or None)))
