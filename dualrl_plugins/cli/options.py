"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Env = Annotated[str | None, Option(metavar="ID", help="A Gymnasium id, such as Taxi-v4 or module:MyEnv-v0.")]
EnvArgs = Annotated[
    list[str] | None,
    Option("--env-arg", metavar="KEY=VALUE", help="An argument of the env. May be repeated."),
]
Columns = Annotated[
    list[str] | None,
    Option(
        "--column", metavar="FIELD=NAMES", help="A table's columns, as in observations=x,v. May be repeated."
    ),
]
Seed = Annotated[int, Option(min=0, metavar="N", help="The random seed.")]
SavedModel = Annotated[Path, Argument(metavar="MODEL", help="A model file or a run folder.")]
