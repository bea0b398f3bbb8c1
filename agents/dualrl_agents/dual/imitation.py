"""IL-Q*: imitation as regularised cloning."""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3.common.type_aliases import GymEnv

from dualrl_agents.base import DatasetSource, as_dataset
from dualrl_agents.dual.agents import EVIDENCE, LOOKALIKES, DualAgent
from dualrl_agents.dual.imitation_networks import ImitationNetworks
from dualrl_agents.dual.imitation_tables import ImitationTables
from dualrl_agents.dual.table_learner import TableLearner
from dualrl_plugins.core.spaces import Indexer
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.data.replay import Replay
from dualrl_plugins.nn.policy import as_batch
from dualrl_plugins.objectives import ilq
from dualrl_plugins.objectives.free_dual_v import FreeDualV
from dualrl_plugins.objectives.mixed_imitation import MixedImitation
from dualrl_plugins.solvers.table_problem import DualQTables

# A few choices, unlike continuous actions, can be fitted exactly, and tie too often for a large divergence.
DISCRETE_DEFAULTS = {"prior_rows": 1000.0, "divergence_share": 0.25}


class ILQ(DualAgent):
    """IL-Q*: Dual-Q* on the demonstrations in `dataset`, with α = 1. It never reads a reward.

    `supplementary` is data of any quality, which shows the way back to what the expert does. With
    `online=True`, the agent gathers such data itself.
    """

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
        super().__init__(policy, env, **settings)

    def _check_fit(self, tabular: bool) -> None:
        super()._check_fit(tabular)
        self.options.refuse("tied", because="on ILQ")
        if self.dataset is not None and self._supplied is None and not self.online:
            self.options.refuse("extraction", "mixing", *LOOKALIKES, because="on ILQ without other data")
        if self.gamma == 1:
            raise ValueError("ILQ needs a gamma below 1, as an expert who has succeeded goes on being paid.")
        if self.options.budgets or self.options.alpha == 0 or (self.options.entropy == 0 and not tabular):
            raise ValueError(
                "ILQ takes no budget, and needs alpha above 0. Networks need entropy above 0 too."
            )
        if self.options.telescope is False:
            raise ValueError(
                "ILQ always telescopes the start term: the true one would pay for staying alive."
            )
        if self._supplied is not None:
            env = self.env if self.has_env else None
            self.supplementary = self._as_seen(as_dataset("supplementary", self._supplied, env, self.schema))
        others = [] if self.supplementary is None else [self.supplementary]
        mixes = self.dataset is not None and (others or self.online)
        if mixes and any(data.next_observations is None for data in (self.dataset, *others)):  # type: ignore[union-attr]
            raise ValueError("To use other data beside demonstrations, both need next observations.")

    def _setup_learn(self, *arguments: Any) -> Any:
        if self.dataset is None:
            raise ValueError("ILQ learns from demonstrations. Pass them as dataset=.")
        tabular = isinstance(self.learner, ImitationTables)  # tables keep their counts
        if self._was_supplied and not (tabular or self.online or len(self.replay)):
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
        objective = self._table_settings()
        return ImitationTables(
            self, DualQTables(replace(objective, alpha=objective.alpha or 1.0), self.policy)
        )

    def _network_learner(self) -> ImitationNetworks:
        defaults = {} if isinstance(self.action_space, Box) else DISCRETE_DEFAULTS
        objective = MixedImitation(*self._objectives(ilq.ILQ, FreeDualV, **defaults))
        demonstrations, self.replay = (
            self.replay,
            Replay(self.supplementary, self.options.buffer_size, self.device),
        )
        return ImitationNetworks(self, objective, demonstrations)

    def reward(
        self, observation: Any, action: Any, next_observation: Any, terminated: Any = False
    ) -> np.ndarray:
        """The reward under which the expert is optimal, Q(s, a) - γV(s'), for one step or a batch."""
        if self.history:
            raise ValueError("With a history, use values(): Q(s, a) and V(s') each take their own state.")
        self._publish()
        (observations, single), following = (
            as_batch(one, self.observation_space) for one in (observation, next_observation)
        )
        actions = np.reshape(action, (-1, *(self.action_space.shape or ())))
        learner = self.learner
        if isinstance(learner, ImitationTables):
            rewards = learner.rewards()[self.policy.index(observations), Indexer(self.action_space)(actions)]
        else:
            later = self.gamma * np.logical_not(terminated) * self.values(following[0])
            rewards = self.values(observations, actions) - later
        return rewards[0 if single else slice(None)]
