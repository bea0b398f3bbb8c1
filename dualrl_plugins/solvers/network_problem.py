"""One update of an `Objective`: draw a batch, take its losses, step Adam, and move what follows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dualrl_plugins.core.checks import DivergenceError
from dualrl_plugins.data.replay import map_leaves
from dualrl_plugins.interfaces.objective import Batch, Objective, Statistics
from dualrl_plugins.interfaces.solver import DualProblem, DualSolver, Losses
from dualrl_plugins.nn.adam import Adam
from dualrl_plugins.nn.guard import LastGood
from dualrl_plugins.solvers.batches import Feed
from dualrl_plugins.solvers.graphs import Graphs
from dualrl_plugins.solvers.tapes import Tapes

CHECK_INTERVAL = 500
MAX_VALUE_EXCESS = 100  # times the span of the returns that the rewards allow


class NetworkProblem(DualProblem):
    """`objective` is set up, and on its device. `extractor` maps a batch's scaled inputs to features."""

    def __init__(self, objective: Objective, feed: Feed, extractor: nn.Module | None = None) -> None:
        self.objective, self.feed, self._extractor = objective, feed, extractor
        self.modules = nn.ModuleDict({"extractor": extractor, "objective": objective})  # type: ignore[dict-item]
        self.trained = {name: p for name, p in self.modules.named_parameters() if p.requires_grad}
        self.optimiser = Adam(self.trained.values(), betas=(objective.momentum, 0.999))
        self._paces = torch.ones_like(self.optimiser.flat)
        for network, pace in objective.paces().items():
            slowed = set(network.parameters())
            for parameter, part in zip(self.trained.values(), self.optimiser.parts(self._paces), strict=True):
                if parameter in slowed:
                    part.view(len(pace), -1).copy_(pace)
        acting = set(objective.actor.parameters())
        self._acts = torch.cat(
            [p.new_full((p.numel(),), p in acting, dtype=torch.bool) for p in self.trained.values()]
        )
        self._n_shared = sum(p.numel() for name, p in self.trained.items() if name.startswith("extractor."))
        self.updates, self.value_span, self.device = 0, float("inf"), self._paces.device
        self.statistics: Statistics = {}
        self.held_batch: Batch | None = None  # while a graph is recorded
        self._last_good: LastGood | None = None
        self._kept_at = self._verified_at = 0
        self.graphs: Graphs | None = None
        self.tapes = Tapes(self) if self._paces.is_cpu and extractor is None else None

    def update(self, solver: DualSolver) -> None:
        if self._last_good is None or self.updates % CHECK_INTERVAL == 0:
            self.check()
        if self.graphs is not None:
            self.graphs.replay(solver, self.feed.get(self.updates))
        elif self.tapes is not None and solver.capturable:
            self.tapes.replay(solver)
        else:
            solver.step(self)

    @property
    def trains_policy(self) -> bool:
        return self.updates % self.objective.policy_interval == 0

    def losses(self, *, through_successors: bool = True) -> Losses:
        batch = self.held_batch or self.feed.get(self.updates)
        if self._extractor is not None:
            batch = self._extracted(self._extractor, batch, through_successors)
        losses, statistics = self.objective.losses(
            batch, through_successors=through_successors, train_policy=self.trains_policy
        )
        self._fresh = statistics
        if self.trains_policy:  # only such an update has every figure
            self.statistics = statistics | {"critic_loss": losses.current, "auxiliary_loss": losses.auxiliary}
        return losses

    def gradients(self, loss: Tensor, *, retain_graph: bool = False) -> Sequence[Tensor]:
        """Runs share no weights, so the gradient of their sum is each one's own."""
        return self.optimiser.gradients(loss.sum(), retain_graph=retain_graph)

    def apply(self, gradients: Sequence[Tensor]) -> None:
        progress = self.objective.progress
        own, rate = map(self._for_each_weight, (progress.policy_rate, progress.learning_rate))
        rates = own.where(self._acts, rate)
        if self._extractor is not None:  # it serves the policy and the critics alike, and comes first
            rates[: self._n_shared] = own.minimum(rate)
        self.optimiser.step(gradients, rates * self._paces)
        with torch.no_grad():
            progress.updates.add_(1)
            self.objective.after_step(self._fresh)
        self.updates += 1

    def _for_each_weight(self, by_run: Tensor) -> Tensor:
        return by_run.view(-1)

    def _extracted(self, extractor: nn.Module, batch: Batch, through_successors: bool) -> Batch:
        def features(inputs: Any) -> Tensor | None:
            return None if inputs is None else extractor(map_leaves(lambda leaf: leaf[0], inputs))[None]

        extractor.train()  # dropout and batch statistics belong to updates alone
        try:
            with torch.set_grad_enabled(through_successors):
                following = features(batch.next_features)
            now, starts = features(batch.features), features(batch.start_features)
        finally:
            extractor.eval()
        return batch._replace(features=now, next_features=following, start_features=starts)

    # The guard against divergence

    def state(self) -> list[Tensor]:
        """What an update changes, beside the optimiser's own."""
        untrained = (p for p in self.modules.parameters() if not p.requires_grad)
        return [*untrained, *self.modules.buffers()]

    def verify(self) -> None:
        """Before the policy is used: go back to the last good state and raise, unless it is finite."""
        if self._verified_at != self.updates and not self.optimiser.flat.sum().isfinite():
            self._give_up("a weight is no longer finite")
        self._verified_at = self.updates

    def check(self) -> None:
        """Keep the present state as the last good one, or go back to that and raise `DivergenceError`."""
        self.verify()
        if "value" in self.statistics:
            size = float(self.statistics["value"].detach().abs().mean(-1).max())
            if not size <= MAX_VALUE_EXCESS * self.value_span:
                self._give_up("values have grown far beyond any return")
        if self.tapes is not None:
            self.tapes.doubt()
        self._last_good, self._kept_at = LastGood(self.optimiser, tensors=self.state()), self.updates

    def _give_up(self, cause: str) -> None:
        failed_at, self.updates, self.statistics = self.updates, self._kept_at, {}
        if self._last_good is not None:
            self._last_good.restore()
        raise DivergenceError(
            f"Training diverged by update {failed_at:,}: {cause}. The agent is back at update "
            f"{self.updates:,}, and can be saved. Try a lower learning_rate."
        )

    # Results

    @torch.no_grad()
    def metrics(self) -> dict[str, float]:
        if not self.statistics:
            return {}
        losses = {name: self.statistics[name] for name in ("critic_loss", "auxiliary_loss")}
        found = {"objective": sum(losses.values())} | losses | self.objective.metrics(self.statistics)
        found["learning_rate"] = self.objective.progress.learning_rate
        means = {
            f"train/{name}": float(torch.as_tensor(value).float().mean()) for name, value in found.items()
        }
        return means | {"train/n_updates": self.updates}

    def state_dict(self) -> dict[str, Any]:
        self.verify()
        moments = self.optimiser.state_dict()
        for name in ("means", "squares"):
            moments[name] = dict(zip(self.trained, moments[name], strict=True))
        own = self.objective.state_dict()
        return {
            "updates": self.updates,
            "objective": {name: value for name, value in own.items() if "actor" not in name.split(".")},
            "optimiser": moments,
            "statistics": {name: value.detach() for name, value in self.statistics.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The policy's own weights are loaded apart."""
        actor = {
            name: value for name, value in self.objective.state_dict().items() if "actor" in name.split(".")
        }
        self.objective.load_state_dict(actor | state["objective"])
        moments = dict(state["optimiser"])
        for name in ("means", "squares"):
            moments[name] = [moments[name][key] for key in self.trained]
        self.optimiser.load_state_dict(moments)
        self.updates, self._last_good = state["updates"], None
        self.statistics = {name: value.to(self.device) for name, value in state["statistics"].items()}
        self.objective.progress.updates.fill_(self.updates)
