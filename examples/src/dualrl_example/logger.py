import csv
from pathlib import Path

from dualrl_plugins import Logger


class CsvLogger(Logger):
    """Appends a row of step, name and value to `path` for each metric."""

    def __init__(self, path: str = "metrics.csv") -> None:
        super().__init__()
        self.path = Path(path)

    def log(self, metrics: dict[str, float], step: int) -> None:
        with self.path.open("a", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows((step, name, value) for name, value in metrics.items())
