"""Problems too large for a table, where the policy is followed through matched logged steps.

How often that uses each row, discounted, is the row's occupancy ratio w. V is a regression on the
returns, and Q is one matched step and then V. The estimate is doubly robust:
E[Q(s₀, π)] + E_D[w·(r + γV(s') - Q(s, a))]/(1 - γ).
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.data.fields import count_rows, take
from dualrl_plugins.data.replay import Transitions
from dualrl_plugins.evaluation.features import Regression
from dualrl_plugins.evaluation.interval import Bounds, ReturnEstimate, margin
from dualrl_plugins.evaluation.matching import FEW_NEIGHBOURS, MatchedSteps
from dualrl_plugins.evaluation.targets import Target

N_PATHS = 256
MAX_ROWS = 100_000
NEGLIGIBLE_DISCOUNT, LONGEST_PATH = 0.005, 10_000
VALUE_SAMPLES = 5_000
VALUE_PENALTY = np.array([1e-4])  # fixed, since steps of one path would mislead cross-validation
MAX_CORRECTED = 4_096


@dataclass
class Paths:
    """The policy's paths through the data."""

    returns: np.ndarray  # (paths,)
    earned: np.ndarray  # (paths,), the part of each return from before the path left the data
    leaving: np.ndarray  # (paths,), γ^t at the step that left it, or 0
    weights: np.ndarray  # (rows,), w / (rows·(1 - γ))
    states: np.ndarray  # a sample of the encoded states on the paths
    values: np.ndarray  # the return from each of them


def estimate_by_matching(
    target: Target, dataset: Dataset, starts: Any, gamma: float, bounds: Bounds, rng: np.random.Generator
) -> ReturnEstimate:
    rows = Transitions.of(dataset)
    if len(dataset) > MAX_ROWS:
        rows = rows.rows(rng.choice(len(dataset), MAX_ROWS, replace=False))
    steps = MatchedSteps(rows, dataset.observation_space, dataset.action_space, rng)
    origins = np.resize(rng.permutation(count_rows(starts)), N_PATHS)
    paths = follow(target, steps, take(starts, origins), gamma, rng)
    correction, variance = weighted_errors(steps, paths, gamma, rng)

    def limit(bound: float, side: int) -> float:
        returns = side * (paths.earned + bound * paths.leaving)
        n_starts = min(count_rows(starts), N_PATHS)
        by_start = np.bincount(origins, returns)[origins] / np.bincount(origins)[origins]
        spread = by_start.var() / max(n_starts - 1, 1) + (returns - by_start).var() / N_PATHS
        odd_step = paths.weights.mean() * (side * bound - returns.mean())
        odd_start = ((side * paths.values).max() - returns.mean()) / n_starts
        return side * (returns.mean() + margin(variance + spread, max(odd_step, odd_start))) + correction

    low, high = limit(bounds.floor, -1), limit(bounds.ceiling, 1)
    return bounds.estimate(paths.returns.mean() + correction, low, high, 1 - paths.leaving.mean())


def follow(
    target: Target, steps: MatchedSteps, observations: Any, gamma: float, rng: np.random.Generator
) -> Paths:
    """Run a path from each observation. One that leaves the data goes on, but adds no more to the ratios."""
    needed = math.ceil(math.log(NEGLIGIBLE_DISCOUNT, gamma)) if gamma else 1
    horizon = min(needed, LONGEST_PATH)
    rewards, left_at = np.zeros((horizon, N_PATHS)), np.full(N_PATHS, np.inf)
    weights, alive, samples = np.zeros(len(steps.rows.actions)), np.arange(N_PATHS), []
    for time in range(horizon):
        keys = steps.keys(observations, target.act(observations))
        distances, near = steps.neighbours(keys)
        left_at[alive[(distances[:, 0] > steps.reach) & (left_at[alive] > time)]] = time
        choices = (distances <= steps.reach).sum(axis=1).clip(min=1)
        like = near[np.arange(len(alive)), rng.integers(choices)]
        np.add.at(weights, like[left_at[alive] > time], gamma**time / N_PATHS)
        kept = np.flatnonzero(rng.random(len(alive)) < gamma**time)  # so the sample follows the occupancy
        if len(kept):
            samples.append((np.full(len(kept), time), alive[kept], steps.encode(take(observations, kept))))
        rewards[time, alive], observations, ended = steps.step(observations, keys, like)
        alive, observations = alive[~ended], take(observations, ~ended)
        if not len(alive):
            break
    if horizon < needed:
        left_at[alive] = left_at[alive].clip(max=horizon)

    to_go = np.zeros((horizon + 1, N_PATHS))
    to_go[-1, alive] = rewards[horizon // 2 :, alive].mean(axis=0) / (1 - gamma)  # it goes on as of late
    for time in reversed(range(horizon)):
        to_go[time] = rewards[time] + gamma * to_go[time + 1]
    leaving = gamma**left_at
    earned = to_go[0] - leaving * to_go[left_at.clip(max=horizon).astype(int), np.arange(N_PATHS)]
    times, numbers, states = map(np.concatenate, zip(*samples, strict=True))
    chosen = rng.permutation(len(times))[:VALUE_SAMPLES]
    return Paths(to_go[0], earned, leaving, weights, states[chosen], to_go[times, numbers][chosen])


def weighted_errors(
    steps: MatchedSteps, paths: Paths, gamma: float, rng: np.random.Generator
) -> tuple[float, float]:
    """The doubly robust correction Σ weight·(r + γV(s') - Q(s, a)) over the logged rows, and its variance."""
    # Light rows are thinned out at random, and the rest stand in for them.
    weights = paths.weights.clip(min=paths.weights.sum() / MAX_CORRECTED)
    used = np.flatnonzero(rng.random(len(weights)) * weights < paths.weights)
    if not len(used):
        return 0.0, 0.0
    value = Regression(paths.states, paths.values[:, None], rng, VALUE_PENALTY)

    def backup(rewards: np.ndarray, following: Any, ended: np.ndarray) -> np.ndarray:
        values = value(steps.encode(following))[:, 0].clip(paths.values.min(), paths.values.max())
        return rewards + gamma * np.where(ended, 0, values)

    rows = steps.rows.rows(used)
    keys = steps.keys(rows.observations, rows.actions)
    near = rng.permuted(steps.neighbours(keys)[1], axis=1)[:, :FEW_NEIGHBOURS].T
    backups = [backup(*steps.step(rows.observations, keys, like)) for like in near]
    others = near != used  # a row that predicted itself would hide its own noise
    action_values = np.average(backups, axis=0, weights=others + 1e-9)
    terms = weights[used] * (backup(rows.rewards, rows.next_observations, rows.terminations) - action_values)
    return float(terms.sum()), float(terms @ terms)
