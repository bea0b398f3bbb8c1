"""The action values that neural planners learn from imagined steps."""

from typing import Any

import torch
from torch import Tensor, nn

GOAL_FACTOR = 2


def lambda_returns(rewards: Tensor, discounts: Tensor, values: Tensor, trace: float) -> Tensor:
    """G_t = r_t + γ_t·((1 - λ)·V(s_{t+1}) + λ·G_{t+1}), ending with G = V. All have shape (steps, batch)."""
    returns = [values[-1]]
    for reward, discount, value in reversed(list(zip(rewards, discounts, values, strict=True))):
        returns.append(torch.addcmul(reward, discount, value.lerp(returns[-1], trace)))
    return torch.stack(returns[:0:-1])


def loss_by_ending(rewards: Tensor, ended: Tensor, gamma: float) -> float:
    """The value of going on, less any that an ending pays. One that pays far more than a step is a goal."""
    if ended.all() or not ended.any():
        return 0.0
    steps, best_ending = rewards[~ended], max(float(rewards[ended].max()), 0)
    if best_ending > GOAL_FACTOR * steps.max():
        return 0.0
    return max(float(steps.mean()) / (1 - gamma) - best_ending, 0)


class PlanningCritic(nn.Module):
    """Q(s, a) = `offset` + `scale`·network(s, a). Layer norm keeps it stable with no twin or target."""

    offset: Tensor
    scale: Tensor

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.q = policy.actor.make_critic([policy.n_features, *policy.net_arch], policy.activation, 1, True)
        for name in ("offset", "scale"):
            self.register_buffer(name, torch.zeros(()), persistent=False)

    def forward(self, features: Tensor, actions: Tensor, *, frozen: bool = False) -> Tensor:
        """The network's output for each row, which is of order 1."""
        return self.q.forward(features.unsqueeze(0), actions.unsqueeze(0), frozen=frozen).view(-1)

    def values(self, features: Tensor, actions: Tensor) -> Tensor:
        """Q in the env's reward units. Gradients reach the inputs only."""
        return self.offset + self.scale * self.forward(features, actions, frozen=True)

    def start(self, rewards: Tensor, discounts: Tensor) -> None:
        """Begin at the value of earning the mean reward at every step."""
        self.offset.fill_(rewards.mean() / (1 - discounts.mean()))
        self.scale.fill_(rewards.std(correction=0) or rewards.mean().abs() or 1e-3)

    @torch.no_grad()
    def standardise(self, targets: Tensor, rate: float) -> Tensor:
        """Move the units the share `rate` of the way to those of `targets`, leaving Q as it is (PopArt)."""
        offset = self.offset.lerp(targets.mean(), rate)
        spread = (targets - offset).square().mean().sqrt().maximum(1e-4 * offset.abs()).clamp(min=1e-12)
        scale = self.scale.lerp(spread, rate)
        self.q.net.rescale(self.scale / scale, (self.offset - offset) / scale)
        self.offset.copy_(offset)
        self.scale.copy_(scale)
        return (targets - offset) / scale

    def get_extra_state(self) -> list[float]:
        return [float(self.offset), float(self.scale)]

    def set_extra_state(self, state: list[float]) -> None:
        self.offset.fill_(state[0])
        self.scale.fill_(state[1])
