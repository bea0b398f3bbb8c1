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
    seeds = _seeds(config.get("seeds", grid.pop("seed", [shared.get("seed", 0)])))
    axes = [_tables(config, "tasks"), _tables(config, "methods")]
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
    for point, names in zip(
        points, zip(label(tasks, "env"), label(methods, "agent"), strict=True), strict=True
    ):
        if groups.setdefault(names, point) != point:
            raise ValueError(
                f"Two kinds of run would both be shown as {': '.join(names)!r}. Name them apart."
            )
    jobs = []
    for names, point in groups.items():
        folder = out / _folder_name(point)
        group = {"wandb_group": ": ".join([out.name, *names])[:128]} if point.get("wandb") else {}
        jobs += [
            Job(*names, group | point | {"seed": seed, "out": str(folder / f"seed-{seed}")}) for seed in seeds
        ]
    return jobs


def check_runs(runs: list[Settings]) -> None:
    """Refuse unknown agents, settings and envs, which `expand` lets through because this loads torch."""
    from dualrl_plugins.core.environments import make_env

    configs = [RunConfig.of(settings) for settings in one_of_each_kind(runs)]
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
