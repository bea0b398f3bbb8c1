"""The `dualrl` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import os
import sys
import warnings
from typing import Annotated

import typer

from dualrl_plugins.cli import data, experiments, fit, models, plugins, predict
from dualrl_plugins.cli.output import describe_error, show_warning
from dualrl_plugins.runs.process import collect_garbage_seldom

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command()(experiments.demo)
app.command()(fit.fit)
app.command(context_settings={"ignore_unknown_options": True})(experiments.train)
app.command()(experiments.sweep)
app.command()(models.evaluate)
app.command()(experiments.plot)
app.command()(models.export)
app.command()(predict.predict)
app.command()(data.collect)
app.command()(data.inspect)
app.add_typer(plugins.app, name="plugins")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("dualrl-plugins"))
        raise typer.Exit


@app.callback()
def _dualrl(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Duality-based reinforcement learning. Set DUALRL_TRACEBACK=1 to see where an error came from."""


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:  # run as a program
        collect_garbage_seldom()
    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        warnings.filterwarnings("ignore", "rich is experimental")
        try:
            app(arguments, prog_name="dualrl")
        except Exception as error:
            if os.environ.get("DUALRL_TRACEBACK"):
                raise
            print(f"Error: {describe_error(error)}", file=sys.stderr)
            sys.exit(1)
