"""Adam on explicit gradients."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


class Adam:
    """Torch's fused Adam, less the per-step bookkeeping and slow first import of `torch.optim.Adam`."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
    ) -> None:
        self.parameters = list(parameters)
        self._betas, self._weight_decay = betas, weight_decay
        # The kernel wants a count for each parameter. As views of one tensor, they advance in one call.
        self._steps = torch.zeros(len(self.parameters), device=self.parameters[0].device)
        self._state = {
            "means": [torch.zeros_like(p) for p in self.parameters],
            "squares": [torch.zeros_like(p) for p in self.parameters],
            "steps": list(self._steps),
        }

    def gradients(self, loss: Tensor, *, retain_graph: bool = False) -> Sequence[Tensor]:
        if not loss.requires_grad:
            return [torch.zeros_like(p) for p in self.parameters]
        found = torch.autograd.grad(loss, self.parameters, retain_graph=retain_graph, allow_unused=True)
        return [torch.zeros_like(p) if g is None else g for p, g in zip(self.parameters, found, strict=True)]

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], learning_rate: float) -> None:
        self._steps.add_(1)
        torch._fused_adamw_(
            tuple(self.parameters),
            [gradient.contiguous() for gradient in gradients],  # the fused kernel ignores strides
            self._state["means"],
            self._state["squares"],
            [],
            self._state["steps"],
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=learning_rate,
            weight_decay=self._weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def descend(self, loss: Tensor, learning_rate: float) -> None:
        self.step(self.gradients(loss), learning_rate)

    def reset(self) -> None:
        """Forget all past gradients."""
        for tensors in self._state.values():
            for tensor in tensors:
                tensor.zero_()

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensors in self._state.items():
            for tensor, saved in zip(tensors, state[name], strict=True):
                tensor.copy_(saved)
