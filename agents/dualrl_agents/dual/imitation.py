"""IL-Q*: imitation without rewards."""

import dataclasses
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3.common.type_aliases import GymEnv

from dualrl_agents.base import DatasetSource, as_dataset
from dualrl_agents.dual.agents import EVIDENCE, IMITATION, DualAgent
from dualrl_agents.dual.imitation_networks import ImitationNetworks
from dualrl_agents.dual.imitation_tables import ImitationTables, with_likeliest_actions
from dualrl_agents.dual.table_learner import TableLearner
from dualrl_agents.networks.learner import NetworkLearner
from dualrl_plugins.core.spaces import Indexer
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.data.fields import count_rows
from dualrl_plugins.data.replay import Replay, Transitions
from dualrl_plugins.nn.policy import as_batch
from dualrl_plugins.objectives import dual_q, ilq
from dualrl_plugins.objectives.recovered import ImitationRule
from dualrl_plugins.solvers.table_problem import DualQTables

CLONE_DECAY = 0.01  # a controller that balances needs its steep feedback, which decay would flatten
MIXED_CLONE_DECAY = 0.3  # decay falls with the rows of a long log, of which few are cloned
WIDTH_ALONE = 256
DISCRETE_PRIOR_ROWS = 1000.0  # a few choices, unlike continuous actions, can be learned by heart


