"""An ensemble's networks as simulators: their average, or each by itself."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from dualrl_plugins.interfaces.simulator import Simulator, Step
from dualrl_plugins.nn.mlp import MLP, has_fast_bfloat16, run_quickly, swish
from dualrl_plugins.nn.replays import Snapshot

if TYPE_CHECKING:
    from dualrl_plugins.models.ensemble import Ensemble

Known = Callable[[Tensor, Tensor, Tensor], Any]
MIN_NOISE = 1e-3


def make_members(count: int, sizes: Sequence[int]) -> MLP:
    network = MLP(sizes, swish, count=count)
    for weights, biases in zip(network.layers[::2], network.layers[1::2], strict=True):
        torch.nn.init.normal_(weights, std=weights.shape[1] ** -0.5)
        torch.nn.init.zeros_(biases)
    return network


def layers_of(network: MLP) -> list[Tensor]:
    """In bfloat16 where that is faster. A model's noise is far coarser than its rounding."""
    return [layer.bfloat16() if has_fast_bfloat16(layer.device) else layer for layer in network.layers]


def run_members(layers: Sequence[Tensor], inputs: Tensor) -> Tensor:
    return run_quickly(layers, inputs, swish).float()


def split(outputs: Tensor) -> tuple[Tensor, ...]:
    """A network's outputs as scaled means, raw noise, and one column for the logit of termination."""
    size = outputs.shape[-1] // 2
    return outputs.split_with_sizes([size, size, 1], dim=-1)


def noise_scale(raw: Tensor) -> Tensor:
    """The expected |error|, before calibration."""
    return functional.softplus(raw - 1) + MIN_NOISE


def ending_logits(raw: Tensor) -> Tensor:
    """Shifted, since this output is untrained until a first episode ends, when endings are rare."""
    return raw - 4


def disagreement(means: Tensor, average: Tensor) -> Tensor:
    """The variance of the members' means about their average, for each row and column."""
    return (means - average).detach().square_().sum(0).div_(means.shape[0] - 1)


class EnsembleSimulator(Simulator, Snapshot):
    """What both kinds share: the weights of the `chosen` members as they stand, and the env's units."""

    def __init__(self, ensemble: Ensemble, chosen: Sequence[int]) -> None:
        self.chosen = torch.tensor(chosen, device=ensemble.calibration.device)
        self._layers = [layer.detach()[self.chosen] for layer in layers_of(ensemble.network)]
        self._units, self._calibration = ensemble.units, ensemble.calibration
        self._reward, self._termination = ensemble.reward, ensemble.termination
        self.is_replayable = self._reward is None and self._termination is None

    def _draw(
        self,
        observations: Tensor,
        actions: Tensor,
        outputs: Sequence[Tensor],
        generator: torch.Generator | None,
    ) -> Step:
        """`outputs` are the three parts that `split` gives, the means already pooled."""
        means, noise, logits = outputs
        if generator is not None:
            draws = torch.randn(means.shape, generator=generator, device=means.device)
            draws[:, -1] = 0  # only the expected reward matters
            means = torch.addcmul(means, draws, self._pool(noise_scale(noise.detach())) * self._calibration)
        following, rewards = self._units.outcomes(observations, means)
        if self._reward is not None:
            rewards = _known("reward", self._reward(observations, actions, following), rewards)
        if self._units.can_end:
            ending = self._pool(ending_logits(logits).sigmoid()).view(-1)
        else:
            ending = torch.zeros_like(rewards)
        if self._termination is not None:
            ending = _known("termination", self._termination(observations, actions, following), ending)
        return Step(following, rewards, ending)

    @abstractmethod
    def _pool(self, values: Tensor) -> Tensor:
        """From (members, each one's rows, columns) to (rows, columns)."""


class Members(EnsembleSimulator):
    """Draws from the posterior. Each run of rows follows one member."""

    def __init__(self, ensemble: Ensemble, chosen: Sequence[int], judge: Reference | None = None) -> None:
        """Rewards get the bonus of any `judge`."""
        super().__init__(ensemble, chosen)
        self.n_models, self._judge = len(chosen), judge

    def step(self, observations: Tensor, actions: Tensor, generator: torch.Generator | None) -> Step:
        inputs = self._units.inputs(observations, actions)
        means, *rest = split(run_members(self._layers, inputs.view(self.n_models, -1, inputs.shape[1])))
        step = self._draw(observations, actions, [self._pool(means), *rest], generator)
        if self._judge is None or not self._judge.has_bonus:
            return step
        return step._replace(rewards=step.rewards + self._judge.bonus_for(observations, actions))

    def _pool(self, values: Tensor) -> Tensor:
        return values.flatten(0, 1)


class Reference(EnsembleSimulator):
    """The members' average, which is the least-squares estimate under the posterior.

    Rewards rise by `optimism` reward spreads for each factor of e by which the members disagree more than
    `usual`. A negative one is pessimism.
    """

    def __init__(self, ensemble: Ensemble, optimism: float, usual: float) -> None:
        super().__init__(ensemble, range(ensemble.n_members))
        bonus, spreads = optimism * self._units.reward_scale, self._units.target_spread
        self._bonus, self.has_bonus, self._is_hopeful = spreads.new_tensor(bonus), bonus != 0, bonus > 0
        self._per_usual = torch.full_like(spreads, 1 / (len(spreads) * max(usual, 1e-12) ** 2))

    def step(self, observations: Tensor, actions: Tensor, generator: torch.Generator | None) -> Step:
        means, *rest = self._outputs(observations, actions)
        average = self._pool(means)
        following, rewards, ending, _ = self._draw(observations, actions, [average, *rest], generator)
        variances = disagreement(means, average)
        if self.has_bonus:
            rewards = rewards + self._bonus_at(variances)
        if self._is_hopeful:
            return Step(following, rewards, ending)
        uncertainty = variances.sqrt_().mul_(self._units.target_spread)[:, :-1]
        return Step(following, rewards, ending, uncertainty.reshape(observations.shape))

    @torch.no_grad()
    def bonus_for(self, observations: Tensor, actions: Tensor) -> Tensor:
        means = self._outputs(observations, actions)[0]
        return self._bonus_at(disagreement(means, self._pool(means)))

    def _bonus_at(self, variances: Tensor) -> Tensor:
        return self._bonus / 2 * (variances * self._per_usual).sum(-1).clamp_(min=1).log_()

    def _outputs(self, observations: Tensor, actions: Tensor) -> tuple[Tensor, ...]:
        inputs = self._units.inputs(observations, actions).expand(len(self.chosen), -1, -1)
        return split(run_members(self._layers, inputs))

    def _pool(self, values: Tensor) -> Tensor:
        return values.mean(0)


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
