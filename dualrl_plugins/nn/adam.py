"""Adam on one flat buffer."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

EPSILON = 1e-8


def flatten(parameters: Sequence[Tensor]) -> Tensor:
    """Move `parameters` into one vector, of which they become views."""
    flat = torch.cat([parameter.detach().flatten() for parameter in parameters])
    for parameter, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
        parameter.data = part.view_as(parameter)
    return flat


class Adam:
    """A step is a few tensor operations however many parameters there are, and a CUDA graph can hold it.

    The parameters must be on their device already.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
    ) -> None:
        self.parameters = list(parameters)
        self.flat = flatten(self.parameters)
        self.betas, self._weight_decay = betas, weight_decay
        self.means, self.squares = torch.zeros_like(self.flat), torch.zeros_like(self.flat)
        self.corrections = self.flat.new_zeros(2)  # 1 - β^t, for each moment
        self._ones, self._shares = self.flat.new_ones(2), self.flat.new_tensor([1 - beta for beta in betas])
        self._first, self._second = self.corrections
        self._scratch = torch.empty_like(self.flat)

    @property
    def steps_taken(self) -> float:
        """Roughly, as the correction for the moments' start tells it. Many are infinite."""
        left = 1 - float(self._second)
        return math.log(left) / math.log(self.betas[1]) if left > 0 else math.inf

    def gradients(self, loss: Tensor, *, retain_graph: bool = False) -> Sequence[Tensor]:
        if not loss.requires_grad:
            return [torch.zeros_like(p) for p in self.parameters]
        return torch.autograd.grad(loss, self.parameters, retain_graph=retain_graph, materialize_grads=True)

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], rate: float | Tensor) -> None:
        """A tensor `rate` holds one number, or one for each entry of `flat`."""
        gradient = torch.cat([part.reshape(-1) for part in gradients], out=self._scratch)
        self.corrections.lerp_(self._ones, self._shares)
        root = self._second.sqrt()
        length = root / self._first * rate
        self.means.lerp_(gradient, 1 - self.betas[0])
        self.squares.lerp_(gradient.mul_(gradient), 1 - self.betas[1])
        sizes = torch.sqrt(self.squares, out=self._scratch).add_(root, alpha=EPSILON)
        if self._weight_decay:
            self.flat.mul_(1 - rate * self._weight_decay)
        self.flat.addcmul_(torch.div(self.means, sizes, out=sizes), length, value=-1)

    def descend(self, loss: Tensor, rate: float | Tensor) -> None:
        self.step(self.gradients(loss), rate)

    def parts(self, vector: Tensor) -> list[Tensor]:
        """Views of a vector like `flat`, in the parameters' shapes."""
        pieces = vector.split([parameter.numel() for parameter in self.parameters])
        return [piece.view_as(parameter) for piece, parameter in zip(pieces, self.parameters, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        moments = {"means": self.parts(self.means), "squares": self.parts(self.squares)}
        return moments | {"corrections": self.corrections}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.corrections.copy_(state["corrections"])
        for name in ("means", "squares"):
            for part, saved in zip(self.parts(getattr(self, name)), state[name], strict=True):
                part.copy_(saved)
