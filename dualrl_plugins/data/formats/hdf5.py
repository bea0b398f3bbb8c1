"""HDF5 files, in the layouts of D4RL, robomimic, robosuite and d3rlpy."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from dualrl_plugins.core.extras import import_extra
from dualrl_plugins.data.episodes import Ends
from dualrl_plugins.data.fields import Fields, count_rows, map_leaves
from dualrl_plugins.data.formats import layout
from dualrl_plugins.data.formats.guards import RefusedError, check_fits, reading

DEMO = re.compile(r"data/demo_(\d+)/((?:obs|next_obs)/.+|states|actions|rewards|dones)")
NUMBERED = re.compile(r"(observations|actions|rewards|terminated)_(\d+)(?:_(\d+))?")


def read(path: Path) -> Fields:
    h5py = import_extra("h5py", "data")
    with reading(path), h5py.File(path, "r") as file:
        keys, sizes = list(file), array_sizes(file)
        if demos := {key: match for key in sizes if (match := DEMO.fullmatch(key))}:
            if any("/obs/" in key for key in demos):  # then the simulator's own states are not needed
                demos = {key: match for key, match in demos.items() if match[2] != "states"}
            used: Any = [key for key in demos if file[key].ndim <= 2]  # without the cameras
        else:
            numbered = {key: match for key in sizes if (match := NUMBERED.fullmatch(key))}
            used = numbered if "actions_0" in numbered else [key for key in sizes if layout.array_field(key)]
        check_fits(path, {key: sizes[key] for key in used})
        arrays = {}
        for key in used:
            with reading(f"{key} in {path}"):
                arrays[key] = file[key][()]
    episodes: dict[int, dict[str, Any]] = defaultdict(dict)
    if demos:
        for key in used:
            episodes[int(demos[key][1])][demos[key][2]] = arrays.pop(key)
        return _from_demos([layout.gather(episodes[n], episodes[n]) for n in sorted(episodes)])
    if used is numbered:
        for key, match in numbered.items():
            episodes[int(match[2])]["/".join(filter(None, (match[1], match[3])))] = arrays.pop(key)
        return _from_d3rlpy([layout.gather(episodes[n], episodes[n]) for n in sorted(episodes)])
    return layout.mark_episodes(layout.gather(arrays, keys))


def _from_demos(demos: list[Fields]) -> Fields:
    """The parts of `obs` go side by side in alphabetical order. `dones` marks success, the end, or both."""
    for demo in demos:
        for name in ("observations", "next_observations"):
            if isinstance(parts := demo.get(name), dict):
                demo[name] = np.column_stack([parts[key] for key in sorted(parts)])
        if count_rows(demo["observations"]) == count_rows(demo["actions"]) + 1:  # with the final state
            states = demo["observations"]
            demo.update(observations=states[:-1], next_observations=states[1:])
    fields = layout.join_episodes(demos)
    starts = fields["episode_starts"]
    layout.mark_episodes(fields, [])
    layout.drop_after_terminations(fields, starts, least_share=0)
    return fields | {"usual_ends": Ends.EARLY if "rewards" in fields else Ends.TRUNCATED}


def _from_d3rlpy(episodes: list[Fields]) -> Fields:
    for episode in episodes:
        last = np.arange(length := count_rows(episode["actions"])) == length - 1
        episode["terminations"] = last & bool(episode.get("terminations", False))
    fields = layout.mark_episodes(layout.join_episodes(episodes))
    return fields | {"actions": map_leaves(_without_unit_axis, fields["actions"])}


def _without_unit_axis(actions: np.ndarray) -> np.ndarray:
    return actions[:, 0] if actions.shape[1:] == (1,) and actions.dtype.kind != "f" else actions


def array_sizes(file: Any) -> dict[str, int]:
    """The bytes that each array of an open file claims. Links to other files are not followed."""
    sizes = {}

    def visit(key: str, entry: Any) -> None:
        if hasattr(entry, "dtype"):
            if entry.external or entry.is_virtual:
                raise RefusedError(f"{key} in {file.filename} is kept in another file, which is not read.")
            sizes[key] = entry.nbytes

    file.visititems(visit)
    return sizes
