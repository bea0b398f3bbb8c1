"""Minari datasets, through Minari's own storage classes."""

import math
import re
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from dualrl_plugins.core.extras import import_extra
from dualrl_plugins.data.conform import as_box
from dualrl_plugins.data.episodes import first_rows
from dualrl_plugins.data.fields import Field, Fields, check_lengths, join, leaves, take
from dualrl_plugins.data.formats.guards import RefusedError, check_fits, reading
from dualrl_plugins.data.rows import as_rows, from_rows

if TYPE_CHECKING:
    from dualrl_plugins.data.dataset import Dataset


def is_id(name: str) -> bool:
    return bool(re.fullmatch(r"([\w-]+/)*[\w-]+-v\d+", name))


def _folder_of(dataset_id: str) -> Path:
    return import_extra("minari.storage.datasets_root_dir", "data").get_dataset_path(dataset_id)


def _storage_class() -> Any:
    return import_extra("minari.dataset.minari_storage", "data").MinariStorage


def locate(dataset_id: str) -> Path:
    folder = _folder_of(dataset_id)
    if not folder.exists():
        raise FileNotFoundError(
            f"There is no file {dataset_id}, and no Minari dataset at {folder}. "
            f"To fetch a published one, run: minari download {dataset_id}"
        )
    return folder


def read(folder: Path) -> Fields:
    folder = folder / "data" if (folder / "data").is_dir() else folder
    if not (folder / "metadata.json").exists():
        raise ValueError(f"{folder} is a folder, but not a Minari dataset: it has no metadata.json.")
    storage_class = _storage_class()
    with reading(folder):
        if not {"observation_space", "action_space"} <= storage_class.read_raw_metadata(folder).keys():
            # Minari would import and build whatever env the dataset names.
            raise RefusedError(f"{folder} does not state its spaces, and code that it names is never run.")
        storage = storage_class.read(folder)
        row_bytes = 3 * _row_bytes(storage.observation_space) + 2 * _row_bytes(storage.action_space)
        check_fits(folder, {"total_steps": int(storage.total_steps) * row_bytes})
        raw_episodes = list(storage.get_episodes(range(storage.total_episodes)))
    if not raw_episodes:
        raise ValueError(f"The dataset is empty: {folder} has no episodes.")
    episodes = [_as_steps(episode) for episode in raw_episodes]
    names = [name for name in episodes[0] if all(name in episode for episode in episodes)]
    fields = {name: join([episode[name] for episode in episodes], name) for name in names}
    return fields | {"observation_space": storage.observation_space, "action_space": storage.action_space}


def _row_bytes(space: spaces.Space) -> int:
    if isinstance(space, spaces.Dict):
        return sum(map(_row_bytes, space.values()))
    try:
        low, _, dtype = as_box(space)
    except ValueError as error:
        raise RefusedError(error) from None
    return math.prod(low.shape) * dtype.itemsize


def _as_steps(episode: dict[str, Any]) -> Fields:
    observations, where = as_rows(episode["observations"]), f"episode {episode['id']}'s"
    steps = {name: as_rows(episode[name]) for name in ("actions", "rewards", "terminations", "truncations")}
    check_lengths({f"{where} {name}": field for name, field in steps.items()})
    length = len(steps["rewards"])
    for name, array in leaves(observations, "observations"):
        if len(array) != length + 1:
            raise ValueError(
                f"{where} {name} has {len(array)} rows, but its {length} actions need {length + 1}."
            )
    steps["truncations"] = np.append(
        steps["truncations"][:-1], steps["truncations"][-1] or not steps["terminations"][-1]
    )
    if "cost" in (episode.get("infos") or {}):
        steps["costs"] = np.asarray(episode["infos"]["cost"])[-length:]  # the reset's info may come first
    steps["observations"] = take(observations, slice(-1))
    steps["next_observations"] = take(observations, slice(1, None))
    return steps


def write(dataset_id: str, dataset: Dataset) -> Path:
    """Build the dataset beside its place and move it there, so that a crash leaves no half of one."""
    minari = import_extra("minari", "data")
    if not is_id(dataset_id):
        raise ValueError(f"A Minari id looks like 'cartpole/expert-v0', and {dataset_id!r} does not.")
    if not dataset.n_episodes or dataset.rewards is None:
        raise ValueError("Minari holds episodes with rewards, and this dataset is not such. Use `save`.")
    folder = _folder_of(dataset_id)
    if folder.exists():
        raise FileExistsError(f"The Minari dataset {dataset_id} exists at {folder}. Choose a new version.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    partial = Path(tempfile.mkdtemp(prefix=".partial-", dir=folder.parent))
    try:
        (partial / folder.name).mkdir()
        storage = _storage_class().new(
            partial / folder.name / "data",
            dataset.observation_space,
            dataset.action_space,
            jpeg_encoding=False,
        )
        storage.update_metadata({"dataset_id": dataset_id, "minari_version": minari.__version__})
        bounds = zip(first_rows(dataset.episode_ends), dataset.episode_ends + 1, strict=True)
        buffer_class = import_extra("minari.data_collector", "data").EpisodeBuffer
        storage.update_episodes(buffer_class(**_episode(dataset, slice(*rows))) for rows in bounds)
        (partial / folder.name).rename(folder)
    finally:
        shutil.rmtree(partial)
    return folder


def _episode(dataset: Any, rows: slice) -> dict[str, Field]:
    last = take(dataset.next_observations, slice(rows.stop - 1, rows.stop))
    terminations, truncations = dataset.terminations[rows], dataset.truncations[rows].copy()
    truncations[-1] |= not terminations[-1]
    episode = {
        "observations": from_rows(
            join([take(dataset.observations, rows), last], ""), dataset.observation_space
        ),
        "actions": from_rows(take(dataset.actions, rows), dataset.action_space),
        "rewards": dataset.rewards[rows],
        "terminations": terminations,
        "truncations": truncations,
    }
    if dataset.costs is not None:
        episode["infos"] = {"cost": np.insert(dataset.costs[rows], 0, 0, axis=0)}
    return episode
