"""An ensemble's networks as simulators: their average, or each by itself."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from dualrl_plugins.models.simulator import Simulator, Step
from dualrl_plugins.nn.stacked import run_stack

if TYPE_CHECKING:
    from dualrl_plugins.models.ensemble import Ensemble

Known = Callable[[Tensor, Tensor, Tensor], Any]
LEAST_NOISE = 1e-3


def predict(layers: Sequence[Tensor], inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each member's scaled means, their uncalibrated noise, and the logit of termination."""
    outputs = run_stack(layers, inputs)
    size = outputs.shape[2] // 2
    means, noise, logits = outputs.split([size, size, 1], dim=2)
    return means, functional.softplus(noise - 1) + LEAST_NOISE, logits.squeeze(2)


def disagreement(means: Tensor) -> tuple[Tensor, Tensor]:
    """The standard deviation of the members' means in each column, and its root mean square in each row."""
    means = means.detach()
    variances = (means - means.mean(0)).square_().sum(0).div_(len(means) - 1)
    return variances.sqrt(), variances.mean(1).sqrt()


class EnsembleSimulator(Simulator):
    """What both kinds share: the weights of the `chosen` members as they stand, and the env's units."""

    def __init__(self, ensemble: "Ensemble", chosen: Sequence[int]) -> None:
        self.chosen = list(chosen)
        self._layers = [layer.detach()[self.chosen] for layer in ensemble.network.layers()]
        self._units, self._calibration = ensemble.units, ensemble.calibration
        self._reward, self._termination = ensemble.reward, ensemble.termination

    def _draw(
        self,
        given: tuple[Tensor, Tensor],
        means: Tensor,
        noise: Tensor,
        ending: Tensor,
        generator: torch.Generator | None,
    ) -> Step:
        if generator is not None:
            draws = torch.randn(means.shape, generator=generator, device=means.device)
            draws[:, -1] = 0  # only the expected reward matters
            means = torch.addcmul(means, draws, noise.detach() * self._calibration)
        following, rewards = self._units.outcomes(given[0], means)
        if self._reward is not None:
            rewards = _known("reward", self._reward(*given, following), rewards)
        if self._termination is not None:
            ending = _known("termination", self._termination(*given, following), ending)
        elif not self._units.can_end:
            ending = torch.zeros_like(rewards)
        return Step(following, rewards, ending)


class Members(EnsembleSimulator):
    """Draws from the posterior. Each run of rows follows one member."""

    def __init__(self, ensemble: "Ensemble", chosen: Sequence[int]) -> None:
        super().__init__(ensemble, chosen)
        self.n_models = len(chosen)

    def step(self, observations: Tensor, actions: Tensor, generator: torch.Generator | None) -> Step:
        inputs = self._units.inputs(observations, actions).unflatten(0, (self.n_models, -1))
        means, noise, logits = (part.flatten(0, 1) for part in predict(self._layers, inputs))
        return self._draw((observations, actions), means, noise, logits.sigmoid(), generator)


class Reference(EnsembleSimulator):
    """The members' average, which is the least-squares estimate under the posterior.

    Rewards rise by `optimism` reward spreads for each factor of e by which the members disagree more than
    `usual`.
    """

    def __init__(self, ensemble: "Ensemble", optimism: float, usual: float) -> None:
        super().__init__(ensemble, range(ensemble.n_members))
        self._bonus, self._usual = optimism * self._units.reward_scale, max(usual, 1e-12)

    def step(self, observations: Tensor, actions: Tensor, generator: torch.Generator | None) -> Step:
        inputs = self._units.inputs(observations, actions).expand(len(self.chosen), -1, -1)
        means, noise, logits = predict(self._layers, inputs)
        step = self._draw(
            (observations, actions), means.mean(0), noise.mean(0), logits.sigmoid().mean(0), generator
        )
        deviations, overall = disagreement(means)
        rewards = step.rewards
        if self._bonus:
            rewards = rewards + self._bonus * (overall / self._usual).log_().clamp_(min=0)
        uncertainty = (deviations * self._units.target_spread)[:, :-1].reshape(observations.shape)
        return step._replace(rewards=rewards, uncertainty=uncertainty)


def _known(name: str, returned: Any, learned: Tensor) -> Tensor:
    """What the user's function `returned`. If it has no gradient, it borrows that of the `learned` values."""
    values = torch.as_tensor(returned, device=learned.device)
    if values.shape not in ((len(learned),), (len(learned), 1)):
        raise ValueError(
            f"The {name} function must return one value for each of {len(learned)} rows, "
            f"not the shape {tuple(values.shape)}."
        )
    values = values.flatten().float()
    return values if values.requires_grad else values + (learned - learned.detach())
