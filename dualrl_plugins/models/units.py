"""Transitions, to and from the units that an ensemble's networks work in."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from dualrl_plugins.data.replay import Transitions
from dualrl_plugins.models.columns import Columns
from dualrl_plugins.nn.actors import DiscreteActor
from dualrl_plugins.nn.replays import Snapshot

if TYPE_CHECKING:
    from dualrl_plugins.models.ensemble_settings import EnsembleSettings


class Units(Snapshot):
    """Standardises each input, each change of state and the reward. A constant column stays constant.

    `states` has the statistics of observations, and `targets` those of changes, rewards and terminations.
    """

    def __init__(self, states: Columns, targets: Columns, policy: Any, settings: EnsembleSettings) -> None:
        state_spread, spread = (columns.spread(settings.widest_range) for columns in (states, targets))
        space, actor = policy.observation_space, policy.actor
        self._choices = actor if isinstance(actor, DiscreteActor) else None
        if self._choices is None:
            centre, radius = actor.centre.cpu().numpy(), actor.radius.cpu().numpy()
        else:
            centre, radius = np.zeros(actor.size), np.ones(actor.size)
        # A large offset must come off before float64 observations are rounded to float32.
        precise = torch.float64 if space.dtype == np.float64 else torch.float32

        def tensor(values: np.ndarray | float, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=policy.device)

        self._input_mean = tensor(np.append(states.mean, centre), precise)
        self._input_gain = tensor(_inverse(np.append(state_spread, radius)))
        self._target_mean, self.target_spread = tensor(targets.mean[:-1]), tensor(spread[:-1])
        self._target_gain = tensor(_inverse(spread[:-1]))
        low, high = _widened(states, settings.state_margin)
        self._low = tensor(np.maximum(low, np.minimum(space.low.ravel(), states.low)), precise)
        self._high = tensor(np.minimum(high, np.maximum(space.high.ravel(), states.high)), precise)
        self._reward_range = [tensor(bound[-2]) for bound in _widened(targets, settings.reward_margin)]
        self.can_end = bool(targets.high[-1])
        # Where every step pays the same and episodes end, a bonus for novelty would only pay for failing.
        constant = abs(targets.mean[-2])
        self._reward_scale = tensor(spread[-2] or (constant * (not self.can_end) if constant else 1.0))

    @property
    def reward_scale(self) -> float:
        return float(self._reward_scale)

    def inputs(self, observations: Tensor, actions: Tensor) -> Tensor:
        if self._choices is not None:
            columns = torch.arange(self._choices.size, device=actions.device)  # `one_hot` would read back
            actions = (self._choices.from_env(actions)[:, None] == columns).float()
        joined = torch.cat([_as_rows(observations), _as_rows(actions)], dim=1)
        return (joined - self._input_mean).float() * self._input_gain

    def targets(self, rows: Transitions) -> Tensor:
        changes = rows.next_observations.to(self._low.dtype) - rows.observations
        targets = torch.cat([changes.reshape(len(changes), -1).float(), rows.rewards[:, None].float()], dim=1)
        return (targets - self._target_mean) * self._target_gain

    def outcomes(self, observations: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The next observations and the rewards that scaled `targets` stand for, kept near the data."""
        targets = torch.addcmul(self._target_mean, targets, self.target_spread)
        changes, rewards = targets.split_with_sizes([targets.shape[1] - 1, 1], dim=1)
        following = observations.reshape(changes.shape) + changes
        following.data.clamp_(self._low, self._high)  # unseen by gradients, whose clamp is slow
        return following.view_as(observations), rewards.view(-1).clamp(*self._reward_range)


def _as_rows(batch: Tensor) -> Tensor:
    return batch if batch.dim() == 2 else batch.reshape(batch.shape[0], -1)


def _inverse(spread: np.ndarray) -> np.ndarray:
    return np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-30)


def _widened(columns: Columns, share: float) -> tuple[np.ndarray, np.ndarray]:
    margin = share * (columns.high - columns.low)
    return columns.low - margin, columns.high + margin
