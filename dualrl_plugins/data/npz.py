"""NumPy archives."""

import json
import os
from pathlib import Path

import numpy as np

from dualrl_plugins.data.fields import Fields, leaves
from dualrl_plugins.files import atomic_write
from dualrl_plugins.spaces import space_from_json, space_to_json

FORMAT_VERSION = 1
HEADER = "dualrl"
SPACES = ("observation_space", "action_space")


def write(path: str | os.PathLike[str], fields: Fields) -> None:
    header, arrays = {"version": FORMAT_VERSION}, {}
    for name, value in fields.items():
        if isinstance(value, np.ndarray | dict):
            arrays.update(leaves(value, name))
        else:
            header[name] = space_to_json(value) if name in SPACES else value
    with atomic_write(path) as file:
        np.savez(file, **arrays, **{HEADER: np.array(json.dumps(header))})


def read(path: Path) -> Fields:
    with np.load(path, allow_pickle=False) as archive:
        fields = dict(archive)
    header = json.loads(str(fields.pop(HEADER, "{}")))
    return fields | {
        name: space_from_json(value) if name in SPACES else value for name, value in header.items()
    }
