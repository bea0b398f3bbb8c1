"""What a quick look shows of a log, before any learning. Defaults follow it."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Space
from torch import Tensor

from dualrl_plugins.core.strays import reward_range
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.data.fields import take
from dualrl_plugins.nn.embedding import Embedding

MAX_STEPS, MIN_SHARE = 30, 0.02  # the share is of the rewards' variance
STRETCHES, STRETCH_ROWS, PROBES = 80, 200, 2000
BENDS = 200
LONG_EPISODES, EARLY = 0.95, 0.9  # a quantile over the rows, and a share of that length


def hidden_steps(log: Dataset, observation_space: Space, action_space: Space) -> int:
    """The number of lags at which what (s, a) leaves unexplained of a reward resembles a later one's.

    If the observation is the whole state, that is 0. A regression's own errors last too, but they are shared
    with the nearest row of another episode, so that likeness is taken off.
    """
    if log.rewards is None or log.n_episodes < 2:
        return 0
    rows = _stretches(len(log))
    rewards = torch.tensor(log.rewards[rows].clip(*reward_range(log.rewards[rows]))).double()
    inputs = _inputs(rows, (observation_space, log.observations), (action_space, log.actions))
    episodes = torch.tensor(np.searchsorted(log.episode_ends, rows))
    errors, _ = _regress(inputs, (rewards - rewards.mean()) / rewards.std().clamp(min=1e-30))

    probes = slice(None, None, len(rows) // PROBES + 1)
    distances = torch.cdist(inputs[probes], inputs).masked_fill_(episodes[probes, None] == episodes, np.inf)
    shared = (errors[probes] * errors[distances.argmin(1)]).mean().clamp(min=0)
    for lag in range(1, MAX_STEPS):
        paired = (episodes[lag:] == episodes[:-lag]) & torch.tensor(rows[lag:] - rows[:-lag] == lag)
        products = (errors[lag:] * errors[:-lag])[paired]
        if (
            len(products) < 2
            or products.mean() - shared < MIN_SHARE + 3 * products.std() / len(products) ** 0.5
        ):
            return lag - 1
    return MAX_STEPS - 1


def exploring_share(log: Dataset, observation_space: Space, action_space: Space) -> float:
    """The share of the actions' variance that the observations leave unexplained."""
    rows = _stretches(len(log))
    actions = _inputs(rows, (action_space, log.actions)).double()
    errors, freedom = _regress(_inputs(rows, (observation_space, log.observations)), actions)
    return float(errors.square().mean()) / freedom**2  # generalised cross-validation


def early_ends(log: Dataset) -> float:
    """The share of the rows whose episode terminates early. An end at a fixed horizon shows no failure."""
    if not log.n_episodes:
        return 0.0
    lengths = log.episode_lengths()
    horizon = np.quantile(lengths, LONG_EPISODES, weights=lengths, method="inverted_cdf")
    return float(lengths @ (log.terminations[log.episode_ends] & (lengths < EARLY * horizon)) / len(log))


def _stretches(count: int) -> np.ndarray:
    """Runs of consecutive rows, from all over the log."""
    starts = np.linspace(0, max(count - STRETCH_ROWS, 0), STRETCHES).astype(int)
    return np.unique((starts[:, None] + np.arange(STRETCH_ROWS)).clip(max=count - 1))


def _inputs(rows: np.ndarray, *fields: tuple[Space, Any]) -> Tensor:
    samples = [(space, take(field, rows)) for space, field in fields]
    joined = torch.cat([Embedding(space).fitted_to(sample).of_arrays(sample) for space, sample in samples], 1)
    return joined[:, joined.std(0) > 0]


def _regress(inputs: Tensor, targets: Tensor) -> tuple[Tensor, float]:
    """A ridge regression on random ReLU features: its errors, and the share of the rows' freedom it left."""
    extended = torch.column_stack([inputs, torch.ones(len(inputs))])
    directions = torch.randn(extended.shape[1], BENDS, generator=torch.Generator().manual_seed(0))
    features = torch.cat([extended, (extended @ directions / extended.shape[1] ** 0.5).relu()], 1).double()
    gram = features.T @ features + torch.eye(features.shape[1])
    inverse = gram.inverse()
    used = len(gram) - float(inverse.trace())
    return targets - features @ (inverse @ (features.T @ targets)), 1 - used / len(inputs)
