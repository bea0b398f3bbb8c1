"""What the commands print. It is plain text, so nothing that a user wrote is ever read as markup."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any


def watched() -> bool:
    """Whether to show progress bars, which would only clutter a log file."""
    return sys.stderr.isatty()


def one_line(text: object) -> str:
    """Without line breaks, or the colour codes that Gymnasium puts in its messages."""
    return " ".join(re.sub(r"\x1b\[[\d;]*m", "", str(text)).split())


def describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return one_line(f"{error.filename}: {error.strerror}.")
    if isinstance(error, ValueError | OSError | ImportError):
        return one_line(error)
    return one_line(f"{type(error).__name__}: {error} (DUALRL_TRACEBACK=1 shows where)")


def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Warning: {one_line(message)}", file=sys.stderr)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths, strict=False)).rstrip())


def print_metrics(metrics: Mapping[str, float]) -> None:
    rows = sorted(metrics.items())
    print_table([[name, f"{value:,}" if isinstance(value, int) else f"{value:.6g}"] for name, value in rows])
