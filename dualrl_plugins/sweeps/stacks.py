"""Which of a sweep's runs are tried together."""

import json
import math

from dualrl_plugins.runs.config import FIELDS, under_wandb_sweep
from dualrl_plugins.runs.settings import Settings

MAX_RUNS = 16  # larger stacks gain little more, and report later


def plan_stacks(runs: list[Settings], workers: int) -> list[list[Settings]]:
    """Lists of offline runs that differ only in seed and fractional settings, and each other run alone.

    No list is so long that it would leave one of `workers` idle. The agent has the last word on stacking.
    """
    fractional = {key for run in runs for key, value in run.items() if isinstance(value, float)} - {*FIELDS}
    groups: dict[str, list[Settings]] = {}
    for run in runs:
        free = {"seed", "out"} | {key for key in fractional if isinstance(run.get(key), int | float)}
        shared = {key: value for key, value in run.items() if key not in free}
        groups.setdefault(json.dumps(shared if _may_stack(run) else run, sort_keys=True), []).append(run)
    most, stacks = min(MAX_RUNS, math.ceil(len(runs) / max(workers, 1))), []
    for group in groups.values():
        group.sort(key=lambda run: run["out"])  # the seeds of a setting are the likeliest to match
        count = math.ceil(len(group) / most)
        stacks += [group[len(group) * n // count : len(group) * (n + 1) // count] for n in range(count)]
    # Seed by seed, so that a sweep that is stopped early has compared every method.
    return sorted(stacks, key=lambda stack: min(run["seed"] for run in stack))


def _may_stack(run: Settings) -> bool:
    """A tracker may allow a process only one run at a time, as wandb does."""
    tracked = run.get("wandb") or run.get("loggers") or run.get("tensorboard_log") or under_wandb_sweep()
    return bool(run.get("dataset")) and not (tracked or run.get("online"))
