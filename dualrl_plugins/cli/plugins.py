"""`dualrl plugins` and its subcommands."""

import warnings
from typing import Annotated

import typer

from dualrl_plugins.cli.output import one_line, print_table

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def plugins(context: typer.Context) -> None:
    """List every plugin's parts and envs, and any that failed."""
    from dualrl_plugins.core import registry

    if context.invoked_subcommand is not None:
        return
    with warnings.catch_warnings(action="ignore", category=registry.PluginWarning):
        host = registry.host()
        parts = [(part.kind, part.name, part.plugin) for kind in registry.KINDS for part in host.parts(kind)]
        parts += [("env", env_id, plugin) for env_id, plugin in host.envs()]
    rows = [[kind, name, plugin.distribution or "", plugin.name] for kind, name, plugin in parts]
    print_table([["Kind", "Name", "Distribution", "Plugin"], *sorted(rows)])
    names = [(kind, name) for kind, name, _ in parts]
    for kind, name in sorted({pair for pair in names if names.count(pair) > 1}):
        print(f"Clash: several plugins claim the {kind} {name!r}.")
    for plugin, why in host.failures:
        print(one_line(f"Failed: {plugin}: {why}"))


@app.command()
def new(
    name: Annotated[str, typer.Argument(help="The new package and its folder, such as my-plugin.")],
) -> None:
    """Write a small working plugin package, with tests."""
    from dualrl_plugins.cli.scaffold import new_plugin

    folder = new_plugin(name)
    print(f'Wrote {folder}. Next:\n  cd {folder}\n  pip install --editable ".[test]"\n  pytest')
