"""From fitted critics to intervals. Each check that the log fails makes them wider."""

import math
from typing import Any

import numpy as np
import torch
from scipy import special

from dualrl_plugins.evaluation.critics import LOG, POLICY
from dualrl_plugins.evaluation.fitted import Fitted, Reading
from dualrl_plugins.evaluation.interval import (
    LEAVES_DATA,
    UPPER_LEVEL,
    WELL_COVERED,
    Bounds,
    Evidence,
    gain_over,
    margin,
)
from dualrl_plugins.evaluation.settings import EstimatorSettings
from dualrl_plugins.evaluation.steps import MIN_UNITS, Starts, Steps
from dualrl_plugins.evaluation.targets import Target

HIDDEN_STATE = (
    "Earlier steps predict what happens next better than the observation alone does, so it hides part of "
    "the state. The estimate takes earlier steps into account, and its interval is wider."
)
MISSED_LOG = (
    "Applied to the logging policy, the estimator missed that policy's observed return by {:.3g} more than "
    "chance explains. The interval is wider by as much."
)
OWN_EPISODES = (
    "The log holds {:,} episodes that act as the policy does, and the estimate rests on their returns."
)
TOO_FEW = "The log has too few rows to learn anything from."


def judge(
    target: Target,
    data: Any,
    rewards: np.ndarray,
    starts: Starts,
    gamma: float,
    bounds: Bounds,
    settings: EstimatorSettings,
) -> Evidence:
    if len(data) < MIN_UNITS:
        typical = rewards.mean() / (1 - gamma * np.mean(~data.terminations))
        worth = bounds.estimate(typical, *bounds, 0)
        width = bounds.ceiling - bounds.floor
        return Evidence(worth, gain_over(worth.value, worth, -width, width), width, (TOO_FEW,))
    with torch.enable_grad():
        fitted = Fitted(target, Steps(data, rewards, starts, gamma, settings.members), settings)
    policy, log = fitted.predicted(POLICY), fitted.predicted(LOG)
    caveats = [HIDDEN_STATE] * fitted.hidden

    miss, seen = 0.0, log
    if starts.rows is not None and fitted.steps.discounts.any():
        seen = fitted.observed(LOG, np.ones(data.n_episodes, bool))
        difference = seen.value - log.value
        miss = math.copysign(max(abs(difference) - _quantile(fitted) * seen.error(log), 0), difference)
    value, baseline = policy.value + miss, log.value + miss
    if abs(miss) > seen.error():
        caveats.append(MISSED_LOG.format(abs(miss)))

    staying = fitted.coverage(policy.weights)
    coverage = min(staying, 1 - policy.imbalance / max(float(policy.weights.sum()), 1e-9))
    overshoot = (settings.hidden_overshoot_room if fitted.hidden else settings.overshoot_room) * (
        value - baseline
    )
    proportional = settings.gain_room * (value - baseline)
    misfit = settings.misfit_room * fitted.misfit(policy.weights - log.weights)
    beyond = (
        settings.imbalance_room * fitted.critics.reward_spread * math.hypot(policy.imbalance, log.imbalance)
    )
    if (own := fitted.own_episodes()) is not None:
        # The critics may see a difference between the two policies that the test of their actions missed.
        policy, log, predicted = fitted.observed(POLICY, own), seen, value
        value, baseline, staying, coverage, miss, misfit = policy.value, log.value, 1.0, 1.0, 0.0, 0.0
        overshoot, proportional = predicted - value, 0.0
        beyond = settings.imbalance_room * fitted.critics.reward_spread * policy.imbalance
        caveats.append(OWN_EPISODES.format(own.sum()))
    elif coverage < WELL_COVERED:
        caveats.append(LEAVES_DATA.format(max(coverage, 0)))

    def limits(against: Reading | None) -> tuple[float, float]:
        sampling = _sampling_room(fitted, policy, against)
        room = math.hypot(max(sampling, misfit), beyond, proportional) + abs(miss)
        low, high = np.clip([value - room + min(overshoot, 0), value + room + max(overshoot, 0)], *bounds)
        # From where the policy leaves the data, it may earn anything.
        return staying * low + (1 - staying) * bounds.floor, staying * high + (1 - staying) * bounds.ceiling

    worth, (low, high) = bounds.estimate(value, *limits(None), coverage), limits(log)
    # The policy's bounds are the same whatever the log's luck was.
    luck = _quantile(fitted) * log.error()
    low, high = low - luck * (1 - staying), high + luck * (1 - staying)
    gain = gain_over(baseline, worth, low - baseline, high - baseline)
    return Evidence(worth, gain, math.hypot(policy.error(log), policy.disagreement), tuple(caveats))


def _quantile(fitted: Fitted) -> float:
    return float(special.stdtrit(fitted.steps.n_units - 1, UPPER_LEVEL))


def _sampling_room(fitted: Fitted, policy: Reading, against: Reading | None) -> float:
    """With room for an outcome too rare to have been logged, as where few rows carry the weight."""
    steps = fitted.steps
    weights = policy.weights - (0 if against is None else against.weights)
    typical_weight = float(weights.square().sum() / policy.weights.abs().sum().clamp(min=1e-30))
    surprise = typical_weight * float(steps.rewards.max() - steps.rewards.min()) / 2
    variance = policy.error(against) ** 2 + policy.disagreement**2
    if against is None:  # a few starts may all be alike by chance, and any step might have been the last
        variance += (fitted.critics.value_spread / len(steps.start_states)) ** 2
        surprise = max(surprise, float(policy.weights.sum() - 1) / len(steps) * abs(policy.value))
    return margin(variance, surprise) * _quantile(fitted) / special.ndtri(UPPER_LEVEL)
