"""The action values that neural planners learn from imagined steps."""

from typing import Any

import torch
from torch import Tensor, nn

from dualrl_plugins.nn.actors import DiscreteActor
from dualrl_plugins.nn.mlp import MLP

RESCALE_RATE = 0.05


def lambda_returns(rewards: Tensor, discounts: Tensor, values: Tensor, trace: float) -> Tensor:
    """G_t = r_t + γ_t·((1 - λ)·V(s_{t+1}) + λ·G_{t+1}), ending with G = V. All have shape (steps, batch)."""
    returns = [values[-1]]
    for reward, discount, value in reversed(list(zip(rewards, discounts, values, strict=True))):
        returns.append(torch.addcmul(reward, discount, value.lerp(returns[-1], trace)))
    return torch.stack(returns[:0:-1])


class Critic(nn.Module):
    """Q(s, a) = `offset` + `scale`·network(s, a). Layer norm keeps it stable with no twin or target."""

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.discrete, size = isinstance(policy.actor, DiscreteActor), policy.actor.size
        inputs, outputs = (policy.n_features, size) if self.discrete else (policy.n_features + size, 1)
        self.net = MLP(
            [inputs, *policy.net_arch, outputs], policy.activation, normalise=True, output_gain=0.1
        )
        self.offset, self.scale = 0.0, 0.0

    def forward(self, features: Tensor, actions: Tensor, *, frozen: bool = False) -> Tensor:
        """The network's output for each row, which is of order 1."""
        if self.discrete:
            return self.net.forward(features, fast=True, frozen=frozen).gather(1, actions[:, None])[:, 0]
        return self.net.forward(torch.cat([features, actions], dim=1), fast=True, frozen=frozen)[:, 0]

    def values(self, features: Tensor, actions: Tensor) -> Tensor:
        """Q in the env's reward units. Gradients reach the inputs only."""
        return self.offset + self.scale * self.forward(features, actions, frozen=True)

    def start(self, rewards: Tensor, discounts: Tensor) -> None:
        """Begin at the value of earning the mean reward at every step."""
        self.offset = float(rewards.mean() / (1 - discounts.mean()))
        self.scale = float(rewards.std(correction=0) or rewards.mean().abs() or 1e-3)

    @torch.no_grad()
    def standardise(self, targets: Tensor) -> Tensor:
        """Move the units towards those of `targets`, leaving Q as it is (PopArt)."""
        offset = self.offset + RESCALE_RATE * (float(targets.mean()) - self.offset)
        spread = max(float((targets - offset).square().mean().sqrt()), 1e-4 * abs(offset), 1e-12)
        scale = self.scale + RESCALE_RATE * (spread - self.scale)
        self.net.scale_output(self.scale / scale)
        self.net.layers[-1].bias.add_((self.offset - offset) / scale)  # type: ignore[operator]
        self.offset, self.scale = offset, scale
        return (targets - offset) / scale

    def get_extra_state(self) -> list[float]:
        return [self.offset, self.scale]

    def set_extra_state(self, state: list[float]) -> None:
        self.offset, self.scale = state
