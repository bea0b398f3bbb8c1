"""From findings to intervals. Each check that the log fails makes them wider."""

import math
from typing import Any

import numpy as np

from dualrl_plugins.evaluation.findings import Findings, examine
from dualrl_plugins.evaluation.fitted import Fitted
from dualrl_plugins.evaluation.interval import LEAVES_DATA, WELL_COVERED, Bounds, Evidence, gain_over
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
DRIFTS = (
    "In a model of the log, the policy's steps add up to states that the log never shows, where it spends "
    "{:.0%} of its time."
)
UNCHECKED = (
    "A model of the log does not reproduce the logging policy's return, so nothing shows what the policy's "
    "small differences add up to. The interval is wider to match."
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
    is_cost: bool,
) -> Evidence:
    if len(data) < MIN_UNITS:
        typical = rewards.mean() / (1 - gamma * np.mean(~data.terminations))
        worth = bounds.estimate(typical, *bounds, 0)
        width = bounds.ceiling - bounds.floor
        return Evidence(worth, gain_over(worth.value, worth, -width, width), width, (TOO_FEW,))
    fitted = Fitted(target, Steps(data, rewards, starts, gamma, settings), settings)
    return conclude(examine(fitted), bounds, settings, is_cost)


def conclude(found: Findings, bounds: Bounds, settings: EstimatorSettings, is_cost: bool) -> Evidence:
    value, baseline, drift = found.value, found.baseline, _drift(found, settings)
    staying = min(found.staying, 1 - drift)
    coverage, unchecked = min(staying, found.carried), settings.unchecked_room * _model_miss(found)
    if found.own_episodes:
        # The critics may see a difference between the two policies that the test of their actions missed.
        overshoot, proportional = found.predicted - value, 0.0
    else:
        share = settings.hidden_overshoot_room if found.hidden else settings.overshoot_room
        overshoot, proportional = share * (value - baseline), settings.gain_room * (value - baseline)

    def room(luck: float) -> float:
        sampling = max(luck, settings.misfit_room * found.misfit)
        return math.hypot(sampling, settings.imbalance_room * found.imbalance, proportional) + abs(found.miss)

    def limits(luck: float) -> np.ndarray:
        reach = math.hypot(room(luck), unchecked)
        ends = value + np.array([min(overshoot, 0) - reach, max(overshoot, 0) + reach])
        # From where the policy leaves the data, it may earn anything.
        return staying * ends.clip(*bounds) + (1 - staying) * np.array(bounds)

    doubt = math.inf if staying <= 0 else room(found.gain_luck) / staying
    guess = _with_rollouts(found, doubt, settings)
    if (guess - value) * overshoot > 0:  # the rollouts see more of a difference than the critics do
        overshoot += guess - value
    ends = limits(found.value_luck)
    if (guess > baseline) != is_cost:  # no credit for what is only hoped for outside the data
        guess = baseline + staying * (guess - baseline)
    worth = bounds.estimate(float(np.clip(guess, *ends)), ends[0], ends[1], coverage)
    # The policy's bounds are the same whatever the log's luck was.
    low, high = limits(found.gain_luck) + np.array([-1, 1]) * found.baseline_luck * (1 - staying) - baseline
    caveats = {
        HIDDEN_STATE: found.hidden,
        MISSED_LOG.format(abs(found.miss)): 2 * abs(found.miss) > found.baseline_luck,
        OWN_EPISODES.format(found.own_episodes): found.own_episodes > 0,
        DRIFTS.format(drift): drift > 1 - WELL_COVERED,
        UNCHECKED: unchecked > room(found.gain_luck),
        LEAVES_DATA.format(worth.coverage): coverage < WELL_COVERED,
    }
    said = tuple(sentence for sentence, applies in caveats.items() if applies)
    return Evidence(worth, gain_over(baseline, worth, low, high), found.noise, said)


def _drift(found: Findings, settings: EstimatorSettings) -> float:
    """The share of the policy's time astray that the model's own faults, as the log shows them, leave."""
    if found.courses is None:
        return 0.0
    policy, log = found.courses
    excuse = 2 * log.astray.mean() + settings.drift_slack
    return float(max(policy.astray.mean() - excuse, 0) / max(1 - excuse, 1e-9))


def _model_miss(found: Findings) -> float:
    """By how much more than chance the rollouts miss the log's own return. Hidden state has its own room."""
    if found.courses is None or found.hidden:
        return 0.0
    return max(float(np.median(np.abs(found.courses[1].returns - found.baseline))) - found.baseline_luck, 0)


def _with_rollouts(found: Findings, doubt: float, settings: EstimatorSettings) -> float:
    """The critics' value, which is within `doubt`, and the rollouts', each weighed by its precision."""
    if found.courses is None:
        return found.value
    policy, log = (course.returns for course in found.courses)
    gain, miss = float(np.mean(policy - log)), float(log.mean()) - found.baseline
    error = math.hypot(2 * float(np.std(policy - log, ddof=1)), settings.model_room * gain, 2 * miss)
    weight = 1 / (1 + (error / doubt) ** 2) if doubt > 0 else 0.0
    weight *= max(1 - 2 * found.courses[1].astray.mean(), 0)  # a model that loses the log itself has no say
    return found.value + weight * (found.baseline + gain - found.value)
