"""What held-out episodes say of an ensemble of critics."""

import torch
from torch import Tensor, nn

AVERAGING_RATE = 0.01
SIGNIFICANCE = 3.0  # standard errors


class Evidence(nn.Module):
    """Each member never trains on one fold of the episodes, so every row has a member that can be tested."""

    means: Tensor
    """Running means of 1, claim², claim·outcome and (claim·outcome)²."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count
        self.register_buffer("means", torch.zeros(1, 4))

    def held_out(self, groups: Tensor) -> Tensor:
        """Shape (count, runs, rows), and 1 for the member that does not see the row. A lone one sees all."""
        members = torch.arange(self.count, device=groups.device)[:, None, None]
        return (groups % self.count == members) * float(self.count > 1)

    def measure(self, advantages: Tensor, surprises: Tensor, held_out: Tensor) -> Tensor:
        """A batch's terms for `record`, from each member's `advantages` and how much better each row did."""
        claimed = (advantages * held_out).sum(0) if self.count > 1 else advantages[0]
        products = claimed * surprises
        return torch.stack(
            [torch.ones_like(claimed), claimed.square(), products, products.square()], -1
        ).mean(-2)

    def record(self, terms: Tensor) -> None:
        self.means.lerp_(terms, AVERAGING_RATE)

    @property
    def advantage_size(self) -> Tensor:
        return (self.means[:, 1:2] / self.means[:, :1].clamp(min=1e-30)).sqrt().clamp(min=1e-6)

    def reliability(self, rows: Tensor, batch_size: int) -> Tensor:
        """A lower bound on the share of a claimed advantage that comes true, from 0 to 1."""
        if self.count == 1:  # nothing can test it
            return torch.ones_like(rows)
        seen, claims, products, squares = self.means.split(1, 1)
        judged = rows.minimum(seen * (batch_size / AVERAGING_RATE)).clamp(min=1)
        proven = products - SIGNIFICANCE * (squares * seen / judged).sqrt()
        return (proven / claims.clamp(min=1e-30)).clamp(0, 1)
