"""A run's folder. Whenever the process dies, what is there is enough to go on."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dualrl_plugins.core.files import atomic_write
from dualrl_plugins.runs.settings import Settings, read_settings, to_toml

Row = dict[str, Any]

WALL, CPU = "time/learning_seconds", "time/learning_cpu_seconds"


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.config = self.path / "config.toml"
        self.model = self.path / "model.zip"
        self.metrics = self.path / "metrics.jsonl"
        self.result = self.path / "result.json"  # written last, so it marks a finished run
        self._state = self.path / ".state.json"
        self._unwritten, self._written = b"", 0

    def taken(self) -> bool:
        return any(path.exists() for path in (self.config, self.model, self.metrics, self.result))

    @contextmanager
    def locked(self, wait: bool = False) -> Iterator[None]:
        """Keep other processes out. The lock ends with its process, however that ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / ".lock").acquire(blocking=wait)
        except Timeout:
            raise ValueError(f"Another process is training in {self.path}.") from None
        with held:
            yield

    def read_config(self) -> Settings:
        return read_settings(self.config)

    def write_config(self, settings: Settings) -> None:
        write_text(self.config, to_toml(settings))

    def read_state(self) -> Row:
        return json.loads(self._state.read_bytes()) if self._state.exists() else {}

    def write_state(self, state: Row) -> None:
        write_text(self._state, json.dumps(state))

    def read_result(self) -> Row | None:
        return json.loads(self.result.read_bytes()) if self.result.exists() else None

    def write_result(self, result: Row) -> None:
        write_text(self.result, json.dumps(result, indent=2) + "\n")

    def read_metrics(self) -> list[Row]:
        """The rows that were written whole."""
        lines = self.metrics.read_bytes().split(b"\n")[:-1] if self.metrics.exists() else []
        return [json.loads(line) for line in lines]

    def rewind(self, rows: list[Row]) -> None:
        """Keep only these rows, and clear away what a killed or finished run left."""
        self.result.unlink(missing_ok=True)
        for file in (self.config, self.model, self.metrics, self.result, self._state):
            for partial in self.path.glob(f".{file.name}.*.partial"):
                partial.unlink()
        write_text(self.metrics, "".join(json.dumps(row) + "\n" for row in rows))
        self._written = self.metrics.stat().st_size

    def clear_if_empty(self) -> None:
        """Free the folder of a run that failed before it had anything to keep."""
        if not self.model.exists() and not self.read_metrics():
            for file in (self.metrics, self.config, self._state):
                file.unlink(missing_ok=True)

    def append(self, row: Row) -> None:
        """Add a row. While the disk is full, rows wait in memory."""
        self._unwritten += json.dumps(row).encode() + b"\n"
        with suppress(OSError):
            self.flush()

    def flush(self) -> None:
        with self.metrics.open("r+b") as file:
            file.seek(self._written)  # over whatever part of a row a full disk let through
            file.write(self._unwritten)
        self._unwritten, self._written = b"", self._written + len(self._unwritten)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def find_runs(path: str | os.PathLike[str]) -> list[RunFolder]:
    """The run in `path`, or every run below it."""
    runs = [RunFolder(file.parent) for file in sorted(Path(path).rglob("metrics.jsonl"))]
    if not (runs := [run for run in runs if run.config.exists()]):
        raise ValueError(f"There is no run in {path}. `dualrl train --out` makes one.")
    return runs
