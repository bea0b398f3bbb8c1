"""Networks that value states and actions. Layer norm bounds what they say off the data."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dualrl_plugins.nn.distributions import pick
from dualrl_plugins.nn.mlp import MLP, Activation


class Members(nn.Module):
    """`count` networks for each run, which all read the run's rows."""

    def __init__(self, sizes: Sequence[int], activation: Activation, count: int, normalise: bool) -> None:
        super().__init__()
        self.net, self.count = (
            MLP(sizes, activation, count=count, normalise=normalise, output_gain=0.1),
            count,
        )

    def rescale(self, factor: float, shift: float) -> None:
        self.net.rescale(factor, shift)

    def outputs(self, inputs: Tensor, *, frozen: bool = False) -> Tensor:
        """From (runs, batch, inputs), or from each member's own inputs, to (count, runs, batch, outputs)."""
        count, fast = self.count, not torch.is_inference_mode_enabled()  # readings keep full precision
        if inputs.dim() == 3 and count == 1:
            return self.net.forward(inputs, allow_bfloat16=fast, frozen=frozen).unsqueeze(0)
        own = inputs.expand(count, *inputs.shape[-3:]).transpose(0, 1).flatten(0, 1)
        return (
            self.net.forward(own, allow_bfloat16=fast, frozen=frozen)
            .unflatten(0, (-1, count))
            .transpose(0, 1)
        )


class Value(Members):
    """V(s), of shape (runs, batch)."""

    def __init__(self, sizes: Sequence[int], activation: Activation, normalise: bool = True) -> None:
        super().__init__([*sizes, 1], activation, 1, normalise)

    def forward(self, features: Tensor) -> Tensor:
        return self.outputs(features).view(features.shape[:-1])


class Critic(Members):
    """Q(s, a), of shape (count, runs, batch). A `frozen` pass sends no gradient to the weights."""

    def forward(self, features: Tensor, actions: Tensor, *, frozen: bool = False) -> Tensor:
        raise NotImplementedError

    def slopes(self, features: Tensor, actions: Tensor) -> Tensor:
        """Each member's ∂Q/∂a, of shape (count, runs, batch, parts). No gradient passes through it."""
        probes = actions.detach().expand(self.count, *actions.shape).clone().requires_grad_()
        return torch.autograd.grad(self.forward(features, probes, frozen=True).sum(), probes)[0]


class ContinuousCritic(Critic):
    """The action joins the inputs."""

    def forward(self, features: Tensor, actions: Tensor, *, frozen: bool = False) -> Tensor:
        inputs = torch.cat([features.expand(*actions.shape[:-1], -1), actions], -1)
        return self.outputs(inputs, frozen=frozen).squeeze(-1)


class DiscreteCritic(Critic):
    """An output for each action, summed over the parts of a MultiDiscrete one.

    Probabilities in place of actions give expectations.
    """

    sizes: tuple[int, ...] | None = None

    def forward(self, features: Tensor, actions: Tensor, *, frozen: bool = False) -> Tensor:
        return self.choose(self.every(features, frozen=frozen), actions)

    def every(self, features: Tensor, *, frozen: bool = False) -> Tensor:
        """Shape (count, runs, batch, columns)."""
        return self.outputs(features, frozen=frozen)

    def rescale(self, factor: float, shift: float) -> None:
        super().rescale(factor, shift / len(self.sizes or [1]))

    def choose(self, every: Tensor, actions: Tensor) -> Tensor:
        return (every * actions).sum(-1) if actions.is_floating_point() else pick(every, actions, self.sizes)


class DuelingCritic(DiscreteCritic):
    """A last output is common to all actions, so one that is seldom taken is valued like the rest."""

    def every(self, features: Tensor, *, frozen: bool = False) -> Tensor:
        own, common = self.outputs(features, frozen=frozen).tensor_split([-1], -1)
        return own + common

    def rescale(self, factor: float, shift: float) -> None:
        super().rescale(factor, shift / 2)
