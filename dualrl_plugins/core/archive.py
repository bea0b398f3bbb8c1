"""The model file: a zip of JSON and plain tensors. Reading one runs no code from it."""

import io
import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from dualrl_plugins.core.files import atomic_write

FORMAT_VERSION = 2
DESCRIPTION, TENSORS = "agent.json", "tensors.safetensors"
UNREADABLE = (
    *(zipfile.BadZipFile, zlib.error, safetensors.SafetensorError),
    *(EOFError, KeyError, OSError, RuntimeError, TypeError, ValueError),
)

Location = str | os.PathLike[str] | io.BufferedIOBase


def write(location: Location, contents: dict[str, Any]) -> None:
    """Store a tree of dicts, lists, JSON scalars, arrays and tensors."""
    tensors: dict[str, torch.Tensor] = {}
    description = json.dumps({"format_version": FORMAT_VERSION, **_split(contents, tensors)})
    members = {DESCRIPTION: description.encode(), TENSORS: safetensors.torch.save(tensors)}

    def fill(file: Any) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)

    if isinstance(location, str | os.PathLike):
        with atomic_write(_with_suffix(location)) as file:
            fill(file)
    else:
        fill(location)


def read(location: Location) -> dict[str, Any]:
    if not isinstance(location, str | os.PathLike):
        return _read(location, "The file")
    path = _with_suffix(location)
    if (bare := Path(location).expanduser()).is_file() and not path.is_file():
        path = bare
    if not path.is_file():
        raise FileNotFoundError(f"There is no model at {path}.")
    with path.open("rb") as file:
        return _read(file, str(path))


def _read(file: io.BufferedIOBase, name: str) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(file) as archive:
            if DESCRIPTION not in archive.namelist():
                raise ValueError(f"it has no {DESCRIPTION}")
            description = json.loads(_member(archive, DESCRIPTION))
            if (version := description["format_version"]) <= FORMAT_VERSION:
                return _join(description, safetensors.torch.load(_member(archive, TENSORS)))
    except UNREADABLE as error:
        raise ValueError(f"{name} is damaged, or is not a dualrl model: {error}") from error
    raise ValueError(
        f"{name} has format version {version}, newer than the {FORMAT_VERSION} that this release reads. "
        "Upgrade dualrl-plugins."
    )


def is_model(path: Path) -> bool:
    """Whether `path` is one of these files, and not missing or, say, Stable-Baselines3's own."""
    return zipfile.is_zipfile(path) and zipfile.Path(path, DESCRIPTION).exists()


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    entry = archive.getinfo(name)
    if entry.file_size > 1000 * entry.compress_size + 2**28:
        raise zipfile.BadZipFile(f"{name} claims {entry.file_size:,} bytes, far more than the file holds")
    return archive.read(entry)


def _with_suffix(path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    return path if path.suffix == ".zip" else path.with_name(f"{path.name}.zip")


def _split(tree: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """`tree` with each array moved to `tensors`, and a reference left in its place."""
    if isinstance(tree, np.ndarray | torch.Tensor):
        key = str(len(tensors))
        is_array = isinstance(tree, np.ndarray)
        tensor = torch.from_numpy(np.array(tree, order="C")) if is_array else tree.detach().cpu().clone()  # type: ignore[union-attr]
        tensors[key] = tensor.contiguous()
        return {"$array" if is_array else "$tensor": key}
    if isinstance(tree, dict):
        if all(isinstance(key, str) and not key.startswith("$") for key in tree):
            return {key: _split(value, tensors) for key, value in tree.items()}
        return {"$items": _split(list(tree.items()), tensors)}  # JSON keys are strings
    if isinstance(tree, list | tuple):
        return [_split(value, tensors) for value in tree]
    return tree.item() if isinstance(tree, np.generic) else tree


def _join(tree: Any, tensors: dict[str, torch.Tensor]) -> Any:
    match tree:
        case {"$tensor": key}:
            return tensors[key].clone()
        case {"$array": key}:
            return tensors[key].numpy().copy()
        case {"$items": items}:
            return dict(_join(items, tensors))
        case dict():
            return {key: _join(value, tensors) for key, value in tree.items()}
        case list():
            return [_join(value, tensors) for value in tree]
    return tree
