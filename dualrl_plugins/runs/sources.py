"""Which data a run used."""

import functools
import hashlib
import re
from contextlib import suppress
from pathlib import Path

from dualrl_plugins.runs.settings import Settings

DATA = ("dataset", "supplementary")
DRAWN = re.compile(r"(uniform|random):([\d_]+)")


def with_absolute_paths(settings: Settings) -> Settings:
    """So that a run can be resumed, or sent to a worker, from another directory."""
    paths = {name: Path(settings[name]).expanduser() for name in DATA if isinstance(settings.get(name), str)}
    return settings | {name: str(path.absolute()) for name, path in paths.items() if path.exists()}


def fingerprints(settings: Settings) -> Settings:
    """A digest of each file, folder or Minari dataset that the settings name."""
    paths = {name: _locate(settings[name]) for name in DATA if settings.get(name)}
    return {name: _fingerprint(path) for name, path in paths.items() if path.exists()}


def _locate(source: str) -> Path:
    if not (Path(source).exists() or DRAWN.fullmatch(source)):
        from dualrl_plugins.data.formats import minari

        with suppress(FileNotFoundError):  # loading it will say so
            if minari.is_id(source):
                return minari.locate(source)
    return Path(source)


def _fingerprint(path: Path) -> str:
    if path.is_file():
        status = path.stat()
        return _digest(path, status.st_mtime_ns, status.st_ctime_ns, status.st_size)
    items = [item for item in sorted(path.iterdir()) if item.exists() and not item.name.startswith(".")]
    return hashlib.sha256(repr([(item.name, _fingerprint(item)) for item in items]).encode()).hexdigest()


@functools.cache
def _digest(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