class ILQ(DualAgent):
    """IL-Q*: Dual-Q* with a reward that is recovered from the demonstrations in `dataset`. It reads no other.

    `supplementary` is data of any quality, which shows the way back to what the expert does. With
    `online=True`, the agent gathers such data itself. With either, the demonstrations need no actions.
    """

    needs_actions = False

    def __init__(
        self,
        policy: str,
        env: GymEnv | str | None = None,
        *,
        supplementary: DatasetSource | None = None,
        **settings: Any,
    ) -> None:
        self._supplied, self._was_supplied = supplementary, False
        self.supplementary: Dataset | None = None
        shown = settings.get("dataset")
        if (
            supplementary is not None
            and shown is not None
            and env is None
            and not settings.get("action_space")
        ):
            shown = settings["dataset"] = as_dataset("dataset", shown, None, settings.get("_schema"))
            if shown.actions is None and shown.action_space is None:  # only the other data shows the actions
                others = self._supplied = as_dataset("supplementary", supplementary, None)
                guessed = others.inferred_spaces & {"action_space"}
                settings |= {"action_space": others.spaces()[1], "_inferred_spaces": guessed}
        super().__init__(policy, env, **settings)

    def _check_fit(self, tabular: bool) -> None:
        super()._check_fit(tabular)
        self.options.refuse("tied", because="on ILQ")
        if self.gamma == 1:
            raise ValueError("ILQ needs a gamma below 1, as an expert who has succeeded goes on being paid.")
        if self.options.budgets or self.options.alpha == 0:
            raise ValueError("ILQ takes no budget, and needs alpha above 0.")
        if self.options.telescope is False:
            raise ValueError(
                "ILQ always telescopes the start term: the true one would pay for staying alive."
            )
        if self._supplied is not None:
            env = self.env if self.has_env else None
            self.supplementary = self._as_seen(as_dataset("supplementary", self._supplied, env, self.schema))
        others = [] if self.supplementary is None else [self.supplementary]
        if others and others[0].actions is None:
            raise ValueError("The supplementary data needs actions. Only demonstrations can do without.")
        mixes = self.dataset is not None and (others or self.online)
        if tabular:
            self._check_actions_can_show(can_explore=False)
        if mixes and any(data.next_observations is None for data in (self.dataset, *others)):  # type: ignore[union-attr]
            raise ValueError("To use other data beside demonstrations, both need next observations.")

    def _check_actions_can_show(self, *, can_explore: bool) -> None:
        if (
            self.dataset is not None
            and self.dataset.actions is None
            and not (self.supplementary or can_explore)
        ):
            raise ValueError(
                "These demonstrations have no actions, so only other data can show what actions do. Pass "
                "supplementary=, or learn a network with online=True."
            )

    def _setup_learn(self, *arguments: Any) -> Any:
        if self.dataset is None:
            raise ValueError("ILQ learns from demonstrations. Pass them as dataset=.")
        tabular = isinstance(self.learner, ImitationTables)  # tables keep their counts
        self._check_actions_can_show(can_explore=self.online)
        if self.online and self.options.implicit_reward:
            raise ValueError("With implicit_reward, ILQ cannot learn online. Load it again with online=True.")
        if self._was_supplied and not (tabular or self.online or self.supplementary):
            raise ValueError("This agent learned with supplementary data. Pass supplementary= to load again.")
        return super()._setup_learn(*arguments)

    def _datasets(self) -> dict[str, Dataset | None]:
        return super()._datasets() | {"supplementary": self.supplementary}

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"supplied": self._was_supplied or self.supplementary is not None}

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        self._was_supplied = state["supplied"]

    def _table_learner(self) -> TableLearner:
        self.options.refuse(*EVIDENCE, because="on ILQ's tables")
        if self.dataset is not None and self.dataset.actions is None:
            self.dataset = with_likeliest_actions(self.dataset, self.supplementary, self.policy)
        objective = self._table_settings()
        return ImitationTables(
            self, DualQTables(dataclasses.replace(objective, alpha=objective.alpha or 1.0), self.policy)
        )

    def _network_learner(self) -> NetworkLearner:
        options, shown = self.options, self.dataset
        if shown is not None and options.implicit_reward and (self.supplementary or self.online):
            options.refuse(
                "implicit_reward", because="on other data than demonstrations, which it cannot use"
            )
        if options.implicit_reward is None:
            self.settle(implicit_reward=shown is not None and shown.next_observations is None)
        if self.options.implicit_reward:
            options.refuse(*IMITATION, because="with an implicit reward")
            if options.entropy == 0:
                raise ValueError("An implicit reward needs entropy above 0.")
            defaults = {} if isinstance(self.action_space, Box) else {"prior_rows": DISCRETE_PRIOR_ROWS}
            return NetworkLearner(self, self._objective(ilq.ILQ, **defaults), Replay(shown, 1, self.device))
        self.require_fields(["next_observations"], shown)
        options.refuse("reference_share", because="on ILQ, which weighs rows by their likeness")
        if shown is not None and self._only_clones:
            options.refuse("min_likeness", because="on demonstrations alone")
        rule = ImitationRule(**options.given(*IMITATION))
        self.settle(**dataclasses.asdict(rule))
        share = min(len(self.supplementary or ()) / dual_q.DualQ.Settings.prior_rows, 1)
        defaults = {"clone_decay": max(share * MIXED_CLONE_DECAY, CLONE_DECAY)}
        if self._only_clones:
            defaults["policy_interval"] = 1
        # The early ends are those of other policies, and say nothing of the states that the expert keeps to.
        objective = self._objective(dual_q.DualQ, reference_share=1.0, end_credit=0.0, **defaults)
        objective.whitens = not self._only_clones  # a few episodes do not show which directions are thin
        return ImitationNetworks(self, objective, rule)

    @property
    def _only_clones(self) -> bool:
        return self._supplied is None and not self.online

    def _policy_defaults(self) -> dict[str, Any]:
        """A wide clone strays less from a few demonstrations."""
        is_implicit = self.options.implicit_reward or (
            self.dataset and self.dataset.next_observations is None
        )
        if self._only_clones and not is_implicit:
            return {"net_arch": [WIDTH_ALONE] * 2}
        return super()._policy_defaults()

    def reward(
        self, observation: Any, action: Any, next_observation: Any, terminated: Any = False
    ) -> np.ndarray:
        """The recovered reward, for one step or a batch. Only tables and an implicit one read `action`."""
        if self.history:
            raise ValueError("With a history, use values(): Q(s, a) and V(s') each take their own state.")
        self._publish()
        (observations, single), following = (
            as_batch(one, self.observation_space) for one in (observation, next_observation)
        )
        learner = self.learner
        if isinstance(learner, ImitationNetworks):
            ended = np.broadcast_to(np.asarray(terminated, bool), count_rows(observations))
            rewards = learner.rewards(Transitions(observations, None, None, following[0], ended, None))
            return rewards[0 if single else slice(None)]
        actions = np.reshape(action, (-1, *(self.action_space.shape or ())))
        if isinstance(learner, ImitationTables):
            rewards = learner.rewards()[self.policy.index(observations), Indexer(self.action_space)(actions)]
        else:
            later = self.gamma * np.logical_not(terminated) * self.values(following[0])
            rewards = self.values(observations, actions) - later
        return rewards[0 if single else slice(None)]
