"""A run's folder. Whenever the process dies, what is there is enough to go on."""

import json
import os
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dualrl_plugins.core.files import atomic_write
from dualrl_plugins.runs.settings import Settings, read_settings, to_toml

Row = dict[str, Any]

WALL, CPU = "time/learning_seconds", "time/learning_cpu_seconds"
RESCUED = "rescued.json"  # in a model file that a full disk sent elsewhere: the rest of its run


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.model = self.path / "model.zip"
        self.metrics = self.path / "metrics.jsonl"
        self.result = self.path / "result.json"  # written last, so it marks a finished run
        self._state = self.path / ".state.json"
        self._unwritten, self._written = b"", 0
        self._rows: list[Row] = []

    @property
    def config(self) -> Path:
        """`config.toml`, unless the user had a file of that name here before there was a run."""
        usual, other = self.path / "config.toml", self.path / "config.resolved.toml"
        foreign = usual.exists() and not (self._state.exists() or self.metrics.exists())
        return other if foreign or other.exists() else usual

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
        """A config that someone has edited stays if it still holds, and is else kept beside the new one."""
        if (file := self.config).exists():
            if (stored := self.read_config()) == settings:
                return
            if file.read_bytes() != to_toml(stored).encode():
                shutil.copy(file, self._unused("config.edited-{}.toml"))
        write_text(file, to_toml(settings))

    def read_state(self) -> Row:
        return _parse(self._state.read_bytes(), self._state) if self._state.exists() else {}

    def write_state(self, state: Row) -> None:
        write_text(self._state, json.dumps(state))

    def read_result(self) -> Row | None:
        return _parse(self.result.read_bytes(), self.result) if self.result.exists() else None

    def write_result(self, result: Row) -> None:
        write_text(self.result, json.dumps(result, indent=2) + "\n")

    def read_metrics(self) -> list[Row]:
        """The rows that were written whole."""
        lines = self.metrics.read_bytes().split(b"\n")[:-1] if self.metrics.exists() else []
        return [_parse(line, f"Line {number} of {self.metrics}") for number, line in enumerate(lines, 1)]

    def check_model(self) -> None:
        try:
            with zipfile.ZipFile(self.model) as model:
                if (member := model.testzip()) is not None:
                    raise zipfile.BadZipFile(f"{member} fails its checksum")
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise ValueError(f"{self.model} is damaged: {error}.") from None

    def pack_into(self, model: Path, result: Row | None) -> None:
        """Add what this folder had no room for to a model file, which then carries the whole run."""
        with zipfile.ZipFile(model, "a") as archive:
            archive.writestr(RESCUED, json.dumps({"rows": self._rows, "result": result}))

    def unpack(self) -> None:
        """The inverse of `pack_into`, once that file has been moved here."""
        if zipfile.is_zipfile(self.model) and (packed := zipfile.Path(self.model, RESCUED)).exists():
            self.check_model()
            run = _parse(packed.read_bytes(), self.model)
            self.rewind(run["rows"])
            if run["result"] is not None:
                self.write_result(run["result"])

    def set_aside(self) -> Path:
        """Move the model to a new folder below this one, beside a copy of its metrics."""
        (attempt := self._unused("attempt-{}")).mkdir()
        if self.metrics.exists():
            shutil.copy(self.metrics, attempt)
        self.model.rename(attempt / self.model.name)
        return attempt

    def _unused(self, pattern: str) -> Path:
        return next(path for number in count(1) if not (path := self.path / pattern.format(number)).exists())

    def rewind(self, rows: list[Row]) -> None:
        """Keep only these rows, and clear away what a killed or finished run left."""
        self.result.unlink(missing_ok=True)
        for file in (self.config, self.model, self.metrics, self.result, self._state):
            for partial in self.path.glob(f".{file.name}.*.partial"):
                partial.unlink()
        write_text(self.metrics, "".join(json.dumps(row) + "\n" for row in rows))
        self._rows, self._written = list(rows), self.metrics.stat().st_size

    def clear_if_empty(self) -> None:
        """Free the folder of a run that failed before it had anything to keep."""
        if not self.model.exists() and not self.read_metrics():
            for file in (self.metrics, self._state, self.config):
                file.unlink(missing_ok=True)

    def append(self, row: Row) -> None:
        """Add a row. While the disk is full, rows wait in memory."""
        self._rows.append(row)
        self._unwritten += json.dumps(row).encode() + b"\n"
        with suppress(OSError):
            self.flush()

    def flush(self) -> None:
        with self.metrics.open("r+b") as file:
            file.seek(self._written)  # over whatever part of a row a full disk let through
            file.write(self._unwritten)
        self._unwritten, self._written = b"", self._written + len(self._unwritten)


def _parse(content: bytes, source: Path | str) -> Row:
    with suppress(ValueError):
        if isinstance(row := json.loads(content), dict):
            return row
    raise ValueError(f"{source} is damaged: it is not a JSON object.")


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def find_runs(path: str | os.PathLike[str]) -> list[RunFolder]:
    """The run in `path`, or every run below it."""
    runs = [RunFolder(file.parent) for file in sorted(Path(path).expanduser().rglob("metrics.jsonl"))]
    if not (runs := [run for run in runs if run.config.exists()]):
        raise ValueError(f"There is no run in {path}. `dualrl train --out` makes one.")
    return runs
