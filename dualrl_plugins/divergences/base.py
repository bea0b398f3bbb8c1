"""The divergence interface: two functions, and everything that follows from them."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor


class Divergence(ABC):
    """D_f(p ‖ q) = E_q[f(p/q)], for a convex f with f(1) = f'(1) = 0 and f(0) finite.

    Every method is elementwise and keeps its argument's shape and dtype.
    """

    upper_bound: float = math.inf
    """The y from which `ratio` is infinite."""

    @abstractmethod
    def f(self, x: Tensor) -> Tensor:
        """The generator, for x ≥ 0."""

    @abstractmethod
    def ratio(self, y: Tensor) -> Tensor:
        """max(0, f'⁻¹(y)): the x ≥ 0 that maximises x·y - f(x)."""

    def penalty(self, x: Tensor) -> Tensor:
        """f(x), with f(0) taken as a limit so that `f` may be written with x·log(x)."""
        return self.f(x.clamp(min=torch.finfo(x.dtype).tiny))

    def positive_conjugate(self, y: Tensor) -> Tensor:
        """f*_p(y) = max over x ≥ 0 of x·y - f(x). Its derivative is `ratio`."""
        finite = y < self.upper_bound
        y = torch.where(finite, y, 0.0)
        weight = self.ratio(y).detach()  # a maximiser's own movement adds nothing to the derivative
        return torch.where(finite & weight.isfinite(), weight * y - self.penalty(weight), math.inf)

    def conjugate(self, y: Tensor) -> Tensor:
        """f*(y), the maximum over all real x. Override it where f extends below 0."""
        return self.positive_conjugate(y)

    def derivatives(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """f'(x) and f''(x), for x > 0."""
        with torch.inference_mode(False), torch.enable_grad():
            x = x.detach().clone().requires_grad_()
            (slope,) = torch.autograd.grad(self.f(x).sum(), x, create_graph=True)
            (curvature,) = torch.autograd.grad(slope.sum(), x)
        return slope.detach(), curvature
