"""From a sweep's config to its runs."""

import hashlib
import itertools
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dualrl_plugins.core.checks import check_count
from dualrl_plugins.runs.config import INCIDENTAL, RunConfig
from dualrl_plugins.runs.labels import label, split_task
from dualrl_plugins.runs.settings import Settings, check_keys, flatten, merge, nest
from dualrl_plugins.runs.shared import shared_settings
from dualrl_plugins.runs.sources import fingerprints, with_absolute_paths

AXES = ("tasks", "methods", "grid", "seeds")
MAX_RUNS = 100_000


@dataclass(frozen=True)
class Job:
    task: str
    method: str
    settings: Settings
    """What `train` gets, the seed and the folder included."""


def expand(config: Settings, out: Path) -> list[Job]:
    """Every task with every method, at every point of the grid, for every seed."""
    shared = {key: value for key, value in config.items() if key not in AXES}
    check_keys(shared.keys() & {"task", "method", "grids", "metric"}, [*AXES, "metrics"], "a sweep")
    if not isinstance(config.get("grid", {}), dict):
        raise ValueError("grid must be a table of lists, such as `alpha = [0.1, 0.01]` under [grid].")
    grid = flatten(config.get("grid", {}))
    axes = [_tables(config, "tasks"), _tables(config, "methods")]
    _check_effects(config, grid, [*axes[0], *axes[1]])
    seeds = _seeds(config.get("seeds", grid.pop("seed", [shared.get("seed", 0)])))
    axes += [
        [nest([(key, value)]) for value in _listed(f"grid.{key}", values)] for key, values in grid.items()
    ]
    if (count := math.prod(map(len, axes)) * len(seeds)) > MAX_RUNS:
        raise ValueError(f"The sweep has {count:,} runs, past the limit of {MAX_RUNS:,}.")

    points, tasks, methods = [], [], []
    for task, method, *values in itertools.product(*axes):
        chosen = merge({}, *values)
        point = merge(shared, task, method, chosen)
        points.append(with_absolute_paths({key: value for key, value in point.items() if key != "name"}))
        RunConfig.check_fields(points[-1])
        tasks.append(_described(task, "env", split_task(shared)[0], split_task(chosen)[0]))
        methods.append(_described(method, "agent", split_task(shared)[1], split_task(chosen)[1]))

    groups: dict[tuple[str, str], Settings] = {}
    shown = list(zip(label(tasks, "env"), label(methods, "agent"), strict=True))
    for point, names in zip(points, shown, strict=True):
        if groups.setdefault(names, point) != point:
            raise ValueError(
                f"Two kinds of run would both be shown as {': '.join(names)!r}. Name them apart."
            )
    jobs, public = [], {}
    if any(point.get("wandb") for point in points):
        public = dict(
            zip(shown, zip(_public(tasks, "env"), _public(methods, "agent"), strict=True), strict=True)
        )
    for names, point in groups.items():
        folder = out / _folder_name(point)
        group = {"wandb_group": ": ".join([out.name, *public[names]])[:128]} if point.get("wandb") else {}
        jobs += [
            Job(*names, group | point | {"seed": seed, "out": str(folder / f"seed-{seed}")}) for seed in seeds
        ]
    return jobs


def _check_effects(config: Settings, grid: Settings, tables: list[Settings]) -> None:
    if sum(("seed" in config, "seeds" in config, "seed" in grid)) > 1:
        raise ValueError("Give only one of seed, seeds and grid.seed: the others would have no effect.")
    if any("seed" in table for table in tables):
        raise ValueError("seed has no effect in a task or a method. Give `seeds` at the top.")
    if any("out" in table for table in (grid, *tables)):
        raise ValueError("out has no effect in a task, a method or the grid. Give it at the top.")
    if "name" in config or "name" in grid:
        raise ValueError("name has no effect outside [[tasks]] and [[methods]].")


def _public(described: list[Settings], head: str) -> list[str]:
    """Labels for a tracker, in which each text is a number, and no data has its folder."""
    numbers: dict[str, int] = {}

    def number(value: Any) -> str:
        return f"#{numbers.setdefault(repr(value), len(numbers) + 1)}"

    labels = label([shared_settings(settings, number) for settings in described], head)
    private = label(described, head)
    clash = len(set(labels)) < len(set(private))  # as for two files of one name
    return [f"{text} {number(own)}" if clash else text for text, own in zip(labels, private, strict=True)]


def check_runs(runs: list[Settings]) -> None:
    """Refuse unknown agents, settings and envs, which `expand` lets through because this loads torch."""
    from dualrl_plugins.core.environments import make_env

    configs = [RunConfig.of(settings) for settings in one_of_each_kind(runs)]
    for config in configs:
        config.check_effects()
    for env, arguments in {(config.env, json.dumps(config.env_args)) for config in configs}:
        if env is not None:
            make_env(env, json.loads(arguments)).close()


def one_of_each_kind(runs: list[Settings]) -> list[Settings]:
    """Runs that differ only in their seed share a parent folder."""
    return list({Path(settings["out"]).parent: settings for settings in runs}.values())


def _listed(name: str, values: Any) -> list[Any]:
    if not isinstance(values, list) or not values:
        raise ValueError(f"{name} must be a list of at least one item, not {values!r}.")
    return values


def _seeds(seeds: Any) -> range | list[int]:
    if isinstance(seeds, list):
        return sorted({check_count("Each seed", seed, least=0) for seed in _listed("seeds", seeds)})
    return range(check_count("seeds", seeds))


def _tables(config: Settings, key: str) -> list[Settings]:
    tables = _listed(key, config.get(key, [{}]))
    if not all(isinstance(table, dict) for table in tables):
        raise ValueError(f"Each of {key} must be a table of settings, under its own [[{key}]].")
    names = [table["name"] for table in tables if "name" in table]
    if len(set(map(str, names))) < len(names):
        raise ValueError(f"Two of the {key} have the same name: {names}.")
    return [nest(table.items()) for table in tables]


def _described(table: Settings, head: str, shared: Settings, chosen: Settings) -> Settings:
    """What a task or a method is labelled by. A name stands for all of its table, but not for the grid."""
    if "name" in table:
        return chosen | {head: f"{table['name']} {chosen.get(head, '')}".strip()}
    return merge(shared, table, chosen)


def _folder_name(point: Settings) -> str:
    """The same for the same settings and data, so that a changed sweep reuses the runs that hold."""
    essence = {key: value for key, value in point.items() if key not in (*INCIDENTAL, "seed")}
    digest = hashlib.sha256(json.dumps(essence | fingerprints(point), sort_keys=True).encode()).hexdigest()
    words = f"{point.get('env') or Path(point['dataset']).stem}-{point['agent']}"
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', words)[:60].strip('-')}-{digest[:10]}"
