"""What every reader does about a file that is damaged or too large."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import psutil


class RefusedError(ValueError):
    """A reader's own verdict on a file, which `reading` passes on as it is."""


def check_fits(path: object, claimed_bytes: dict[str, int]) -> None:
    """Refuse a file whose arrays, going by its headers, would not fit in memory."""
    total, free = sum(claimed_bytes.values()), psutil.virtual_memory().available
    if total > free:
        largest = max(claimed_bytes, key=claimed_bytes.__getitem__)
        raise RefusedError(
            f"{path} claims {total / 2**30:,.1f} GiB, most of all in {largest}, "
            f"but only {free / 2**30:,.1f} GiB of memory is free."
        )


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Turns the many ways in which libraries fail on a damaged file into one error that names `what`."""
    try:
        yield
    except RefusedError, PermissionError:
        raise
    except (
        OSError,
        EOFError,
        ValueError,
        LookupError,
        TypeError,
        RuntimeError,
        AssertionError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise RefusedError(f"{what} is damaged or cut short: {error or type(error).__name__}") from error
