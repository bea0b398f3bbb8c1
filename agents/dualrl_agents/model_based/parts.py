"""Building a model-based agent's model and planner, and feeding the model."""

import copy
import dataclasses
import zlib
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.type_aliases import GymEnv

from dualrl_agents.base import Agent
from dualrl_agents.model_based.options import NETWORK_SETTINGS, ModelBasedOptions
from dualrl_agents.model_based.regret import Regret
from dualrl_agents.model_based.visits import Visits, WeightedContext
from dualrl_plugins.core import registry
from dualrl_plugins.core.schedules import Schedule
from dualrl_plugins.core.sharing import is_shareable
from dualrl_plugins.data.fields import count_rows, leaves
from dualrl_plugins.data.replay import Transitions
from dualrl_plugins.interfaces.model import Model, Part
from dualrl_plugins.interfaces.planner import Planner
from dualrl_plugins.nn.tabular_policy import TabularPolicy


def _checksum(*fields: Any) -> int:
    checksum = 0
    for field in fields:
        for _, array in () if field is None else leaves(field):
            checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum


class WithModel(Agent):
    """Has a `model`, which is given every transition, and a `planner`. They share a `context`."""

    options_class = ModelBasedOptions
    _regret_of: Regret | None = None
    _seen: Any = None  # the fingerprint of the dataset that the model has been given
    _collected: Model | None = None  # for tables with a dataset, a second model that is given the rest alone

    def _setup_model(self) -> None:
        if isinstance(self.policy, TabularPolicy):
            self.options.refuse(*NETWORK_SETTINGS, because="with TabularPolicy")
        self._visits = Visits(self.options.min_start_weight, self.options.min_start_weight_with_ends)
        self.context = WeightedContext(
            _visits=self._visits,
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
        if (
            isinstance(choice, str)
            and dataclasses.is_dataclass(part)
            and is_shareable(list(vars(part).values()))
        ):
            self.options = dataclasses.replace(self.options, **{kind: part})  # so that its settings are saved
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
            self._visits.add(transitions.terminations, transitions.truncations)
        if self._regret_of is not None:
            self._regret += self._regret_of(transitions)

    def _observe_starts(self, observations: Any) -> None:
        self._check_masks(self._last_masks)
        self.model.observe_starts(observations)
        if self.model.tabular and self._seen is not None:
            self._collected = self._collected or self._new_model()
            self._collected.observe_starts(observations)
        if count_rows(observations) == self.n_envs:
            self._visits.restart(self.n_envs)

    def _update_context(self) -> None:
        context = self.context
        context.online, context.has_policy = self.online, context.inherited or self._n_updates > 0
        context.observations = self._last_obs if self.online else None
        context.learning_rate = None if self._rate is None else self._rate(self._current_progress_remaining)
