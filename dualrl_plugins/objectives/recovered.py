"""The reward that imitation recovers: how near a step (s, s') is to those of the demonstrations."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from dualrl_plugins.core.checks import check_number
from dualrl_plugins.data.replay import Transitions
from dualrl_plugins.nn.embedding import Embedding

MAX_SAMPLED, CHUNK = 2000, 2048
MIN_GROUP, MAX_HALVINGS = 8, 8  # a model file holds the groups' means, and so none of the steps


@dataclass(frozen=True, kw_only=True)
class ImitationRule:
    reward_width: float = 0.7
    nearest_share: float = 0.05
    min_likeness: float = 0.8
    oversampling: float = 8.0
    alike_weight: float = 0.99

    def __post_init__(self) -> None:
        check_number("reward_width", self.reward_width, open_low=True)
        check_number("nearest_share", self.nearest_share, 0, 1)
        check_number("min_likeness", self.min_likeness)
        check_number("oversampling", self.oversampling, 1)
        check_number("alike_weight", self.alike_weight, 0, 1, open_low=True)


def spaced(rows: Transitions) -> Transitions:
    return rows.rows(slice(None, None, math.ceil(len(rows.terminations) / MAX_SAMPLED)))


def chunks(rows: Transitions) -> list[Transitions]:
    return [rows.rows(slice(first, first + CHUNK)) for first in range(0, len(rows.terminations), CHUNK)]


def summarise(points: Tensor) -> tuple[Tensor, Tensor]:
    """The means and the variances of compact groups of equal size, made by halving each again and again."""
    halvings = min(max(len(points) // MIN_GROUP, 1).bit_length() - 1, MAX_HALVINGS)
    kept = torch.linspace(0, len(points) - 1, len(points) >> halvings << halvings).round().long()
    groups = points[kept][None]
    for _ in range(halvings):
        offsets = groups - groups.mean(1, keepdim=True)
        furthest = offsets.take_along_dim(offsets.norm(dim=2, keepdim=True).argmax(1, keepdim=True), 1)
        order = (offsets * furthest).sum(2, keepdim=True).argsort(dim=1, stable=True)
        groups = groups.take_along_dim(order, 1).reshape(2 * len(groups), -1, points.shape[1])
    return groups.mean(1), groups.var(1, correction=0).sum(1)


class RecoveredReward(nn.Module):
    """exp(-distance/width), from 0 to 1, and more for an end like the expert's. It is learned by `fit`."""

    def __init__(self, space: spaces.Space, rule: ImitationRule) -> None:
        super().__init__()
        self.embedding, self._rule = Embedding(space), rule
        self.learned: dict[str, Any] = {}

    def fit(self, expert: Transitions, others: Transitions | None, gamma: float) -> None:
        """`others`, where there are any, set the units: demonstrations vary too little to."""
        sample, ended = expert if others is None else others, expert.terminations
        self.embedding.scaler.fit(sample.observations)
        shown = self.points(spaced(expert))
        distance = float(torch.cdist(self.points(spaced(sample)), shown).mean())
        self.learned = {"steps": summarise(shown), "distance": max(distance, 1e-3)}
        # An expert who mostly ends goes on being paid after such an end, or the agent would avoid it. Only
        # one who ends sooner than others do is known to seek that end, and is paid in full.
        if ended.sum() >= (expert.truncations & ~ended).sum().clamp(min=1):
            hurries = others is not None and ended.float().mean() > others.terminations.float().mean()
            pay = 1.0 if hurries else float(self._pay(shown).mean())
            # The steps before a few ends fill their group.
            before = torch.arange(math.ceil(MIN_GROUP / int(ended.sum())), device=ended.device)
            endings = summarise(
                self.points(spaced(expert.rows((ended.nonzero() - before).flatten().clamp(min=0))))
            )
            self.learned |= {"endings": endings, "after_ending": pay * gamma / (1 - gamma)}

    def forward(self, rows: Transitions) -> Tensor:
        pays = torch.cat([self._pay(self.points(part)) for part in chunks(rows)])
        return pays + self.learned.get("after_ending", 0.0) * self.arrivals(rows)

    def points(self, rows: Transitions) -> Tensor:
        return torch.cat([self.embedding(rows.observations), self.embedding(rows.next_observations)], 1)

    def arrivals(self, rows: Transitions) -> Tensor:
        """Which rows end their episode near where demonstrations ended."""
        arrived = torch.zeros_like(rows.terminations)
        if "endings" in self.learned and rows.terminations.any():
            centres, variances = (part.to(arrived.device) for part in self.learned["endings"])
            gaps = [torch.cdist(self.points(part), centres) for part in chunks(rows.rows(rows.terminations))]
            arrived[rows.terminations] = (torch.cat(gaps) <= self._width + variances.sqrt()).any(1)
        return arrived

    @property
    def _width(self) -> float:
        return self._rule.reward_width * self.learned["distance"]

    def _pay(self, points: Tensor) -> Tensor:
        """Several groups count, so that where the expert stays pays more than where it only passes."""
        centres, variances = (part.to(points.device) for part in self.learned["steps"])
        squares = torch.cdist(points, centres).square() + variances
        nearest = squares.topk(math.ceil(self._rule.nearest_share * len(centres)) or 1, largest=False).values
        return (-nearest.sqrt().mean(1) / self._width).exp()

    def get_extra_state(self) -> dict[str, Any]:
        return self.learned

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.learned = state
