"""The commands for datasets."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from dualrl_plugins.cli.options import Columns, Env, EnvArgs, Seed
from dualrl_plugins.cli.output import watched

if TYPE_CHECKING:
    from dualrl_plugins.data.dataset import Dataset

Log = Annotated[str, Argument(metavar="DATA", help="A file or folder, or a Minari dataset's id.")]
OneStep = Annotated[bool, Option("--one-step", help="Each row is a whole episode, as in a bandit log.")]
Ends = Annotated[
    Literal["terminated", "truncated", "early"] | None,
    Option(help="How episodes end, where the file and the env leave it open."),
]


def read_log(
    data: str,
    columns: list[str] | None = None,
    one_step: bool = False,
    ends: str | None = None,
    env: Any = None,
    like: Any = None,
) -> Dataset:
    """The log that the options `Log`, `Columns`, `OneStep` and `Ends` describe."""
    from dualrl_plugins.data.dataset import Dataset
    from dualrl_plugins.runs.settings import parse_columns

    return Dataset.load(data, env, parse_columns(columns or []), one_step=one_step, ends=ends, like=like)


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
    data: Log,
    env: Env = None,
    env_args: EnvArgs = None,
    columns: Columns = None,
    one_step: OneStep = False,
    ends: Ends = None,
) -> None:
    """Show what a dataset holds, how each column was read, and what looks wrong."""
    from dualrl_plugins.core.environments import make_env
    from dualrl_plugins.data.summary import summarize
    from dualrl_plugins.runs.settings import parse_pairs

    world = None if env is None else make_env(env, parse_pairs(env_args or []))
    print(summarize(read_log(data, columns, one_step, ends, world)))
