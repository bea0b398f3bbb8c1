"""HDF5 files laid out as D4RL's: one array per field, or a group of them for Dict observations."""

from pathlib import Path
from typing import Any

from dualrl_plugins.core.extras import import_extra
from dualrl_plugins.data.fields import Fields
from dualrl_plugins.data.formats.guards import RefusedError, check_fits, reading
from dualrl_plugins.data.formats.layout import array_field, gather, mark_episodes


def read(path: Path) -> Fields:
    h5py = import_extra("h5py", "data")
    with reading(path), h5py.File(path, "r") as file:
        keys, sizes = list(file), {key: size for key, size in array_sizes(file).items() if array_field(key)}
        check_fits(path, sizes)
        arrays = {}
        for key in sizes:
            with reading(f"{key} in {path}"):
                arrays[key] = file[key][()]
    return mark_episodes(gather(arrays, keys))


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
