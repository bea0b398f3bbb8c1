"""Short names that tell runs apart."""

from pathlib import Path

from dualrl_plugins.runs.config import INCIDENTAL, TASK
from dualrl_plugins.runs.settings import Settings, flatten

UNTOLD = (*INCIDENTAL, "seed", "log_every", "eval_every")


def split_task(settings: Settings) -> tuple[Settings, Settings]:
    """The settings that say what is to be learned, and those that say how."""
    task = {key: value for key, value in settings.items() if key in TASK}
    return task, {key: value for key, value in settings.items() if key not in (*TASK, *UNTOLD)}


def label_runs(configs: list[Settings]) -> list[tuple[str, str]]:
    """Each run's task and method. Runs that differ only in their seed get the same two."""
    tasks, methods = zip(*map(split_task, configs), strict=True)
    task_labels = label(list(tasks), "env")
    method_labels: dict[int, str] = {}
    for name in set(task_labels):
        rows = [row for row, other in enumerate(task_labels) if other == name]
        method_labels |= dict(zip(rows, label([methods[row] for row in rows], "agent"), strict=True))
    return [(name, method_labels[row]) for row, name in enumerate(task_labels)]


def label(configs: list[Settings], head: str) -> list[str]:
    """The value of `head`, the dataset, then the settings in which configs with that value differ."""
    rows = [flatten(config) for config in configs]
    last = {row.get(head): row for row in rows}
    varied: dict[str | None, set[str]] = {name: set() for name in last}
    for row in rows:
        other = last[row.get(head)]
        varied[row.get(head)] |= {key for key in row | other if row.get(key) != other.get(key)}
    data = {row["dataset"]: Path(row["dataset"]).name for row in rows if row.get("dataset")}
    if len(set(data.values())) < len(data):
        data = {path: path for path in data}
    labels = []
    for row in rows:
        shown = [key for key in row if key in varied[row.get(head)] and key != "dataset"]
        settings = [f"{key.removeprefix('env_args.')}={row[key]}" for key in shown]
        labels.append(" ".join(filter(None, [row.get(head), data.get(row.get("dataset")), *settings])))
    return labels
