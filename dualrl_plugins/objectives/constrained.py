"""Dual-V* on networks, within budgets on expected discounted costs (after COptiDICE, arXiv 2204.08957)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from dualrl_plugins.losses import budget_metrics
from dualrl_plugins.objectives.dual_v import DualVNetworks
from dualrl_plugins.solvers.batches import Batch

PRICE_INTERVAL = 10
INTEGRAL_GAIN, PROPORTIONAL_GAIN = 0.015, 0.5  # on the price's logarithm, per unit of relative excess
LOG_PRICE_RANGE = (-7.0, 4.0)  # in value units per cost unit
TOLERANCE = 0.1


class Prices(nn.Module):
    """Each cost's unit and Lagrange multiplier, and the total that the cost critic expects of π."""

    units: Tensor
    integral: Tensor
    log_prices: Tensor
    totals: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        for name, start in (("units", 1.0), ("integral", -1.0), ("log_prices", -1.0), ("totals", 0.0)):
            self.register_buffer(name, torch.full((count,), start))


class ConstrainedDualV(DualVNetworks):
    """Maximises reward less priced costs. Prices follow a critic C of the costs of π itself.

    The semi-gradient's weights are policy ratios, so E[w·c] is not π's cost and cannot do C's job.
    π never sees C, or it would seek out the actions whose cost C underrates.
    """

    def _build(self) -> None:
        super()._build()
        count = len(self.objective.budgets)
        self.cost = self._action_critic("cost", count, home=self.modules)
        self.modules["prices"] = self.prices = Prices(count)

    def _fit_units(self, grown: bool) -> None:
        costs, state = self.batches.replay.data.costs, self.prices
        typical = costs.reshape(len(costs), -1).float().square().mean(0).sqrt()
        units = typical.where(typical > 0, 1.0) / (1 - self.objective.gamma) ** 0.5
        if not self.scalars.fitted_rows or any(map(self._is_other_scale, (units / state.units).tolist())):
            state.totals.mul_(units / state.units)
            state.units.copy_(units)
        super()._fit_units(grown)

    @torch.no_grad()
    def _policy_costs(self, features: Tensor) -> Tensor:
        return self.cost(features, self.actor.forward(features, fast=True).sample(self.generator), fast=True)

    def _regress(self, batch: Batch, features: Tensor, successor: Tensor) -> tuple[Tensor, Tensor]:
        if self.scalars.updates % PRICE_INTERVAL == 0:
            self._adapt_prices()
        costs = batch.costs / self.prices.units
        priced = batch._replace(rewards=batch.rewards - costs @ self.prices.log_prices.exp())
        backups, loss = super()._regress(priced, features, successor)
        later = batch.discounts[:, None] * self._policy_costs(self.policy.extract(batch.next_observations))
        return backups, loss + functional.mse_loss(
            self.cost(features, batch.actions, fast=True), costs + later
        )

    @torch.no_grad()
    def _adapt_prices(self) -> None:
        """A proportional-integral controller: the integral alone would circle, since C lags behind π."""
        state = self.prices
        state.totals.lerp_(self._policy_costs(self._start_features()).mean(0) * state.units, 0.1)
        excess = self._excess().clamp(-1, 1)
        state.integral.add_(excess, alpha=INTEGRAL_GAIN).clamp_(*LOG_PRICE_RANGE)
        state.log_prices.copy_(state.integral + PROPORTIONAL_GAIN * excess)

    def _excess(self) -> Tensor:
        """How far each total is above its budget, as a share of it. A budget near 0 counts as a small one."""
        state = self.prices
        budgets = state.totals.new_tensor(self.objective.budgets)
        return (state.totals - budgets) / torch.maximum(budgets.abs(), 0.1 * state.units)

    @property
    def expected_costs(self) -> Tensor:
        return self.prices.totals

    @property
    def shadow_prices(self) -> Tensor:
        """The return gained per unit of each budget. A budget that does not bind has none."""
        state = self.prices
        prices = state.log_prices.exp() * self.scalars.value_unit / state.units
        return prices * (state.integral > LOG_PRICE_RANGE[0])

    def finish(self) -> None:
        """Raise `ValueError` if a price has reached its ceiling and the cost is still too high."""
        super().finish()
        hopeless = (self.prices.integral >= LOG_PRICE_RANGE[1]) & (self._excess() > TOLERANCE)
        for index in hopeless.nonzero().flatten().tolist():
            raise ValueError(
                f"The budget {self.objective.budgets[index]:g} cannot be met. On this data the smallest "
                f"possible one is about {float(self.prices.totals[index]):.3g}, which the agent now spends."
            )

    def metrics(self) -> dict[str, float]:
        return super().metrics() | budget_metrics(self.prices.totals.tolist(), self.shadow_prices.tolist())
