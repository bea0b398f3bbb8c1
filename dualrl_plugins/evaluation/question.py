"""What is asked of a log, checked and sent to the estimator that suits its spaces."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from dualrl_plugins.core.checks import check_count, check_gamma
from dualrl_plugins.core.spaces import SPACES, is_finite, is_tabular
from dualrl_plugins.data.conform import conform
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.data.fields import as_field, check_lengths, take
from dualrl_plugins.evaluation.counted import judge_on_table
from dualrl_plugins.evaluation.fingerprints import fingerprints
from dualrl_plugins.evaluation.interval import Bounds, Evidence
from dualrl_plugins.evaluation.judgement import judge
from dualrl_plugins.evaluation.settings import EstimatorSettings
from dualrl_plugins.evaluation.steps import Starts
from dualrl_plugins.evaluation.targets import Target, table_policy
from dualrl_plugins.tabular.validation import check_table

HIDDEN_GOAL = 1.0  # what a table's untried pair may pay a step, where no logged step paid as much
NEARLY_ONE = 1 - 1e-9  # stands for a γ of 1, so that a policy that never ends has a value too
LONGEST_EPISODE = 10  # with a γ of 1, in lengths of the longest logged one


def check_dataset(dataset: Dataset | None) -> Dataset:
    """`dataset`, once it is known to hold what an estimate reads."""
    if not isinstance(dataset, Dataset):
        raise ValueError(f"An estimate needs a Dataset, not {dataset!r}. Use Dataset.load for a file.")
    for name in ("rewards", "actions"):
        if getattr(dataset, name) is None:
            raise ValueError(f"An estimate of the return needs {name}, and this dataset has none.")
    if dataset.next_observations is None and not dataset.ambiguous:
        raise ValueError("An estimate of the return needs next observations, or rows in flagged episodes.")
    return dataset


@dataclass(frozen=True)
class Question:
    """The options of `estimate_return`. With a `cost`, that column of the costs takes the rewards' place."""

    gamma: float = 0.99
    deterministic: bool | None = None
    reward_range: tuple[float, float] | None = None
    initial_observations: Any = None
    seed: int = 0
    settings: EstimatorSettings | None = None
    cost: int | None = None

    def __post_init__(self) -> None:
        check_gamma(self.gamma, allow_one=True)
        check_count("seed", self.seed, least=0)

    def ask(self, policy: Any, dataset: Dataset) -> Evidence:
        """The answer, taking it that `policy` owes nothing to these rows."""
        is_model, given = hasattr(policy, "predict"), self.initial_observations
        if not is_model and not callable(policy):
            found = zip(SPACES, dataset.spaces(), strict=True)
            stated = (
                None if name in dataset.inferred_spaces and is_finite(one) else one for name, one in found
            )
            policy = table_policy(policy, *stated)
        data: Any = dataset.for_model(policy)
        action_space = _acting_space(policy, data)
        if given is not None:
            name = "initial_observations"
            check_lengths({name: (given := as_field(name, given))})
            given = conform(name, given, data.observation_space)
        if getattr(policy, "history", None) and hasattr(policy, "stateless"):
            given = None if given is None else policy.history.widen(given)
            policy, data = policy.stateless(data)

        rng, gamma = np.random.default_rng(self.seed), self.discount(data)
        target = Target(
            policy, action_space, is_model if self.deterministic is None else self.deterministic, rng
        )
        with target.seeded():
            tabular = is_tabular(data.observation_space, action_space) and not target.remembers(data)
            bounds = self._bounds(data, gamma, tabular)
            if tabular:
                return judge_on_table(
                    target, data, self._paid(data), _start_observations(data, given), gamma, bounds
                )
            settings = self.settings or EstimatorSettings()
            if len(data) > settings.max_rows and data.n_episodes != 1:
                data = data.split(settings.max_rows / len(data), self.seed)[0]
            starts, is_cost = _starts(data, given), self.cost is not None
            return judge(target, data, self._paid(data), starts, gamma, bounds, settings, is_cost)

    def discount(self, data: Dataset) -> float:
        if data.terminations.all():
            return 0.0
        if self.gamma < 1:
            return float(self.gamma)
        # The last episode may be one that the log stopped in.
        cut_short = np.count_nonzero(~data.terminations[data.episode_ends[:-1]])
        if cut_short or not data.terminations.any():
            raise ValueError(
                "gamma can be 1 only if every episode ends, and this log's are cut short. Use a lower one."
            )
        return NEARLY_ONE

    def _paid(self, data: Any) -> np.ndarray:
        return (
            data.rewards if self.cost is None else data.costs.reshape(len(data), -1)[:, self.cost]
        ).astype(float)

    def _bounds(self, data: Any, gamma: float, tabular: bool) -> Bounds:
        rewards, ended, horizon = self._paid(data), data.terminations, 1 / (1 - gamma)
        if gamma == NEARLY_ONE:
            horizon = LONGEST_EPISODE * (
                data.episode_lengths().max() if data.n_episodes else 1 / ended.mean()
            )
        if self.reward_range is not None:
            extremes = check_table("reward_range", self.reward_range, (2,), signed=True)
            least, most = extremes.astype(data.rewards.dtype)  # rounded as the rewards were
            if rewards.min() < least or rewards.max() > most:
                logged = f"{rewards.min():g} to {rewards.max():g}"
                raise ValueError(
                    f"reward_range is {self.reward_range}, but the logged rewards run from {logged}."
                )
            return Bounds.of(extremes, extremes, horizon)
        may_hide_goal = rewards.max() < HIDDEN_GOAL if tabular else not rewards.any()
        going_on = rewards if ended.all() else rewards[~ended]
        unseen = [HIDDEN_GOAL * may_hide_goal]
        if not tabular:  # what a log avoids is often worse than anything in it
            unseen.append(
                going_on.min() - np.ptp(going_on) if self.cost is None else going_on.max() + np.ptp(going_on)
            )
        return Bounds.of(np.append(going_on, unseen), rewards[ended], horizon)


def _acting_space(policy: Any, data: Any) -> spaces.Space:
    """Bounds that were only inferred from the log must not clip a policy, which would hide that it left."""
    if not isinstance(data.action_space, spaces.Box):
        return data.action_space
    unbounded = spaces.Box(-np.inf, np.inf, data.action_space.shape)
    return getattr(
        policy, "action_space", unbounded if "action_space" in data.inferred_spaces else data.action_space
    )


def _start_observations(data: Any, given: Any) -> Any:
    if (starts := data.start_observations() if given is None else given) is None:
        raise ValueError(
            "A return is counted from the start states, and this data shows none: its rows are not in "
            "episodes. Give initial_observations, or an env to draw them from (an agent's env, or --env)."
        )
    return starts


def _starts(data: Any, given: Any) -> Starts:
    """The episodes' own starts where they are true ones, since those pair with the episodes' returns."""
    starts = _start_observations(data, given)
    if given is None and data.n_episodes:
        rows = data.episode_ends + 1 - data.episode_lengths()
        own = take(data.observations, rows)
        if np.isin(fingerprints(own), fingerprints(starts)).all():
            return Starts(own, rows)
    return Starts(starts)
