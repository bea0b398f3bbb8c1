"""NumPy archives: our own, plain ones, and the demonstrations of imitation and Stable Baselines."""

import json
import math
import zipfile
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from dualrl_plugins.core.files import atomic_write
from dualrl_plugins.core.spaces import SPACES, is_finite, space_from_json, space_to_json
from dualrl_plugins.data.episodes import TimeoutAmbiguity
from dualrl_plugins.data.fields import Field, Fields, as_flags, count_rows, leaves, take
from dualrl_plugins.data.formats.guards import RefusedError, check_fits, reading
from dualrl_plugins.data.formats.layout import array_field, gather, mark_episodes, nest
from dualrl_plugins.data.inference import own_space
from dualrl_plugins.data.schema import Schema

FORMAT_VERSION = 2
HEADER = "dualrl"  # the key of a JSON string with the version and all that is not an array


def write(path: Path, fields: Fields) -> None:
    header: dict[str, Any] = {"version": FORMAT_VERSION}
    arrays: dict[str, Any] = {}
    for name, value in fields.items():
        if isinstance(value, Schema):
            header[name] = value.to_json()
        elif isinstance(value, np.ndarray | dict):
            arrays.update(leaves(_rename_keys(value, lambda key: quote(key, safe="")), name))
        else:
            header[name] = space_to_json(value) if name in SPACES else value
    arrays[HEADER] = np.array(json.dumps(header))
    with atomic_write(path) as file:
        np.savez(file, **arrays)


def _rename_keys(field: Field, rename: Any) -> Field:
    if not isinstance(field, dict):
        return field
    return {rename(key): _rename_keys(part, rename) for key, part in field.items()}


def read(path: Path) -> Fields:
    with reading(path), zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
        if HEADER in keys:
            header = _parse_header(path, str(_read_arrays(path, archive, [HEADER])[HEADER]))
            keys.remove(HEADER)
            fields = _rename_keys(nest(_read_arrays(path, archive, keys)), unquote) | header
            return {"inferred_spaces": _seem_inferred(fields)} | fields
        arrays = _read_arrays(path, archive, [key for key in keys if array_field(key) or key == "indices"])
    fields = gather(arrays, keys)
    indices = fields.pop("indices", None)
    if indices is not None and "acts" in keys:
        return _from_imitation(fields, indices)
    return mark_episodes(fields, [] if "episode_returns" in keys else -1)  # with returns, all are whole


def _seem_inferred(fields: Fields) -> tuple[str, ...]:
    """Version 1 did not record which bounds were inferred: they are those that inference gives again."""
    if "inferred_spaces" in fields:
        return ()
    bare = {name: value for name, value in fields.items() if name not in SPACES}
    bounded = [name for name in SPACES if name in fields and not is_finite(fields[name])]
    return tuple(name for name in bounded if own_space(bare, name) == fields[name])


def _read_arrays(path: Path, archive: zipfile.ZipFile, keys: list[str]) -> dict[str, np.ndarray]:
    check_fits(path, {key: _claimed_bytes(path, archive, key) for key in keys})
    arrays = {}
    for key in keys:
        with reading(f"{key} in {path}"), archive.open(f"{key}.npy") as member:
            arrays[key] = np.lib.format.read_array(member, allow_pickle=False)
    return arrays


def _claimed_bytes(path: Path, archive: zipfile.ZipFile, key: str) -> int:
    with reading(f"{key} in {path}"), archive.open(f"{key}.npy") as member:
        if np.lib.format.read_magic(member) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(member)
        held = archive.getinfo(f"{key}.npy").file_size - member.tell()
    if dtype.hasobject:
        raise RefusedError(
            f"{key} in {path} is pickled, and a pickle is never loaded, since it can run code. "
            f"Save it as an array of numbers, or as one for each part: '{key}/image'."
        )
    claimed = math.prod(shape) * dtype.itemsize
    check_fits(path, {key: claimed})
    if claimed > held:
        rows = shape[0] if shape else 1
        raise RefusedError(f"{key} in {path} is cut short at row {held * rows // claimed} of {rows}.")
    return claimed


def _parse_header(path: Path, text: str) -> Fields:
    def check_shape(entry: dict[str, Any]) -> dict[str, Any]:
        if entry.get("type") == "Box":
            check_fits(path, {"a space": 18 * math.prod(entry["shape"])})  # two bounds and two masks
        return entry

    header = json.loads(text, object_hook=check_shape)
    if header["version"] > FORMAT_VERSION:
        raise RefusedError(
            f"{path} has format version {header['version']}, and this dualrl-plugins reads up to "
            f"{FORMAT_VERSION}. Upgrade the package."
        )
    ambiguity = header.get("ambiguity", header.get("doubt"))  # its name in version 1
    return {
        "ambiguity": ambiguity and TimeoutAmbiguity(ambiguity),
        **({"inferred_spaces": tuple(header.get("inferred_spaces", ()))} if header["version"] > 1 else {}),
        "schema": Schema.from_json(header["schema"]) if "schema" in header else None,
        "dropped_rows": int(header.get("dropped_rows", 0)),
        **{name: space_from_json(header[name]) for name in SPACES if name in header},
    }


def _from_imitation(fields: Fields, indices: np.ndarray) -> Fields:
    """Each episode has one more observation than actions, and one `terminal`, true for time-outs too."""
    n_steps, observations = count_rows(fields["actions"]), fields["observations"]
    lengths = np.diff(indices.astype(int), prepend=0, append=n_steps)
    if (lengths <= 0).any():
        raise ValueError(f"indices, row {(lengths <= 0).argmax()}: they must rise from 1 to below {n_steps}.")
    if count_rows(observations) != n_steps + len(lengths):
        raise ValueError(
            f"obs has {count_rows(observations)} rows, but {n_steps} acts in {len(lengths)} episodes "
            f"need {n_steps + len(lengths)}."
        )
    finished = as_flags("terminal", fields.get("terminations", np.ones(len(lengths))))
    if len(finished) != len(lengths):
        raise ValueError(f"terminal has {len(finished)} rows, but there are {len(lengths)} episodes.")
    rows = np.arange(n_steps) + np.repeat(np.arange(len(lengths)), lengths)
    terminations, truncations = np.zeros((2, n_steps), bool)
    terminations[lengths.cumsum() - 1], truncations[lengths.cumsum() - 1] = finished, ~finished
    return fields | {
        "observations": take(observations, rows),
        "next_observations": take(observations, rows + 1),
        "terminations": terminations,
        "truncations": truncations,
        "ambiguity": TimeoutAmbiguity.MIXED_IN,
    }
