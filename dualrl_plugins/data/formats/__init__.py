"""Finds the reader for a path. No built-in reader unpickles, imports or downloads anything."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dualrl_plugins.core import registry
from dualrl_plugins.core.extras import import_extra
from dualrl_plugins.data.fields import Fields
from dualrl_plugins.data.formats import builtin, minari, npz
from dualrl_plugins.data.formats.layout import Arrays
from dualrl_plugins.data.formats.options import Options


def is_table(rows: Any, space: Any = None) -> bool:
    """Whether `rows` is a data frame, an Arrow table or, unless `space` has keys, a dict of columns."""
    return hasattr(rows, "columns") or (isinstance(rows, dict) and not isinstance(space, Mapping))


def open_log(source: str | os.PathLike[str]) -> Any:
    """What the first format that knows `source` makes of it. Other plugins' formats are asked first."""
    path = Path(source).expanduser()
    if not path.exists():
        if not minari.is_id(str(source)):
            raise FileNotFoundError(f"There is no file or folder {path}.")
        path = minari.locate(str(source))
    formats = registry.host().parts("format")
    for part in sorted(formats, key=lambda part: part.factory.__module__ == builtin.__name__):
        if (log := part.factory(path)) is not None:
            return log
    raise ValueError(
        f"{path} is in no known format. The formats are: {', '.join(registry.available('format'))}."
    )


def read(source: str | os.PathLike[str], options: Options) -> Fields:
    log = open_log(source)
    if not isinstance(log, Arrays) and not hasattr(log, "episode_ends"):
        return read_frame(log, options)
    if options.columns:
        raise ValueError(f"columns= is for tables, and {source} is not one.")
    return log if isinstance(log, Arrays) else dict(log._fields)


def read_frame(frame: Any, options: Options) -> Fields:
    from dualrl_plugins.data.formats.frames import read_table
    from dualrl_plugins.data.formats.tables import Table

    return read_table(frame if isinstance(frame, Table) else Table(frame), options)


def decisions() -> Any:
    """The module that reads rows for a model. It needs Arrow, which is optional and slow to import."""
    return import_extra("dualrl_plugins.data.decisions", "data")


def write(path: str | os.PathLike[str], fields: Fields) -> None:
    path = Path(path).expanduser()
    if path.suffix.lower() not in ("", ".npz"):
        raise ValueError(f"A dataset is saved as .npz, not as {path.suffix}.")
    npz.write(path, fields)
