"""Which data a run used."""

import functools
import hashlib
from pathlib import Path

from dualrl_plugins.runs.settings import Settings

DATA = ("dataset", "supplementary")


def with_absolute_paths(settings: Settings) -> Settings:
    """So that a run can be resumed, or sent to a worker, from another directory."""
    paths = {name: Path(settings[name]).expanduser() for name in DATA if isinstance(settings.get(name), str)}
    return settings | {name: str(path.absolute()) for name, path in paths.items() if path.exists()}


def fingerprints(settings: Settings) -> Settings:
    """A digest of each data file that the settings name."""
    paths = {name: Path(settings[name]) for name in DATA if settings.get(name)}
    return {
        name: _digest(path, path.stat().st_mtime_ns, path.stat().st_size)
        for name, path in paths.items()
        if path.is_file()
    }


@functools.cache
def _digest(path: Path, _modified: int, _size: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
