"""Minari datasets, through Minari's own storage classes."""

import math
import re
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from dualrl_plugins.core.extras import import_extra
from dualrl_plugins.data.conform import as_box
from dualrl_plugins.data.episodes import first_rows
from dualrl_plugins.data.fields import DataWarning, Field, Fields, check_lengths, join, leaves, take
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
    storage_class = _storage_class()
    with reading(folder):
        if not {"observation_space", "action_space"} <= storage_class.read_raw_metadata(folder).keys():
            # Minari would import and build whatever env the dataset names.
            raise RefusedError(f"{folder} does not state its spaces, and code that it names is never run.")
        storage = storage_class.read(folder)
        observation_space = _without_text(storage.observation_space, folder)
        row_bytes = 3 * _row_bytes(observation_space) + 2 * _row_bytes(storage.action_space)
        check_fits(folder, {"total_steps": int(storage.total_steps) * row_bytes})
        raw_episodes = list(storage.get_episodes(range(storage.total_episodes)))
    if not raw_episodes:
        raise ValueError(f"The dataset is empty: {folder} has no episodes.")
    episodes = [_as_steps(episode, observation_space) for episode in raw_episodes]
    names = [name for name in episodes[0] if all(name in episode for episode in episodes)]
    fields = {name: join([episode[name] for episode in episodes], name) for name in names}
    return fields | {"observation_space": observation_space, "action_space": storage.action_space}


def _without_text(space: spaces.Space, folder: Path) -> spaces.Space:
    if not isinstance(space, spaces.Dict):
        return space
    if texts := [key for key, part in space.items() if isinstance(part, spaces.Text)]:
        message = f"Left out the text in the observations of {folder}: {', '.join(texts)}."
        warnings.warn(message, DataWarning, stacklevel=2)
    return spaces.Dict([(key, _without_text(space[key], folder)) for key in space if key not in texts])


def _within(space: spaces.Space, batch: Any) -> Any:
    if not isinstance(space, spaces.Dict):
        return batch
    return {key: _within(part, batch[key]) for key, part in space.items()}


def _row_bytes(space: spaces.Space) -> int:
    if isinstance(space, spaces.Dict):
        return sum(map(_row_bytes, space.values()))
    try:
        low, _, dtype = as_box(space)
    except ValueError as error:
        raise RefusedError(error) from None
    return math.prod(low.shape) * dtype.itemsize


def _as_steps(episode: dict[str, Any], space: spaces.Space) -> Fields:
    observations, where = as_rows(_within(space, episode["observations"])), f"episode {episode['id']}'s"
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
    infos = episode.get("infos") or {}
    if "cost" in infos:
        steps["costs"] = np.asarray(infos["cost"])[-length:]  # the reset's info may come first
    if len(infos.get("action_masks", ())) == length + 1:
        steps["action_masks"], steps["next_action_masks"] = (
            infos["action_masks"][:-1],
            infos["action_masks"][1:],
        )
    if "propensity" in infos:
        steps["propensities"] = np.asarray(infos["propensity"])[-length:]
    steps["observations"] = take(observations, slice(-1))
    steps["next_observations"] = take(observations, slice(1, None))
    return steps


def write(dataset_id: str, dataset: Dataset) -> Path:
    """Build the dataset beside its place and move it there, so that a crash leaves no half of one."""
    minari = import_extra("minari", "data")
    namespaces = import_extra("minari.namespace", "data")
    try:
        namespace = import_extra("minari.dataset.minari_dataset", "data").parse_dataset_id(dataset_id)[0]
        if namespace is not None:
            namespaces.validate_namespace(namespace)
    except ValueError, TypeError:
        raise ValueError(
            f"Minari cannot read the id {dataset_id!r}. One looks like 'cartpole/expert-v0', and its "
            "namespace has two characters or more."
        ) from None
    if not dataset.n_episodes or dataset.rewards is None:
        raise ValueError("Minari holds episodes with rewards, and this dataset is not such. Use `save`.")
    folder = _folder_of(dataset_id)
    if folder.exists():
        raise FileExistsError(f"The Minari dataset {dataset_id} exists at {folder}. Choose a new version.")
    if namespace is not None and namespace not in namespaces.list_local_namespaces():
        namespaces.create_namespace(namespace)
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
    paid = {"cost": dataset.costs, "propensity": dataset.propensities}
    infos = {key: np.insert(array[rows], 0, 0, axis=0) for key, array in paid.items() if array is not None}
    if dataset.action_masks is not None:
        infos["action_masks"] = np.vstack([dataset.action_masks[rows], dataset.next_action_masks[rows][-1]])
    return episode | {"infos": infos} if infos else episode
