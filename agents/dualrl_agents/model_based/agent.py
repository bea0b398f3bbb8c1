"""What the model-based agents share: deciding when to plan, and saving."""

import copy
from typing import Any

import numpy as np

from dualrl_agents.base import Agent
from dualrl_agents.model_based.options import ModelBasedOptions as ModelBasedOptions
from dualrl_agents.model_based.parts import WithModel
from dualrl_plugins.core.checks import check_count
from dualrl_plugins.tabular.batch import MDPBatch


class ModelBasedAgent(WithModel):
    """Now and then has `planner` improve the policy. A subclass writes `_plan`."""

    _planned_with: Any = None  # what shaped the latest replanning's dynamics, if acting needs them
    _anneal_steps = 0.0  # the timesteps, at the end of the planned run, over which the policy settles

    _held_steps = 0  # for which a policy that came from another agent has yet to stand still

    def _start_from(self, source: Agent) -> None:
        self.context.inherited = True
        self._held_steps = self.options.hold_steps

    def _plan(self) -> None:
        """Ask the planner for updates against dynamics from the model, which has just been fitted."""
        raise NotImplementedError

    # Learning

    def _setup_learn(self, *arguments: Any) -> Any:
        self._follow_dataset()
        return super()._setup_learn(*arguments)

    def _plan_run(self, end: int) -> None:
        super()._plan_run(end)
        self._anneal_steps = self.options.anneal_share * (end - self.num_timesteps)

    def _warming_up(self) -> bool:
        wanted = self.options.learning_starts
        wanted = max(self.planner.warmup if wanted is None else wanted, 1)
        return self.online and (self.context.n_observed < wanted or not (self.planner.tabular or self.replay))

    def _explore(self, observations: Any) -> np.ndarray:
        if not self._n_updates and self._warming_up():
            if self.context.inherited:
                return self.policy.act(observations, self.rng, self._last_masks)
            return self.random_actions()
        if self._until_replan <= 0 or not self.context.online:  # it starts from a dataset
            self._replan()
        if self._last_masks is None:
            return self.planner.explore(observations, self.rng)
        return self.planner.act_within(self._last_masks, observations, self.rng)

    def _train(self) -> bool:
        online = self.online
        self._until_replan -= self.n_envs if online else 1
        early = self.model.stale and self.options.replan_every is None
        if self._until_replan > 0 and not early and online == self.context.online:
            return False
        if self._n_updates or not self._warming_up():
            self._replan()
        return self._settled()

    def _finish(self) -> None:
        """Leave a table that exploits what is known. Learning on starts by replanning to explore again."""
        if self.online and self.planner.tabular and self._n_updates:
            self.context.online = False
            self.model.fit()
            self._plan()
            self.context.online, self._until_replan = True, 0

    def _settled(self) -> bool:
        """Whether planning again on the same data would gain nothing."""
        return self.planner.tabular

    def _replan(self) -> None:
        self._update_context()
        self.model.stale = False
        if not self.planner.tabular:
            self.context.period, self.context.unrest = self._period(), self._anneal_factor()
            if self._held_steps > 0:
                self.context.unrest, self._held_steps = 0.0, self._held_steps - self.context.period
        if self.planner.acts_with_model:
            self._planned_with = [self.rng.bit_generator.state, self.context.n_observed, self.context.unrest]
        self.model.fit()
        self._plan()
        self._n_updates += 1
        self._until_replan = self.options.replan_every or self.planner.replan_every

    def _period(self) -> int:
        period = self.options.replan_every or self.planner.replan_every
        if not (self.online and self._n_updates):
            return period
        refilling = len(self.replay) < min(
            self.context.n_observed, self.options.buffer_size, self.options.refill_rows
        )
        return 0 if refilling else max(period, self.n_envs)

    def _anneal_factor(self) -> float:
        """The user gets the last policy, so it should have settled, and stopped seeking what is new."""
        if self._anneal_steps < self.options.min_anneal_steps:
            return 1.0
        return min(
            max(
                (self._total_timesteps - self.num_timesteps) / self._anneal_steps,
                self.options.min_anneal_factor,
            ),
            1.0,
        )

    # Using the result

    def _act(self, observations: Any, rng: np.random.Generator | None, allowed: Any) -> np.ndarray:
        if allowed is None:
            return self.planner.act(observations, rng)
        return self.planner.act_within(allowed, observations, rng)

    def _check_policy_acts(self, refusal: str) -> None:
        if self.planner.acts_with_model:
            raise ValueError(
                f"The solver {type(self.planner).__name__} searches the model for each action, so it "
                f"{refusal}. Use predict, or train with solver='dyna' or 'backprop'."
            )

    def _values(self, observations: Any) -> np.ndarray:
        return self.planner.values(observations)

    def _action_values(self, observations: Any, actions: np.ndarray) -> np.ndarray:
        if not self.planner.tabular:
            return self.planner.action_values(observations, actions)
        policy, fitted = self.policy, MDPBatch.of(self.model.impartial().reference(optimistic=False))
        backups = fitted.action_values(policy.state_values[None], self.gamma)[0]
        return backups[policy.index(observations), policy.columns(actions)]

    def posterior_action_values(self, n_samples: int = 100, seed: int | None = 0) -> np.ndarray:
        """Q* in each of `n_samples` MDPs drawn from the posterior, shape (n_samples, S, A). For tables."""
        if not self.model.tabular:
            raise ValueError("Posterior action values need TabularPolicy.")
        n_samples, rng = check_count("n_samples", n_samples), np.random.default_rng(seed)
        self._follow_dataset()
        model = copy.deepcopy(self.model, {id(self.context): self.context})  # looking must not change the run
        model.fit()
        model = model.impartial()
        draws = (MDPBatch.of(model.sample(1, rng)) for _ in range(n_samples))
        return np.stack([draw.optimise(self.policy.table, self.gamma)[1] for draw in draws])

    @property
    def regret(self) -> float | None:
        """The expected reward lost over all env steps so far. None unless the env has an exact model."""
        return None if self._regret_of is None and not self._regret else self._regret

    def _metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {"train/n_updates": self._n_updates}
        if self._n_updates:
            metrics |= self.model.metrics() | self.planner.metrics()
        if self.online and self._regret_of is not None:
            metrics["rollout/regret"] = self._regret
        return metrics

    # Saving

    def _state(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "collected": self._collected and self._collected.state_dict(),
            "planner": self.planner.state_dict(),
            "counters": [self.context.n_observed, self._until_replan, self._regret],
            "planned_with": self._planned_with,
            "planned_online": self.context.online,
            "dataset": self._seen,
        } | (
            {}
            if self.planner.tabular
            else {
                "settling": self._anneal_steps,
                "visits": self._visits.state_dict(),
                "start": [self.context.inherited, self._held_steps],
            }
        )

    def _restore(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        context, self._planned_with = self.context, state["planned_with"]
        context.online, self._seen, self._collected = state["planned_online"], state["dataset"], None
        if state.get("collected") is not None:
            self._collected = self._new_model()
            self._collected.load_state_dict(state["collected"])
        if not self.planner.tabular:
            self._anneal_steps = state["settling"]
            self._visits.load_state_dict(state["visits"])
            context.inherited, self._held_steps = state["start"]
        if self._planned_with is not None and self._n_updates:  # hand the planner the same dynamics again
            self.rng.bit_generator.state, context.n_observed, context.unrest = self._planned_with
            self._plan()
        self.planner.load_state_dict(state["planner"])
        context.n_observed, self._until_replan, self._regret = state["counters"]
        self.model.stale = False
        if self._seen is None:
            self._observe_dataset()

    def _settings_changed(self) -> None:
        self._until_replan = 0
