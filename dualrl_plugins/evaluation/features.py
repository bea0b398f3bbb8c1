"""Fixed features of observations and actions, and least squares on them."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from dualrl_plugins.core.spaces import is_finite
from dualrl_plugins.data.fields import in_chunks
from dualrl_plugins.data.replay import as_tensors
from dualrl_plugins.nn.scaling import make_scaler

CPU = torch.device("cpu")
WIDEST = 64  # wider inputs, such as images, are projected at random to this many columns
CATEGORY_SIZE = 2.0  # so that two categories lie further apart than any two steps that count as alike
MAX_WAVES, ROWS_PER_WAVE, MAX_FITTED_ROWS = 512, 4, 20_000
FREQUENCIES = (0.7, 3.0)  # radians over a typical distance in the data
PENALTIES = np.logspace(-10, 0, 21)


class Encoder:
    """Maps elements of a space to points with coordinates of order 1."""

    def __init__(self, space: spaces.Space, examples: Any, rng: np.random.Generator) -> None:
        self._scaler = make_scaler(space, keep_images=True)
        self._scaler.fit(as_tensors(examples, CPU))
        self._space, self._projection = space, None
        if (width := spaces.flatdim(self._scaler.space)) > WIDEST:
            self._projection = torch.tensor(rng.standard_normal((width, WIDEST), np.float32) / WIDEST**0.5)

    def __call__(self, elements: Any) -> np.ndarray:
        return in_chunks(self._encode, elements)

    def _encode(self, elements: Any) -> np.ndarray:
        scaled = self._scaler(as_tensors(elements, CPU))
        parts = [(self._space, scaled)]
        if isinstance(self._space, spaces.Dict):
            parts = [(space, scaled[key]) for key, space in self._space.items()]
        points = torch.cat(
            [part.flatten(1) * (CATEGORY_SIZE if is_finite(of) else 1) for of, part in parts], 1
        )
        return (points if self._projection is None else points @ self._projection).numpy()


class Regression:
    """Ridge regression on the inputs and on random waves of them.

    Each column of `targets` takes the one of `penalties` with the least generalised cross-validation error.
    """

    def __init__(
        self,
        inputs: np.ndarray,
        targets: np.ndarray,
        rng: np.random.Generator,
        penalties: np.ndarray = PENALTIES,
    ) -> None:
        chosen = rng.permutation(len(inputs))[:MAX_FITTED_ROWS]
        inputs, targets = inputs[chosen], targets[chosen]
        (n_rows, width), n_waves = inputs.shape, min(MAX_WAVES, len(inputs) // ROWS_PER_WAVE)
        frequencies = np.geomspace(*FREQUENCIES, n_waves) / (np.sqrt(inputs.var(axis=0).sum()) or 1.0)
        self._waves = torch.tensor(rng.standard_normal((width, n_waves)) * frequencies).float()
        self._phases = torch.tensor(rng.uniform(0, 2 * np.pi, n_waves)).float()
        self._mean = targets.mean(axis=0)

        features, centred = self._features(inputs), targets - self._mean
        spectrum, basis = np.linalg.eigh(features.T @ features / n_rows)
        moments = basis.T @ (features.T @ centred) / n_rows
        gains = 1 / (spectrum.clip(min=0) + penalties[:, None])  # (penalties, features)
        errors = (centred**2).mean(axis=0) - (gains * (2 - spectrum * gains)) @ moments**2
        freedom = (1 - (gains @ spectrum + 1) / n_rows).clip(min=1e-9)
        best = (errors / freedom[:, None] ** 2).argmin(axis=0)
        self._weights = basis @ (gains[best].T * moments)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return in_chunks(lambda chunk: self._features(chunk) @ self._weights, inputs) + self._mean

    def _features(self, inputs: np.ndarray) -> np.ndarray:
        points = torch.from_numpy(inputs).float()
        waves = torch.addmm(self._phases, points, self._waves).cos_().mul_(max(len(self._phases), 1) ** -0.5)
        return torch.cat([waves, points, torch.ones(len(points), 1)], 1).double().numpy()
