"""Follows the sizes of observations and rewards, as the data grows or is replaced on loading."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from dualrl_plugins.core.strays import reward_range
from dualrl_plugins.data.replay import Replay
from dualrl_plugins.interfaces.objective import Objective, Rewards
from dualrl_plugins.nn.policies import NeuralPolicy
from dualrl_plugins.solvers.log_traits import early_ends

REFIT_ROWS = 1000
UNIT_REWARDS = (0.0, 1.0)  # what an objective that reads none may pay itself


@dataclass
class Units:
    """The networks' value v stands for `zero` + `unit`·v. All are in the env's reward units."""

    unit: float = 1.0
    zero: float = 0.0
    lowest_reward: float = 0.0
    highest_reward: float = 0.0
    horizon: float = 1.0
    fitted_rows: int = 0
    early_ends: float = 0.0


class Scales:
    def __init__(self, policy: NeuralPolicy, objective: Objective) -> None:
        self._policy, self._objective = policy, objective
        self.units, self.reward_bounds = Units(), (-math.inf, math.inf)
        self.version = self._next_fit = 0
        self.keeps_scaling = False  # as a policy that came from another agent must

    def rewards(self, rewards: Tensor, discounts: Tensor) -> Tensor:
        """Moving the zero of values is shaping by a constant potential, so it changes no policy."""
        units = self.units
        return ((rewards - (1 - discounts.to(rewards.dtype)) * units.zero) / units.unit).float()

    def fit(self, replay: Replay) -> None:
        units, rows, online = self.units, replay.n_added, self._objective.progress.online
        if rows < self._next_fit:
            return
        # An agent that was loaded without its data waits for enough new rows to judge by.
        grown = rows > (min(units.fitted_rows, REFIT_ROWS) if online else units.fitted_rows)
        if grown and (online or not units.fitted_rows) and not self.keeps_scaling:
            policy, observations = self._policy, replay.data.observations
            policy.scaler.fit(observations, widen=bool(units.fitted_rows))
            if not online:  # later rows would leave the directions and the range that the first kept to
                policy.actor.fit(replay.data.actions)
                if self._objective.whitens and policy.extractor is None:  # which may pick columns
                    policy.scaler.whiten(observations)
        if not online:
            self._policy.actor.check_reach(replay.data.actions)
        self._fit_units(self._summarise(replay), grown)
        if replay.dataset is not None:
            units.early_ends = early_ends(replay.dataset)
        units.fitted_rows = max(rows, units.fitted_rows)
        self._objective.progress.rows.fill_(len(replay))
        self._next_fit = rows + min(rows // 4 + 1, REFIT_ROWS)
        self._announce()

    def _summarise(self, replay: Replay) -> Rewards:
        data, progress = replay.data, self._objective.progress
        ended = data.terminations.cpu().numpy()
        if progress.gamma == 1 and not ended.any() and not progress.online:
            raise ValueError("gamma=1 needs episodes that end, but no step in the data terminates.")
        horizon = len(ended) / max(ended.sum(), 1) if progress.gamma == 1 else 1 / (1 - progress.gamma)
        if "rewards" not in self._objective.needs:
            return Rewards(*UNIT_REWARDS, 1.0, horizon, 0.0, 1.0, 0.0)
        rewards = data.rewards.cpu().numpy().copy()
        if replay.n_offline:  # only a log has strays: an env's rewards are all real
            logged = rewards[: replay.n_offline]
            if math.isinf(self.reward_bounds[0]):  # the log never changes, so it is sorted once
                self.reward_bounds = reward_range(logged)
            logged.clip(*self.reward_bounds, out=logged)
        lost = np.where(ended, np.float32(1), np.float32(1 - progress.gamma))  # the share of the future
        level = float(
            rewards.mean(dtype=float) / max(lost.mean(dtype=float), 1 / len(lost) * (progress.gamma == 1))
        )
        returns = replay.dataset.episode_returns() if replay.dataset and replay.dataset.n_episodes else [0.0]
        size, spread = (
            math.sqrt(np.square(part).mean(dtype=float)) for part in (rewards, rewards - lost * level)
        )
        costs = ()
        if "costs" in self._objective.needs:
            costs = tuple(data.costs.reshape(len(rewards), -1).float().square().mean(0).sqrt().tolist())
        return Rewards(
            float(rewards.min()),
            float(rewards.max()),
            size,
            horizon,
            level,
            spread,
            float(np.ptp(returns)),
            costs,
        )

    def _fit_units(self, rewards: Rewards, grown: bool) -> None:
        units, (unit, zero) = self.units, self._objective.units(rewards)
        unit = unit or units.unit
        size, old_size = (
            max(-rewards.lowest, rewards.highest),
            max(-units.lowest_reward, units.highest_reward),
        )
        # A dataset given on loading may be in other units, to which the old values do not carry over.
        if not (self._objective.progress.online or old_size / 2 < size < 2 * old_size):
            units.lowest_reward = units.highest_reward = 0.0
        elif not grown and units.lowest_reward <= rewards.lowest and rewards.highest <= units.highest_reward:
            return
        if units.lowest_reward or units.highest_reward:
            moves_along = units.zero and not self._objective.progress.online  # with another dataset's level
            self._objective.rescale(units.unit / unit, 0.0 if moves_along else (units.zero - zero) / unit)
        units.unit, units.zero, units.horizon = unit, zero, rewards.horizon
        units.lowest_reward = min(rewards.lowest, units.lowest_reward)
        units.highest_reward = max(rewards.highest, units.highest_reward)

    def _announce(self) -> None:
        units, progress = self.units, self._objective.progress
        steps = 1 / (1 - progress.gamma) if progress.gamma < 1 else math.inf
        best = units.highest_reward and units.highest_reward * steps
        if "costs" in self._objective.needs:  # priced costs may be negative
            best = math.inf
        progress.value_unit.fill_(units.unit)
        progress.early_ends.fill_(units.early_ends)
        progress.max_value.fill_((best - units.zero) / units.unit)
        self.version += 1

    @property
    def value_span(self) -> float:
        """Roughly how far apart two returns can be, in the networks' units."""
        units = self.units
        return units.horizon * (1 + (units.highest_reward - units.lowest_reward) / units.unit)

    def state_dict(self) -> dict[str, Any]:
        return vars(self.units) | {"keeps_scaling": self.keeps_scaling}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = dict(state)
        self.keeps_scaling = state.pop("keeps_scaling")
        self.units, self._next_fit = Units(**state), 0
        self._announce()
