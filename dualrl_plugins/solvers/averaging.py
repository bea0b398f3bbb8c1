"""The policy that a planner hands out, as a running average of the one that it trains and explores with."""

import copy

import torch

from dualrl_plugins.nn.actors import Actor


class Averaging:
    """Each step of `actor` follows a noisy gradient, and a few can lose a task. Their average seldom does.

    `actor` is kept as its lead over `average`, so it follows when the policy is loaded or changed by hand.
    """

    def __init__(self, average: Actor) -> None:
        self._average, self.actor = average, copy.deepcopy(average)
        self.leads = [torch.zeros_like(layer) for layer in average.net.parameters()]
        self.timesteps = 0.0

    @torch.no_grad()
    def resume(self) -> None:
        self.actor.load_state_dict(self._average.state_dict())
        for layer, lead in zip(self.actor.net.parameters(), self.leads, strict=True):
            layer.add_(lead)

    @torch.no_grad()
    def add(self, timesteps: float, share: float) -> None:
        """`actor` has served `timesteps` more. The average is over the last `share` of them all."""
        self.timesteps += timesteps
        weight = timesteps / max(share * self.timesteps, timesteps)
        layers = self._average.net.parameters(), self.actor.net.parameters(), self.leads
        for average, layer, lead in zip(*layers, strict=True):
            torch.sub(layer, average.lerp_(layer, weight), out=lead)
        self.resume()
