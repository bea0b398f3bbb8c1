"""Settings that change as training goes on."""

from collections.abc import Callable, Sequence

from dualrl_plugins.core.checks import check_number

INTERVALS = 1000


class Schedule:
    """A non-negative function of the progress remaining, which falls from 1 to 0 as in Stable-Baselines3.

    A function is tabulated and then interpolated, so that a saved model holds numbers and no code.
    """

    def __init__(self, name: str, values: float | Callable[[float], float] | Sequence[float]) -> None:
        if callable(values):
            values = [float(values(point / INTERVALS)) for point in range(INTERVALS + 1)]
        listed = values if isinstance(values, list | tuple) and values else [values]
        self.values = [check_number(name, value) for value in listed]

    def __call__(self, progress_remaining: float) -> float:
        last = len(self.values) - 1
        position = min(max(progress_remaining, 0.0), 1.0) * last
        below = int(position)
        return self.values[below] + (position - below) * (
            self.values[min(below + 1, last)] - self.values[below]
        )


def data_decay(n_rows: int, full_until: int, least: float) -> float:
    """1 up to `full_until` rows, then falling as 1/√rows to `least`, since a new row matters ever less."""
    return min(max((full_until / max(n_rows, 1)) ** 0.5, least), 1.0)
