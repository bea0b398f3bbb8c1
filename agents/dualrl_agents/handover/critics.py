"""Fitting a new critic to a policy's values, from steps that other policies may have taken."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

BATCH_SIZE, ROUND_STEPS, RATE = 256, 50, 3e-3
TRACE = 0.95


@dataclass
class Steps:
    """Rows in the order in which they were logged, as tensors."""

    features: Tensor
    next_features: Tensor
    rewards: Tensor
    discounts: Tensor
    chained: Tensor
    """Whether the following row goes on from this one."""
    agreement: Tensor
    """How like the policy's own action each logged one is, from 0 to 1."""

    def returns(self, next_values: Tensor, traces: Tensor) -> Tensor:
        """G = r + γ·((1 - c')·V(s') + c'·G'), where c' is the following row's entry in `traces`."""
        carried = self.discounts * self.chained * traces.roll(-1)
        total = self.rewards + (self.discounts - carried) * next_values
        for power in range(len(total).bit_length()):  # each pass doubles the steps that a row has summed
            total, carried = total + carried * total.roll(-(2**power)), carried * carried.roll(-(2**power))
        return total

    def units(self) -> tuple[Tensor, float, float]:
        """The log's own returns, their mean, and their spread."""
        usual = self.rewards.mean() / (1 - self.discounts.mean()).clamp(min=1e-4)
        returns = self.returns(usual, torch.ones_like(self.rewards))
        spreads = returns.std(correction=0), self.rewards.std(correction=0), 1e-3 * usual.abs()
        spread = torch.stack(spreads).max().clamp(min=1e-8)
        return returns, float(returns.mean()), float(spread)


def fit_critic(
    steps: Steps,
    outputs: list[nn.Linear],
    parameters: Iterable[nn.Parameter],
    loss: Callable[[Tensor, Tensor], Tensor],
    next_values: Callable[[Tensor], Tensor],
    n_updates: int,
    rng: np.random.Generator,
    rate: float = RATE,
) -> None:
    """Evaluate the policy by λ-returns, which follow the log for as long as it does as the policy would.

    `loss(rows, targets)` and `next_values(rows)` work in standard units. At the end, the `outputs` layers are
    put into the env's.
    """
    targets, offset, scale = steps.units()
    optimiser, every = torch.optim.Adam(parameters, fused=True), torch.arange(len(targets))
    for update in range(n_updates):
        if update and update % ROUND_STEPS == 0:
            with torch.no_grad():
                ahead = torch.cat([next_values(rows) for rows in every.split(4096)])
            targets = steps.returns(offset + scale * ahead, TRACE * steps.agreement)
        rows = torch.as_tensor(rng.integers(len(targets), size=BATCH_SIZE))
        optimiser.param_groups[0]["lr"] = rate * min(1, 3 * (1 - update / n_updates))
        optimiser.zero_grad()
        loss(rows, (targets[rows] - offset) / scale).backward()
        optimiser.step()
    optimiser.zero_grad()
    with torch.no_grad():
        for layer in outputs:
            layer.weight.mul_(scale)
            layer.bias.mul_(scale).add_(offset)
