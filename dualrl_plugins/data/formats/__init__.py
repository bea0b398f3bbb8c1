"""Chooses the reader for a path. No reader unpickles, imports or downloads anything."""

import os
import zipfile
from pathlib import Path
from typing import Any

from dualrl_plugins.core.extras import import_extra
from dualrl_plugins.data.fields import Fields
from dualrl_plugins.data.formats import hdf5, minari, npz
from dualrl_plugins.data.formats.columns import ColumnMap

TABLES, HDF5 = (".csv", ".tsv", ".parquet"), (".hdf5", ".h5")


def read(source: str | os.PathLike[str], columns: ColumnMap | None) -> Fields:
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if not path.exists() and not minari.is_id(str(source)):
        raise FileNotFoundError(f"There is no file or folder {path}.")
    if path.is_file() and suffix in TABLES:
        return (_frames().read_parquet if suffix == ".parquet" else _frames().read_csv)(path, columns)
    if columns is not None:
        raise ValueError(f"columns= is for tables ({', '.join(TABLES)}), and {path} is not one.")
    if not path.is_file():
        return minari.read(path if path.exists() else minari.locate(str(source)))
    if suffix in HDF5:
        return hdf5.read(path)
    if suffix == ".npz" or (not suffix and zipfile.is_zipfile(path)):
        return npz.read(path)
    raise ValueError(f"{path} is in no known format. Use .npz, {', '.join(HDF5 + TABLES)} or Minari's.")


def read_frame(frame: Any, columns: ColumnMap | None) -> Fields:
    return _frames().read_frame(frame, columns)


def _frames() -> Any:
    import_extra("pyarrow", "data")
    from dualrl_plugins.data.formats import frames

    return frames


def write(path: str | os.PathLike[str], fields: Fields) -> None:
    path = Path(path).expanduser()
    if path.suffix.lower() not in ("", ".npz"):
        raise ValueError(f"A dataset is saved as .npz, not as {path.suffix}.")
    npz.write(path, fields)
