"""What held-out episodes say of an ensemble of critics."""

import torch
from torch import Tensor, nn


class Evidence(nn.Module):
    """Each member never trains on one fold of the episodes, so every row has a member that can be tested."""

    means: Tensor
    """Running means of 1, claim², claim·outcome, (claim·outcome)² and error²."""

    def __init__(self, count: int, memory: int) -> None:
        super().__init__()
        self.count, self._memory = count, memory
        self.register_buffer("means", torch.zeros(1, 5))

    def held_out(self, groups: Tensor) -> Tensor:
        """Shape (count, runs, rows), and 1 for the member that does not see the row. A lone one sees all."""
        members = torch.arange(self.count, device=groups.device)[:, None, None]
        return (groups % self.count == members) * float(self.count > 1)

    def measure(self, advantages: Tensor, errors: Tensor, surprises: Tensor, held_out: Tensor) -> Tensor:
        """A batch's terms for `record`, from each member's figures and how much better each row did."""
        claimed, missed = (
            (part * held_out).sum(0) if self.count > 1 else part[0] for part in (advantages, errors)
        )
        products = claimed * surprises
        terms = torch.ones_like(claimed), claimed.square(), products, products.square(), missed.square()
        return torch.stack([term.mean(-1) for term in terms], -1)

    def record(self, terms: Tensor) -> None:
        self.means.lerp_(terms, 1 / self._memory)

    @property
    def advantage_size(self) -> Tensor:
        return (self.means[:, 1:2] / self.means[:, :1].clamp(min=1e-30)).sqrt().clamp(min=1e-6)

    @property
    def noise_share(self) -> Tensor:
        """Of how a state's outcomes vary, the share that the action does not explain."""
        claims, errors = self.means[:, 1:2], self.means[:, 4:]
        return 1 - claims / (claims + errors).clamp(min=1e-30)

    def reliability(self, rows: Tensor, batch_size: int, standard_errors: Tensor) -> Tensor:
        """A lower bound on the share of a claimed advantage that comes true, from 0 to 1."""
        if self.count == 1:  # nothing can test it
            return torch.ones_like(rows)
        seen, claims, products, squares, _ = self.means.split(1, 1)
        judged = rows.minimum(seen * (batch_size * self._memory)).clamp(min=1)
        proven = products - standard_errors * (squares * seen / judged).sqrt()
        return (proven / claims.clamp(min=1e-30)).clamp(0, 1)
