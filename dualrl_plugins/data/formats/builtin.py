"""The built-in formats. Each takes a path, and gives None if that is not in its format."""

import zipfile
from pathlib import Path
from typing import Any

from dualrl_plugins.core.extras import import_extra
from dualrl_plugins.core.hookspecs import Factories, hookimpl
from dualrl_plugins.data.formats import hdf5, minari, npz
from dualrl_plugins.data.formats.layout import Arrays

JSON = (".json", ".jsonl", ".ndjson")


@hookimpl
def dualrl_formats() -> Factories:
    readers = (_npz, _hdf5, _minari, _csv, _lerobot, _parquet, _rllib, _json)
    return {reader.__name__.removeprefix("_"): reader for reader in readers}


def _needing_arrow(module: str) -> Any:
    return import_extra(f"{__package__}.{module}", "data")


def _files(path: Path, *suffixes: str) -> list[Path]:
    if path.is_dir():
        return _needing_arrow("tables").files_in(path, *suffixes)
    return [path] * (path.suffix.lower() in suffixes)


def _npz(path: Path) -> Arrays | None:
    fits = path.is_file() and (
        path.suffix.lower() == ".npz" or (not path.suffix and zipfile.is_zipfile(path))
    )
    return Arrays(npz.read(path)) if fits else None


def _hdf5(path: Path) -> Arrays | None:
    return Arrays(hdf5.read(path)) if path.is_file() and path.suffix.lower() in (".hdf5", ".h5") else None


def _minari(path: Path) -> Arrays | None:
    fits = any((folder / "metadata.json").is_file() for folder in (path, path / "data"))
    return Arrays(minari.read(path)) if fits else None


def _csv(path: Path) -> Any:
    fits = path.is_file() and path.suffix.lower() in (".csv", ".tsv")
    return _needing_arrow("delimited").CsvTable(path) if fits else None


def _lerobot(path: Path) -> Any:
    """Versions 2 and 3 keep the frames under `data`, and other Parquet files under `meta`."""
    return _parquet(path / "data") if (path / "meta" / "info.json").is_file() else None


def _parquet(path: Path) -> Any:
    files = _files(path, ".parquet", ".pq")
    return _needing_arrow("tables").ParquetTable(path, files) if files else None


def _rllib(path: Path) -> Any:
    files = _files(path, *JSON)
    return _needing_arrow("rllib").read_batches(path, files) if files else None


def _json(path: Path) -> Any:
    files = _files(path, *JSON)
    return _needing_arrow("tables").read_json(path, files) if files else None
