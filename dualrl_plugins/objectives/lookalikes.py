"""Stretches of other data that go on as the demonstrations do, and so can serve as more of them."""

import math

import torch
from gymnasium import spaces
from torch import Tensor

from dualrl_plugins.data.fields import leaves
from dualrl_plugins.data.replay import Transitions, map_leaves
from dualrl_plugins.nn.embedding import Embedding
from dualrl_plugins.objectives.recovered import RecoveredReward, chunks, spaced

NEIGHBOURS = 10  # a demonstrated step is compared only with those at least this many steps away
PADDING_STEPS = 12  # steps of no likeness added to each future, since a short one can be alike by luck
MIN_PADDING, MAX_PADDING_SHARE = 2, 1 / 8  # the share is of a demonstration's length, and of the horizon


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

    def __init__(self, expert: Transitions, reward: RecoveredReward, action_space: spaces.Space) -> None:
        references, count, device = spaced(expert), len(expert.terminations), expert.terminations.device
        self._reward, self._steps = reward, reward.points(references)
        self._embed = None if expert.actions is None else Embedding(action_space).to(device)
        if self._embed is not None:
            self._embed.scaler.fit(references.actions)
            self._actions = self._embed(references.actions)
        times = torch.arange(len(self._steps), device=device) * math.ceil(count / len(self._steps))
        adjacent = (times[:, None] - times).abs() < min(NEIGHBOURS, count // 2)
        distances = torch.cdist(self._steps, self._steps).masked_fill_(adjacent, math.inf)
        self._width = 2 * distances.amin(1).median().clamp(min=1e-3)
        self.among_demonstrations = self._scores(distances, references).mean(0)

    def __call__(self, rows: Transitions) -> Tensor:
        """A column for (s, s'), and one for the action if the demonstrations have actions."""
        return self._scores(torch.cdist(self._reward.points(rows), self._steps), rows)

    def _scores(self, distances: Tensor, rows: Transitions) -> Tensor:
        distances, nearest = distances.min(1)
        scores = [(-distances / self._width).exp()]
        if self._embed is not None:
            taken, shown, centre = self._embed(rows.actions), self._actions, self._actions.mean(0)
            by_chance = (taken - centre).square().sum(1) + (shown - centre).square().sum(1).mean()
            scores.append(1 - (taken - shown[nearest]).square().sum(1) / by_chance.clamp(min=1e-12))
        return torch.stack(scores, 1)


def lookalikes(
    expert: Transitions,
    others: Transitions,
    reward: RecoveredReward,
    action_space: spaces.Space,
    min_likeness: float,
    gamma: float,
) -> Tensor:
    """Whether each of `others` leads mostly to rows whose future is nearly as alike as the expert's own.

    One step says little: a fall starts where the expert does, and random actions often match by luck.
    """
    likeness, discounts = Likeness(expert, reward, action_space), gamma * _leads_to_next_row(others)
    # A failure is followed by steps that are like nothing. After any other end, there is no evidence.
    steps = 1 + (others.terminations & ~reward.arrivals(others)) * gamma / (1 - gamma)
    sums = discounted_sums(
        torch.column_stack([steps, torch.cat([*map(likeness, chunks(others))])]), discounts
    )
    length = len(expert.terminations) / max(int((expert.terminations | expert.truncations).sum()), 1)
    padding = min(
        PADDING_STEPS, max(MAX_PADDING_SHARE * length, MIN_PADDING), MAX_PADDING_SHARE / (1 - gamma)
    )
    futures = sums[:, 1:] / (sums[:, :1] + padding)
    alike = (futures >= min_likeness * likeness.among_demonstrations).all(1, keepdim=True)
    return discounted_sums(alike.float(), discounts)[:, 0] > sums[:, 0] / 2


def _leads_to_next_row(rows: Transitions) -> Tensor:
    leads = ~(rows.terminations | rows.truncations)
    same = map_leaves(
        lambda here, there: here.roll(-1, 0) == there, rows.observations, rows.next_observations
    )
    for _, leaf in leaves(same):
        leads &= leaf.reshape(len(leads), -1).all(1)
    return leads
