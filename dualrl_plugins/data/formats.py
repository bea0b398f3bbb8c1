"""Chooses the reader for a path."""

import os
from pathlib import Path

from dualrl_plugins.data import npz
from dualrl_plugins.data.fields import Fields

write = npz.write


def read(source: str | os.PathLike[str]) -> Fields:
    return npz.read(Path(source))
