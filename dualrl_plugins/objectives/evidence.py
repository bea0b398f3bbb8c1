"""What held-out episodes say of an ensemble of critics."""

import torch
from torch import Tensor, nn

from dualrl_plugins.nn.mlp import MLP
from dualrl_plugins.nn.multiplier import Multiplier

AVERAGING_RATE = 0.01
SIGNIFICANCE = 3.0  # standard errors
DECAY_RANGE, DECAY_RATE = (1e-2, 30.0), 0.01


class Evidence(nn.Module):
    """Each member never trains on one fold of the episodes, so every row has a member that can be tested."""

    means: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count, self.decay = count, Multiplier(0.1, DECAY_RANGE)
        self.register_buffer("means", torch.zeros(1, 6))

    def held_out(self, groups: Tensor) -> Tensor:
        """Shape (count, runs, rows), and 1 for the member that does not see the row. A lone one sees all."""
        members = torch.arange(self.count, device=groups.device)[:, None, None]
        return (groups % self.count == members) * float(self.count > 1)

    def measure(self, errors: Tensor, advantages: Tensor, surprises: Tensor, held_out: Tensor) -> Tensor:
        """A batch's terms for `record`.

        `errors` and `advantages` are each member's. `surprises` is how much better than usual each row did.
        """
        tested = held_out if self.count > 1 else 1 - held_out
        squares, claimed = errors.square(), (advantages * tested).sum(0)
        untrained, products = (squares * tested).sum(0), claimed * surprises
        trained = (squares * (1 - held_out)).sum(0) / max(self.count - 1, 1)
        terms = [torch.ones_like(claimed), trained, untrained, claimed.square(), products, products.square()]
        return torch.stack(terms, -1).mean(-2)

    def record(self, terms: Tensor, overfit: Tensor) -> None:
        """Weight decay is the multiplier of a bound, `overfit`, on `gap`."""
        self.means.lerp_(terms, AVERAGING_RATE)
        self.decay.ascend(self.gap / overfit - 1, DECAY_RATE)

    @property
    def gap(self) -> Tensor:
        """The squared error that members shed on their own rows, over the variance of their advantages."""
        return (self.means[:, 2:3] - self.means[:, 1:2]) / self.means[:, 3:4].clamp(min=1e-30)

    @property
    def advantage_size(self) -> Tensor:
        return (self.means[:, 3:4] / self.means[:, :1].clamp(min=1e-30)).sqrt().clamp(min=1e-6)

    def reliability(self, rows: Tensor, batch_size: int) -> Tensor:
        """A lower bound on the share of a claimed advantage that comes true, from 0 to 1."""
        seen, _, _, claims, products, squares = self.means.split(1, 1)
        judged = rows.minimum(seen * (batch_size / AVERAGING_RATE)).clamp(min=1)
        proven = products - SIGNIFICANCE * (squares * seen / judged).sqrt()
        return (proven / claims.clamp(min=1e-30)).clamp(0, 1)

    def shrink(self, network: MLP, learning_rate: Tensor) -> None:
        kept = (-self.decay.value * learning_rate).exp()
        for weights in network.layers[::2]:
            weights.view(len(kept), -1).mul_(kept)
