"""The action values that neural planners learn from imagined steps."""

from typing import Any

import torch
from torch import Tensor, nn


def lambda_returns(rewards: Tensor, discounts: Tensor, values: Tensor, trace: float) -> Tensor:
    """G_t = r_t + γ_t·((1 - λ)·V(s_{t+1}) + λ·G_{t+1}), ending with G = V. All have shape (steps, batch)."""
    returns = [values[-1]]
    for reward, discount, value in reversed(list(zip(rewards, discounts, values, strict=True))):
        returns.append(torch.addcmul(reward, discount, value.lerp(returns[-1], trace)))
    return torch.stack(returns[:0:-1])


class PlanningCritic(nn.Module):
    """Q(s, a) = `offset` + `scale`·network(s, a). Layer norm keeps it stable with no twin or target."""

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.q = policy.actor.make_critic([policy.n_features, *policy.net_arch], policy.activation, 1, True)
        self.offset, self.scale = 0.0, 0.0

    def forward(self, features: Tensor, actions: Tensor, *, frozen: bool = False) -> Tensor:
        """The network's output for each row, which is of order 1."""
        return self.q.forward(features.unsqueeze(0), actions.unsqueeze(0), frozen=frozen).view(-1)

    def values(self, features: Tensor, actions: Tensor) -> Tensor:
        """Q in the env's reward units. Gradients reach the inputs only."""
        return self.offset + self.scale * self.forward(features, actions, frozen=True)

    def start(self, rewards: Tensor, discounts: Tensor) -> None:
        """Begin at the value of earning the mean reward at every step."""
        self.offset = float(rewards.mean() / (1 - discounts.mean()))
        self.scale = float(rewards.std(correction=0) or rewards.mean().abs() or 1e-3)

    @torch.no_grad()
    def standardise(self, targets: Tensor, rate: float) -> Tensor:
        """Move the units the share `rate` of the way to those of `targets`, leaving Q as it is (PopArt)."""
        offset = self.offset + rate * (float(targets.mean()) - self.offset)
        spread = max(float((targets - offset).square().mean().sqrt()), 1e-4 * abs(offset), 1e-12)
        scale = self.scale + rate * (spread - self.scale)
        self.q.net.rescale(self.scale / scale, (self.offset - offset) / scale)
        self.offset, self.scale = offset, scale
        return (targets - offset) / scale

    def get_extra_state(self) -> list[float]:
        return [self.offset, self.scale]

    def set_extra_state(self, state: list[float]) -> None:
        self.offset, self.scale = state
