"""Writing a file so that a crash or a full disk leaves the old one whole."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` only once the block has ended without error.

    As with a plain write, a link is followed, and the file keeps its mode and its group.
    """
    path = Path(path).expanduser()
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():  # before there is anything to read
                _copy_access(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _copy_access(source: Path, target: Path) -> None:
    if hasattr(os, "chown"):
        with suppress(OSError):  # only its members may give a file to a group
            os.chown(target, -1, source.stat().st_gid)
    with suppress(OSError):  # some file systems have no modes
        shutil.copymode(source, target)
