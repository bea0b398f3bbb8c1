"""Stretches of other data that go on as the demonstrations do, and so can serve as more of them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from dualrl_plugins.core.checks import check_number
from dualrl_plugins.data.replay import Transitions
from dualrl_plugins.nn.actors import DiscreteActor
from dualrl_plugins.nn.policies import NeuralPolicy

MAX_REFERENCES, CHUNK = 2000, 2048
NEIGHBOURS = 10  # a demonstrated step is compared only with those at least this many steps away
CLOSE_SHARE = 0.01
PADDING_STEPS = 12  # steps of no likeness added to each future, since a short one can be alike by luck
MIN_PADDING, MAX_PADDING_SHARE = 2, 1 / 8  # the share is of a demonstration's length, and of the horizon
MAX_FOR_FEW = 5000


@dataclass(frozen=True, kw_only=True)
class LookalikeRule:
    min_likeness: float = 0.7
    lookalike_ratio: float = 8.0
    close_distance: float = 0.15

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_number(name, value)


def discounted_sums(terms: Tensor, discounts: Tensor) -> Tensor:
    """G_i = x_i + γ_i·G_{i+1} for `terms` of shape (n, k), by doubling the reach at each pass."""
    sums, discounts, reach = terms.clone(), discounts[:, None].clone(), 1
    while reach < len(sums):
        sums[:-reach] += discounts[:-reach] * sums[reach:]
        discounts[:-reach] = discounts[:-reach] * discounts[reach:]
        reach *= 2
    return sums


class Likeness:
    """How like the nearest demonstrated step another is: at most 1, and about 0 for an unrelated one."""

    def __init__(self, expert: Transitions, policy: NeuralPolicy) -> None:
        self._policy, self._endings = policy, expert.rows(expert.terminations.nonzero()[:MAX_REFERENCES, 0])
        stride = math.ceil(len(expert.actions) / MAX_REFERENCES)
        self._steps, self._actions = self._encoded(expert.rows(slice(None, None, stride)))
        times = stride * torch.arange(len(self._steps), device=policy.device)
        adjacent = (times[:, None] - times).abs() < min(NEIGHBOURS, len(expert.actions) // 2)
        distances, nearest = torch.cdist(self._steps, self._steps).masked_fill_(adjacent, math.inf).min(1)
        self._width = 2 * distances.median().clamp(min=1e-3)
        self._mean_action = self._actions.mean(0)
        self._action_variance = (self._actions - self._mean_action).square().sum(1).mean()
        self.among_demonstrations = self._scores(distances, nearest, self._actions).mean(0)

    def __call__(self, rows: Transitions) -> Tensor:
        """Shape (rows, 2): in (s, s'), and in action."""
        steps, actions = self._encoded(rows)
        return self._scores(*torch.cdist(steps, self._steps).min(1), actions)

    def failures(self, rows: Transitions) -> Tensor:
        """Which rows end their episode far from where any demonstration ended."""
        failed = rows.terminations.clone()
        if failed.any() and len(self._endings.actions):
            ours, theirs = (self._encoded(ends)[0] for ends in (rows.rows(failed), self._endings))
            failed[rows.terminations] = torch.cdist(ours, theirs).amin(1) > self._width
        return failed

    def _encoded(self, rows: Transitions) -> tuple[Tensor, Tensor]:
        actor = self._policy.actor
        steps = torch.cat([*map(self._policy.features, (rows.observations, rows.next_observations))], 1)
        actions = actor.from_env(rows.actions)
        if isinstance(actor, DiscreteActor):
            actions = functional.one_hot(actions.view(len(actions), -1), actor.size).sum(1).float()
        return steps, actions

    def _scores(self, distances: Tensor, nearest: Tensor, actions: Tensor) -> Tensor:
        by_chance = (actions - self._mean_action).square().sum(1) + self._action_variance
        misses = (actions - self._actions[nearest]).square().sum(1) / by_chance.clamp(min=1e-12)
        return torch.stack([(-distances / self._width).exp(), 1 - misses], 1)


@torch.no_grad()
def lookalikes(
    expert: Transitions, others: Transitions, policy: NeuralPolicy, rule: LookalikeRule, gamma: float
) -> Tensor:
    """The rows of `others` whose discounted future is nearly as like the demonstrations as their own steps.

    One step says little: a fall starts where the expert does, and random actions often match by luck.
    """
    policy.scaler.fit(others.observations)
    likeness, count = Likeness(expert, policy), len(others.actions)
    chunks = [others.rows(slice(start, start + CHUNK)) for start in range(0, count, CHUNK)]
    scores, failed = (torch.cat([*map(judge, chunks)]) for judge in (likeness, likeness.failures))
    # A failure is followed by steps that are like nothing. After any other end, there is no evidence.
    terms = torch.column_stack([scores, 1 + failed * gamma / (1 - gamma)])
    sums = discounted_sums(terms, gamma * _leads_to_next_row(others))
    length = len(expert.actions) / max(int((expert.terminations | expert.truncations).sum()), 1)
    padding = min(
        PADDING_STEPS, max(MAX_PADDING_SHARE * length, MIN_PADDING), MAX_PADDING_SHARE / (1 - gamma)
    )
    future, own = sums[:, :2] / (sums[:, 2:] + padding), likeness.among_demonstrations
    alike = (future >= rule.min_likeness * own).all(1).nonzero()[:, 0]
    most = max(round(rule.lookalike_ratio * len(expert.actions)), MAX_FOR_FEW)
    return alike[future[alike, 0].argsort(descending=True)[:most]]


@torch.no_grad()
def passes_close(expert: Transitions, others: Transitions, policy: NeuralPolicy, rule: LookalikeRule) -> bool:
    """Whether `others` are so dense that, by chance alone, some lie beside each demonstrated state."""
    policy.scaler.fit(others.observations)
    ours, theirs = (
        policy.features(rows.rows(slice(None, None, math.ceil(len(rows.actions) / most))).observations)
        for rows, most in ((expert, MAX_REFERENCES // 4), (others, MAX_REFERENCES))
    )
    distances = torch.cdist(ours, theirs)
    return bool(distances.quantile(CLOSE_SHARE, 1).mean() < rule.close_distance * distances.mean())


def _leads_to_next_row(rows: Transitions) -> Tensor:
    leads = ~(rows.terminations | rows.truncations)
    before, after = rows.observations, rows.next_observations
    for here, there in zip(
        *(x.values() if isinstance(x, dict) else [x] for x in (before, after)), strict=True
    ):
        leads &= (here.roll(-1, 0) == there).reshape(len(leads), -1).all(1)
    return leads
