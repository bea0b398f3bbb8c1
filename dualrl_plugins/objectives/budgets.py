"""Budgets on expected discounted costs, for networks (after COptiDICE, arXiv 2204.08957)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dualrl_plugins.interfaces.objective import Batch, Networks, Objective, Rewards, Statistics, Wrapper
from dualrl_plugins.interfaces.solver import Losses
from dualrl_plugins.losses import regression_loss
from dualrl_plugins.nn.multiplier import Multiplier

AVERAGING_RATE = 0.01
PRICE_RANGE = (math.exp(-7), math.exp(4))  # in value units per cost unit
TOLERANCE = 0.1


class Budgeted(Wrapper):
    """Has `inner` maximise reward less priced costs. Prices follow a critic C of the costs of π itself.

    A semi-gradient's weights are policy ratios, so E[w·c] is not π's cost and cannot do C's job.
    π never sees C, or it would seek out the actions whose cost C underrates.
    """

    budgets: Tensor
    cost_units: Tensor
    expected_costs: Tensor

    def __init__(
        self, inner: Objective, budgets: Sequence[float], price_rate: float, price_gain: float
    ) -> None:
        super().__init__(inner)
        self._price_rate, self._price_gain = price_rate, price_gain
        self.register_buffer("budgets", torch.tensor([budgets]), persistent=False)
        self.register_buffer("cost_units", torch.full_like(self.budgets, math.inf))
        self.register_buffer("expected_costs", torch.zeros_like(self.budgets))
        self.integral = Multiplier(math.exp(-1), PRICE_RANGE, self.budgets.shape)

    def setup(self, make: Networks) -> None:
        super().setup(make)
        if "rewards" not in self.needs:
            raise ValueError(f"{type(self.inner).__name__} reads no rewards, so it cannot keep a budget.")
        self.costs = make.critic(self.budgets.shape[1])
        self.needs |= {"costs", "start_features", "noise", "next_noise", "next_features"}

    def units(self, rewards: Rewards) -> tuple[float, float]:
        """Costs keep their first units, unless a dataset given on loading is in quite others."""
        wanted = self.budgets.new_tensor([size or 1.0 for size in rewards.cost_sizes]) * math.sqrt(
            rewards.horizon
        )
        growth = wanted / self.cost_units
        if self.cost_units.isinf().any() or not (self.progress.online or (growth.log2().abs() < 1).all()):
            self.expected_costs.mul_(growth)
            self.cost_units.copy_(wanted)
        return super().units(rewards)

    def _excess(self) -> Tensor:
        """How far each total is above its budget, as a share of it. A budget near 0 counts as a small one."""
        return (self.expected_costs - self.budgets) / self.budgets.abs().maximum(0.1 * self.cost_units)

    def _prices(self) -> Tensor:
        """A proportional-integral controller: the integral alone would circle, since C lags behind π."""
        return self.integral.value * (self._price_gain * self._excess().clamp(-1, 1)).exp()

    def _announce_prices(self) -> None:
        self.progress.pressure.copy_(self._prices().sum(-1, keepdim=True))

    @torch.no_grad()
    def _policy_costs(self, features: Tensor, masks: Tensor | None, noise: Tensor) -> Tensor:
        return self.costs(features, self.actor.forward(features, masks, allow_bfloat16=True).choice(noise))

    def losses(
        self, batch: Batch, *, through_successors: bool, train_policy: bool
    ) -> tuple[Losses, Statistics]:
        if batch.masks is not None and batch.start_masks is None:
            raise ValueError(
                "With action masks, a budget needs a dataset in episodes, to know its start states' masks."
            )
        costs = batch.costs / self.cost_units[:, None]
        self._announce_prices()
        priced = batch._replace(rewards=batch.rewards - (costs * self._prices()[:, None]).sum(-1))
        losses, statistics = self.inner.losses(
            priced, through_successors=through_successors, train_policy=train_policy
        )
        later = batch.discounts * self._policy_costs(batch.next_features, batch.next_masks, batch.next_noise)
        cost_loss = regression_loss(self.costs(batch.features, batch.actions), costs.movedim(-1, 0) + later)
        if train_policy:
            totals = self._policy_costs(batch.start_features, batch.start_masks, batch.noise).mean(-1).T
            statistics = statistics | {"expected_costs": totals * self.cost_units}
        return losses._replace(auxiliary=losses.auxiliary + cost_loss.sum(0)), statistics

    def after_step(self, statistics: Statistics) -> None:
        super().after_step(statistics)
        if "expected_costs" in statistics:
            self.expected_costs.lerp_(statistics["expected_costs"], AVERAGING_RATE * self.policy_interval)
            self.integral.ascend(self._excess(), self._price_rate * self.policy_interval)

    @property
    def shadow_prices(self) -> Tensor:
        """The return gained per unit of each budget. A budget that does not bind has none."""
        binds = self.integral.log_value > self.integral.log_bounds[0] + 1e-4
        return self._prices() * self.progress.value_unit / self.cost_units * binds

    def current_alpha(self) -> Tensor:
        self._announce_prices()
        return self.inner.current_alpha()  # type: ignore[operator]

    def finish(self) -> None:
        """Raise `ValueError` if a price has reached its ceiling and the cost is still too high."""
        hopeless = (self.integral.log_value > self.integral.log_bounds[1] - 1e-4) & (
            self._excess() > TOLERANCE
        )
        for budget, total in zip(
            self.budgets[hopeless].tolist(), self.expected_costs[hopeless].tolist(), strict=True
        ):
            raise ValueError(
                f"The budget {budget:g} cannot be met. On this data the smallest possible one is about "
                f"{total:.3g}, which the agent now spends."
            )

    def metrics(self, statistics: Statistics) -> dict[str, Tensor]:
        named = {"cost": self.expected_costs, "shadow_price": self.shadow_prices}
        own = {
            f"{name}_{index}": column for name, table in named.items() for index, column in enumerate(table.T)
        }
        return self.inner.metrics({k: v for k, v in statistics.items() if k != "expected_costs"}) | own
