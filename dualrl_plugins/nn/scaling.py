"""Observations and actions, to and from the units that networks work in."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from torch import Tensor, nn

from dualrl_plugins.core.spaces import Indexer, is_finite
from dualrl_plugins.core.strays import usual_range

FITTING_ROWS = 100_000  # enough for a mean and a spread, however large the data
MAX_WHITENED = 256  # columns. Beyond, the matrix would cost more than the networks
MAX_GAIN = 10
MIN_LIMIT = 10
IDLE = 0.03  # of the spread. A column that typically varies less only jitters between its events
SPREAD_PER_DEVIATION = 1.4826  # a normal's standard deviation over its median absolute deviation


class Scaler(nn.Module):
    """Maps a batch of raw observations to float32 inputs of order 1, which lie in `self.space`."""

    space: spaces.Space

    def fit(self, observations: Any, *, widen: bool = False) -> None:
        """Learn the scaling from data. `widen` changes it only as far as the data has outgrown it."""

    def whiten(self, observations: Any) -> None:
        """After `fit`, magnify the directions in which typical rows hardly vary."""


class Standardise(Scaler):
    mean: Tensor
    spread: Tensor
    limit: Tensor  # in spreads. A reading beyond it is a stray, such as -9999, and counts as being at it
    whitening: Tensor | None
    reach: Tensor  # the largest root mean square of each whitened output

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        size = spaces.flatdim(space)
        self.space = spaces.Box(-np.inf, np.inf, (size,))
        # A large offset must come off before float64 observations are rounded to float32.
        dtype = torch.float64 if np.result_type(space.dtype, np.float32) == np.float64 else torch.float32
        self.register_buffer("mean", torch.zeros(size, dtype=dtype))
        self.register_buffer("spread", torch.ones(size, dtype=dtype))
        self.register_buffer("limit", torch.tensor([[-torch.inf], [torch.inf]]).repeat(1, size))
        self.register_buffer("whitening", None)
        self.register_buffer("reach", None)

    def fit(self, observations: Tensor, *, widen: bool = False) -> None:
        values = _sample(observations, FITTING_ROWS).double()
        low, high = (values.new_tensor(bound) for bound in usual_range(values.cpu().numpy()))
        values = values.clamp(low, high)
        if not widen:
            self.mean.copy_(values.mean(0))
        spread = (values - self.mean).square().mean(0).sqrt()
        # A column keeps its units, with a spread of 1, for as long as it is constant.
        spread = spread.maximum(self.spread.where(self.spread != 1, 0.0) * widen)
        rounding = 8 * torch.finfo(self.mean.dtype).eps * self.mean.abs()
        spread = torch.where(spread > rounding / 64, spread.maximum(rounding), rounding.clamp(min=1))
        growth = spread / self.spread
        self.spread.copy_(spread)
        self.limit[0] = (2 * (low - self.mean) / spread).clamp(max=-MIN_LIMIT)
        self.limit[1] = (2 * (high - self.mean) / spread).clamp(min=MIN_LIMIT)
        if self.whitening is not None:  # only outputs are rescaled, so what cancelled in them still does
            self.whitening.mul_(growth[:, None] / growth.clamp(max=1))
            self.whitening.div_((self._output_sizes(values) / self.reach).clamp(min=1))

    def whiten(self, observations: Tensor) -> None:
        """A network is slow to see a difference of correlated columns, or a column that outliers squash."""
        if len(self.mean) > MAX_WHITENED:
            return
        values = self._standardised(_sample(observations, FITTING_ROWS // 5)).double()
        typical = SPREAD_PER_DEVIATION * _median((values - _median(values)).abs())
        typical = typical.where(typical > IDLE, 1.0).clamp(max=1)
        unit = nn.functional.normalize(values - values.mean(0), dim=0, eps=1e-6)
        variances, axes = torch.linalg.eigh((unit.T @ unit).fill_diagonal_(1) * typical.outer(typical))
        # Few rows leave some directions thin by chance.
        gains = (variances + MAX_GAIN**-2 + unit.any(0).sum() / len(values)).rsqrt()
        self.whitening = (axes * gains @ axes.T).float()
        self.reach = self._output_sizes(_sample(observations, FITTING_ROWS)).clamp(min=1)

    def _output_sizes(self, observations: Tensor) -> Tensor:
        return self.forward(observations).square().mean(0).sqrt()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if prefix + "mean" in state:  # the saved scaler decides whether there is whitening
            size = len(self.mean)
            for name, shape in (("whitening", (size, size)), ("reach", (size,))):
                room = torch.empty(shape, device=self.mean.device)
                setattr(self, name, room if prefix + name in state else None)
        super()._load_from_state_dict(state, prefix, *rest)

    def _standardised(self, rows: Tensor) -> Tensor:
        return ((rows - self.mean) / self.spread).float().clamp(*self.limit.unbind())

    def forward(self, observations: Tensor) -> Tensor:
        if observations.dim() != 2:
            observations = observations.reshape(observations.shape[0], -1)
        scaled, whitening = self._standardised(observations), self.whitening
        return scaled if whitening is None else scaled @ whitening


def _median(rows: Tensor) -> Tensor:
    return rows.quantile(0.5, 0, interpolation="lower")  # `median` has no deterministic CUDA kernel


def _sample(observations: Tensor, most: int) -> Tensor:
    """At most that many evenly spaced rows, flattened."""
    rows = observations[:: len(observations) // most + 1]
    return rows.reshape(len(rows), -1)


class OneHot(Scaler):
    part: Tensor
    value: Tensor

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        layout = Indexer(space)
        parts = enumerate(zip(layout.starts.tolist(), layout.sizes, strict=True))
        columns = [(index, start + k) for index, (start, size) in parts for k in range(size)]
        self.space = spaces.Box(0, 1, (len(columns),))
        for name, column in zip(("part", "value"), torch.tensor(columns).T, strict=True):
            self.register_buffer(name, column.contiguous(), persistent=False)

    def forward(self, observations: Tensor) -> Tensor:
        return (observations.reshape(observations.shape[0], -1)[:, self.part] == self.value).float()


class Pixels(Scaler):
    """Bytes to [0, 1], channels first."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self._axes = (0, 1, 2, 3) if is_image_space_channels_first(space) else (0, 3, 1, 2)
        self.space = spaces.Box(0, 1, tuple(space.shape[axis - 1] for axis in self._axes[1:]))

    def forward(self, observations: Tensor) -> Tensor:
        return observations.permute(self._axes) / 255.0


class ByKey(Scaler):
    def __init__(self, space: spaces.Dict) -> None:
        super().__init__()
        self._keys = list(space)
        scalers = [make_scaler(part, keep_images=True) for part in space.values()]
        self.scalers = nn.ModuleList(scalers)
        self.space = spaces.Dict([(key, one.space) for key, one in zip(self._keys, scalers, strict=True)])

    def fit(self, observations: dict[str, Tensor], *, widen: bool = False) -> None:
        scaler: Any
        for key, scaler in zip(self._keys, self.scalers, strict=True):
            scaler.fit(observations[key], widen=widen)

    def forward(self, observations: dict[str, Tensor]) -> dict[str, Tensor]:
        return {key: scaler(observations[key]) for key, scaler in zip(self._keys, self.scalers, strict=True)}


def make_scaler(space: spaces.Space, *, keep_images: bool = False) -> Scaler:
    if isinstance(space, spaces.Dict):
        return ByKey(space)
    if is_finite(space):
        return OneHot(space)
    if isinstance(space, spaces.Box) and keep_images and is_image_space(space):
        return Pixels(space)
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return Standardise(space)
    raise ValueError(f"Networks cannot read the observation space {space}. Flatten it, or make it a Dict.")
