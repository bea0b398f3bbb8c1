"""The command that turns a table's rows into decisions."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dualrl_plugins.cli.options import SavedModel, Seed


def predict(
    path: SavedModel,
    rows: Annotated[str, Argument(metavar="ROWS", help="A table with the columns that the model observes.")],
    out: Annotated[Path, Option(metavar="FILE", help="The .csv, .tsv or .parquet file to write.")],
    stochastic: Annotated[
        bool, Option("--stochastic", help="Draw actions from the policy, in place of its likeliest.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file if it exists.")] = False,
    seed: Seed = 0,
) -> None:
    """Write each row with the model's action, its probability, and whether the row is unfamiliar."""
    out = out.expanduser()
    if out.suffix.lower() not in (".csv", ".tsv", ".parquet"):
        raise ValueError(f"--out must end in .csv, .tsv or .parquet, unlike {out}.")
    if out.exists() and not overwrite:
        raise ValueError(f"{out} exists. Choose another --out, or add --overwrite.")

    import numpy as np

    from dualrl_plugins.data.answers import write_decisions
    from dualrl_plugins.runs.saved import load_model

    model = load_model(path)
    model.set_random_seed(seed)
    n_rows, n_unfamiliar = write_decisions(
        model, rows, out, np.random.default_rng(seed) if stochastic else None
    )
    doubt = f" Unlike anything in the model's log: {n_unfamiliar:,}." * bool(n_unfamiliar)
    print(f"Wrote {n_rows:,} decisions to {out}.{doubt}")
