"""The demo's log: daily watering of fields, by a rule that ignores the forecast."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.fitting.search import fit

COLUMNS = ("soil_moisture", "temperature", "rain_forecast")
LABELS = np.array(["0 mm", "3 mm", "6 mm"])
WATER = np.array([0.0, 0.15, 0.3])
GAMMA, N_FIELDS, N_DAYS, N_TRUE_FIELDS = 0.9, 200, 40, 2000

type Rule = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def habit(fields: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Water well once the soil is dry, and on three days in ten do anything."""
    anything = rng.integers(len(WATER), size=len(fields))
    return np.where(rng.random(len(fields)) < 0.3, anything, 2 * (fields[:, 0] < 0.35))


def season(rule: Rule, n_fields: int, n_days: int, seed: int) -> list[np.ndarray]:
    """Observations, actions, rewards and next observations, each by field and day."""
    rng = np.random.default_rng(seed)

    def morning(moisture: np.ndarray) -> np.ndarray:
        return np.column_stack([moisture, rng.normal(22, 5, n_fields), rng.random(n_fields)])

    fields, days = morning(rng.uniform(0.2, 0.8, n_fields)), []
    for _ in range(n_days):
        (moisture, temperature, forecast), action = fields.T, rule(fields, rng)
        rain = 0.25 * (rng.random(n_fields) < forecast**3)
        moisture = (moisture + WATER[action] + rain - temperature / 150).clip(0, 1)
        growth = 10 * np.exp(-(((moisture - 0.55) / 0.2) ** 2)) + rng.normal(0, 1, n_fields)
        days.append((fields, action, growth - 8 * WATER[action], fields := morning(moisture)))
    return [np.stack(part, axis=1) for part in zip(*days, strict=True)]


def true_return(rule: Rule) -> float:
    return float(season(rule, N_TRUE_FIELDS, 100, 0)[2].mean(axis=0) @ GAMMA ** np.arange(100))


def watering(out: Path, seed: int) -> str:
    """Fits a policy, saves it with its report, and says how the estimate compares with the truth."""
    seen, actions, rewards, following = (
        part.reshape(-1, *part.shape[2:]) for part in season(habit, N_FIELDS, N_DAYS, seed)
    )
    table = dict(zip(COLUMNS, seen.T, strict=True)) | {"action": LABELS[actions], "reward": rewards}
    table |= {f"next_{name}": values for name, values in zip(COLUMNS, following.T, strict=True)}
    table["truncated"] = np.arange(len(rewards)) % N_DAYS == N_DAYS - 1
    names = {"observations": list(COLUMNS), "next_observations": [f"next_{name}" for name in COLUMNS]}
    result = fit(Dataset.from_frame(table, columns=names), GAMMA, seed, updates=600)
    result.save(out)
    gain = true_return(lambda fields, _: result.model.predict(fields, deterministic=True)[0]) - true_return(
        habit
    )
    return f"{result.summary} The true gain is {gain:+.1f}."
