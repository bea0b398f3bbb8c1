from torch import Tensor

from dualrl_plugins import Divergence


class LeCam(Divergence):
    """The triangular discrimination. f'(x) = 1 - 4/(x + 1)² never reaches 1."""

    upper_bound = 1.0

    def f(self, x: Tensor) -> Tensor:
        return (x - 1) ** 2 / (x + 1)

    def ratio(self, y: Tensor) -> Tensor:
        return (2 * (1 - y).clamp(min=0).rsqrt() - 1).clamp(min=0)
