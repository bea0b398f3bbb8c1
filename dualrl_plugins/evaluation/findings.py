"""What the fitted critics and the checks find, as plain numbers."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from dualrl_plugins.evaluation.critics import LOG, POLICY
from dualrl_plugins.evaluation.fitted import Fitted, Reading
from dualrl_plugins.evaluation.interval import UPPER_LEVEL, margin
from dualrl_plugins.evaluation.rollouts import Course


@dataclass(frozen=True, kw_only=True)
class Findings:
    value: float
    baseline: float
    noise: float
    """The gain's standard error."""
    value_luck: float
    """How far sampling alone may have moved the value, at 95%. Likewise the next two."""
    gain_luck: float
    baseline_luck: float
    imbalance: float
    """The flow that the ratios leave unexplained, times the spread of a step's expected reward."""
    hidden: bool
    """Whether the past tells what the observation does not."""
    miss: float = 0.0
    """The logging policy's observed return less its estimate, beyond what chance explains."""
    misfit: float = 0.0
    staying: float = 1.0
    """The share of the policy's time before its first step out of the data."""
    carried: float = 1.0
    """The share of its flow that the ratios carry."""
    own_episodes: int = 0
    predicted: float = math.nan
    """The critics' value, where `value` is that of the policy's own episodes."""
    courses: tuple[Course, Course] | None = None
    """The rollouts of the policy and of the log."""


def examine(fitted: Fitted) -> Findings:
    steps, spread = fitted.steps, fitted.critics.reward_spread
    policy, log = fitted.predicted(POLICY), fitted.predicted(LOG)
    miss, seen, sequential = 0.0, log, bool(steps.discounts.any())
    if steps.starts.rows is not None and sequential:
        seen = fitted.observed(LOG, np.ones(len(steps.lengths), bool))
        difference = seen.value - log.value
        miss = math.copysign(max(abs(difference) - _quantile(fitted) * seen.error(log), 0), difference)
    if (own := fitted.own_episodes()) is not None:
        observed = fitted.observed(POLICY, own)
        found = _compared(fitted, observed, seen, spread * observed.imbalance)
        return replace(found, own_episodes=int(own.sum()), predicted=policy.value + miss)
    return replace(
        _compared(fitted, policy, log, spread * math.hypot(policy.imbalance, log.imbalance)),
        value=policy.value + miss,
        baseline=log.value + miss,
        miss=miss,
        misfit=fitted.misfit(policy.weights - log.weights),
        staying=fitted.coverage(policy.weights),
        carried=1 - policy.imbalance / max(float(policy.weights.sum()), 1e-9),
        courses=fitted.rollouts() if sequential else None,
    )


def _compared(fitted: Fitted, policy: Reading, log: Reading, imbalance: float) -> Findings:
    return Findings(
        value=policy.value,
        baseline=log.value,
        noise=math.hypot(policy.error(log), policy.disagreement),
        value_luck=_sampling_room(fitted, policy, None),
        gain_luck=_sampling_room(fitted, policy, log),
        baseline_luck=_quantile(fitted) * log.error(),
        imbalance=imbalance,
        hidden=fitted.hidden,
    )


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
