"""`python -m dualrl_agents.zoo train|enjoy ...`: RL Zoo's scripts, with every plugin's agents and envs."""

import argparse
import sys

from dualrl_plugins import available, get, register_envs
from dualrl_plugins.core.extras import import_extra


def register() -> None:
    """Make the agents and envs known to RL Zoo. Its own algorithms keep their names."""
    algorithms = import_extra("rl_zoo3", "zoo").ALGOS
    algorithms.update({name: get("agent", name) for name in available("agent") if name not in algorithms})
    register_envs()


def _zoo_algorithm() -> bool:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--algo")
    return parser.parse_known_args()[0].algo not in available("agent")


def main() -> None:
    if sys.argv[1:2] not in (["train"], ["enjoy"]):
        sys.exit("Usage: python -m dualrl_agents.zoo train|enjoy [RL Zoo's options, or --help]")
    if "--save-replay-buffer" in sys.argv and not _zoo_algorithm():
        sys.exit("--save-replay-buffer has no effect on these agents: the Zoo saves only its own buffers.")
    register()
    script = sys.argv.pop(1)
    getattr(import_extra(f"rl_zoo3.{script}", "zoo"), script)()


if __name__ == "__main__":
    main()
