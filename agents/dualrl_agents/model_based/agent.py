"""What the model-based agents share: feeding a model, and deciding when to plan in it."""

import copy
import os
import zlib
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.type_aliases import GymEnv

from dualrl_agents.base import Agent
from dualrl_agents.model_based.regret import Regret
from dualrl_agents.options import Options
from dualrl_plugins.core import registry
from dualrl_plugins.core.checks import check_count
from dualrl_plugins.core.schedules import Schedule
from dualrl_plugins.data.fields import count_rows, leaves
from dualrl_plugins.data.replay import Transitions
from dualrl_plugins.interfaces.model import Context, Model, Part
from dualrl_plugins.interfaces.planner import Planner
from dualrl_plugins.nn.tabular_policy import TabularPolicy
from dualrl_plugins.tabular.batch import MDPBatch

MIN_REFILL = 1000  # rows that an agent loaded without its data collects before its networks learn again
SETTLING_SHARE, MIN_SETTLING, MIN_UNREST = 0.3, 60, 0.05


@dataclass(frozen=True, kw_only=True)
class ModelBasedOptions(Options):
    model: str | Model = "auto"
    """A registered name or an instance. "auto" is `dirichlet` for tables, else `ensemble`."""
    solver: str | Planner = "auto"
    """A registered name or an instance. "auto" is `policy_iteration` for tables. For networks it is
    `backprop`, or `dyna` with Discrete actions."""
    replan_every: int | None = None
    """Timesteps between replannings. None leaves it to the solver and the model."""
    learning_starts: int | None = None
    """How many transitions to have, a dataset's included, before planning. None leaves it to the solver."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("replan_every")
        self.check_counts("learning_starts", least=0)


def _checksum(*fields: Any) -> int:
    checksum = 0
    for field in fields:
        for _, array in () if field is None else leaves(field):
            checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum


class ModelBasedAgent(Agent):
    """Feeds `model`, and now and then has `planner` improve the policy. A subclass writes `_plan`."""

    options_class = ModelBasedOptions
    _regret_of: Regret | None = None
    _seen: Any = None  # the fingerprint of the dataset that the model has been given
    _collected: Model | None = None  # for tables with a dataset, a second model that is given the rest alone
    _planned_with: Any = None  # what shaped the latest replanning's dynamics, if acting needs them
    _settling = 0.0  # the timesteps, at the end of the planned run, over which the policy settles

    def _plan(self) -> None:
        """Ask the planner for updates against dynamics from the model, which has just been fitted."""
        raise NotImplementedError

    def _setup_model(self) -> None:
        self.context = Context(
            policy=self.policy,
            replay=self.replay,
            gamma=self.gamma,
            batch_size=self.batch_size,
            rng=self.rng,
            generator=self.generator,
            online=self.online,
        )
        rate = self.options.learning_rate
        self._rate = None if rate is None else Schedule("learning_rate", rate)
        self._update_context()
        self.model, self.planner = self._new_model(), self._new_planner()
        if not (self.model.takes_steps or self.planner.takes_steps):
            names = f"{type(self.model).__name__} and {type(self.planner).__name__}"
            self.options.refuse(
                "learning_rate", "batch_size", because=f"on {names}, which take no gradient steps"
            )
        self._until_replan, self._regret = 0, 0.0
        self._observe_dataset()

    def _new_model(self) -> Model:
        return self._part("model", Model, "dirichlet", "ensemble")  # type: ignore[type-abstract]

    def _new_planner(self) -> Planner:
        neural = "dyna" if isinstance(self.action_space, spaces.Discrete) else "backprop"
        return self._part("solver", Planner, "policy_iteration", neural)  # type: ignore[type-abstract]

    def _part[P: Part](self, kind: str, interface: type[P], for_tables: str, for_networks: str) -> P:
        tabular = isinstance(self.policy, TabularPolicy)
        choice, default = getattr(self.options, kind), for_tables if tabular else for_networks
        part = registry.resolve(kind, default if choice == "auto" else choice, interface)
        if part.tabular != tabular:
            raise ValueError(
                f"The {kind} {type(part).__name__} is for {'tables' if part.tabular else 'networks'}, so it "
                f"cannot serve {type(self.policy).__name__}. Change the policy, or pass {kind}={default!r}."
            )
        part = copy.deepcopy(part)  # the user's instance may go to other agents too
        part.context = self.context
        part.setup()
        return part

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._regret_of = Regret.of(self.env, self.gamma)

    # Data

    def _observe_dataset(self) -> None:
        if self.dataset is None:
            return
        if self.dataset.rewards is None or self.dataset.next_observations is None:
            raise ValueError(f"{type(self).__name__} needs a dataset with rewards and next observations.")
        self._check_masks(self.dataset.action_masks)
        if self.model.tabular and self.context.n_observed:
            self._collected = copy.deepcopy(self.model, {id(self.context): self.context})
        self._seen = self._fingerprint
        self.model.observe(Transitions.of(self.dataset))
        self.context.n_observed += len(self.dataset)
        self._until_replan = 0
        if (starts := self.dataset.start_observations()) is not None:
            self.model.observe_starts(starts)

    def _check_masks(self, masks: np.ndarray | None) -> None:
        if masks is not None and not self.planner.takes_masks:
            raise ValueError(
                f"The solver {type(self.planner).__name__} would plan with actions that the masks bar. "
                "Use a dual agent, or pass use_masking=False if every action can be taken."
            )

    @cached_property
    def _fingerprint(self) -> list[int]:
        """The number of rows, and checksums of the actions and rewards and of all else."""
        data: Any = self.dataset
        rest = data.observations, data.next_observations, data.terminations, data.start_observations()
        return [len(data), _checksum(data.actions, data.rewards), _checksum(*rest)]

    def _follow_dataset(self) -> None:
        """A dataset given at `load` replaces the one that the model has seen. What came online stays."""
        if self.dataset is None or self._seen in (
            self._fingerprint,
            self._fingerprint[1],
        ):  # older files' form
            return
        with nullcontext() if self.model.tabular else self._seeding_layers():
            self.model, self.planner = self._collected or self._new_model(), self._new_planner()
        if self._collected:
            self.context.n_observed -= self._seen[0]
        else:
            self.context.n_observed = len(self.replay) - self.replay.n_offline
            if rows := self.replay.collected():
                self.model.observe(rows)
        self._collected = None
        self._observe_dataset()

    def _observe(self, transitions: Transitions) -> None:
        super()._observe(transitions)
        self.model.observe(transitions)
        if self._collected:
            self._collected.observe(transitions)
        self.context.n_observed += self.n_envs
        if not self.planner.tabular:
            self.context.visits.add(transitions.terminations, transitions.truncations)
        if self._regret_of is not None:
            self._regret += self._regret_of(transitions)

    def _observe_starts(self, observations: Any) -> None:
        self._check_masks(self._last_masks)
        self.model.observe_starts(observations)
        if self.model.tabular and self._seen is not None:
            self._collected = self._collected or self._new_model()
            self._collected.observe_starts(observations)
        if count_rows(observations) == self.n_envs:
            self.context.visits.restart(self.n_envs)

    # Learning

    def _setup_learn(self, *arguments: Any) -> Any:
        self._follow_dataset()
        return super()._setup_learn(*arguments)

    def _plan_run(self, end: int) -> None:
        super()._plan_run(end)
        self._settling = SETTLING_SHARE * (end - self.num_timesteps)

    def _warming_up(self) -> bool:
        wanted = self.options.learning_starts
        wanted = max(self.planner.warmup if wanted is None else wanted, 1)
        return self.online and (self.context.n_observed < wanted or not (self.planner.tabular or self.replay))

    def _explore(self, observations: Any) -> np.ndarray:
        if not self._n_updates and self._warming_up():
            return self.random_actions()
        if self._until_replan <= 0 or not self.context.online:  # it starts from a dataset
            self._replan()
        return self._act(observations, self.rng, self._last_masks)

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
            self.context.period, self.context.unrest = self._period(), self._unrest()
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
        refilling = len(self.replay) < min(self.context.n_observed, self.options.buffer_size, MIN_REFILL)
        return 0 if refilling else max(period, self.n_envs)

    def _unrest(self) -> float:
        """The user gets the last policy, so it should have settled, and stopped seeking what is new."""
        if not self.online or self._settling < MIN_SETTLING:
            return 1.0
        return min(max((self._total_timesteps - self.num_timesteps) / self._settling, MIN_UNREST), 1.0)

    def _update_context(self) -> None:
        context = self.context
        context.online = self.online
        context.observations = self._last_obs if self.online else None
        context.learning_rate = None if self._rate is None else self._rate(self._current_progress_remaining)

    # Using the result

    def _act(self, observations: Any, rng: np.random.Generator | None, allowed: Any) -> np.ndarray:
        if allowed is None:
            return self.planner.act(observations, rng)
        return self.planner.act_within(allowed, observations, rng)

    def action_probabilities(self, *arguments: Any, **options: Any) -> np.ndarray:
        self._check_policy_acts("has no action probabilities to give")
        return super().action_probabilities(*arguments, **options)

    def export(self, path: str | os.PathLike[str]) -> None:
        self._check_policy_acts("has no policy to export")
        super().export(path)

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
        policy, fitted = self.policy, MDPBatch.of(self.model.reference(optimistic=False))
        backups = fitted.action_values(policy.state_values[None], self.gamma)[0]
        return backups[policy.index(observations), actions - policy.first_action]

    def posterior_action_values(self, n_samples: int = 100, seed: int | None = 0) -> np.ndarray:
        """Q* in each of `n_samples` MDPs drawn from the posterior, shape (n_samples, S, A). For tables."""
        if not self.model.tabular:
            raise ValueError("Posterior action values need TabularPolicy.")
        n_samples, rng = check_count("n_samples", n_samples), np.random.default_rng(seed)
        self._follow_dataset()
        model = copy.deepcopy(self.model, {id(self.context): self.context})  # looking must not change the run
        model.fit()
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
            else {"settling": self._settling, "visits": self.context.visits.state_dict()}
        )

    def _restore(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        context, self._planned_with = self.context, state["planned_with"]
        context.online, self._seen, self._collected = state["planned_online"], state["dataset"], None
        if state.get("collected") is not None:
            self._collected = self._new_model()
            self._collected.load_state_dict(state["collected"])
        if not self.planner.tabular:
            self._settling = state["settling"]
            context.visits.load_state_dict(state["visits"])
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
