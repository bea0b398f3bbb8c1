"""A policy's discounted return from logged steps alone."""

from typing import Any

import numpy as np

from dualrl_plugins.core.checks import check_count, check_gamma
from dualrl_plugins.core.spaces import is_tabular
from dualrl_plugins.data.conform import conform
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.data.fields import as_field, check_lengths
from dualrl_plugins.evaluation.counted import estimate_on_table
from dualrl_plugins.evaluation.interval import Bounds, ReturnEstimate
from dualrl_plugins.evaluation.rollouts import estimate_by_matching
from dualrl_plugins.evaluation.targets import Target, table_policy
from dualrl_plugins.tabular.validation import check_table

HIDDEN_GOAL = 1.0  # what a table's untried pair may pay a step, where no logged step paid as much


def estimate_return(
    policy: Any,
    dataset: Dataset,
    gamma: float = 0.99,
    *,
    deterministic: bool | None = None,
    reward_range: tuple[float, float] | None = None,
    initial_observations: Any = None,
    seed: int = 0,
) -> ReturnEstimate:
    """Estimate E[Σ γ^t r_t] from the start states, with no time limit. No env is stepped.

    Args:
        policy: any Stable-Baselines3 model, or an (S, A) table of action probabilities.
        dataset: steps with rewards and next observations, from any policies.
        deterministic: whether to value the likeliest actions, or sampled ones. By default a model takes
            its likeliest, as in `evaluate`, and a table is valued as it stands.
        reward_range: the least and most that a step can pay where the data does not cover the policy.
            By default it comes from the logged rewards.
        initial_observations: draws of the start state, in place of the dataset's.
    """
    gamma, rng = check_gamma(gamma), np.random.default_rng(check_count("seed", seed, least=0))
    check_dataset(dataset)
    is_model = hasattr(policy, "predict")
    if not is_model:
        policy = table_policy(policy, dataset.observation_space, dataset.action_space)
    data: Any = dataset.for_env(
        None, getattr(policy, "observation_space", None), getattr(policy, "action_space", None)
    )
    starts = _starts(data, initial_observations)
    tabular = is_tabular(data.observation_space, data.action_space)
    bounds = _bounds(data, gamma, reward_range, tabular)
    target = Target(policy, data.action_space, is_model if deterministic is None else deterministic, rng)
    with target.seeded():
        if tabular:
            return estimate_on_table(target, data, starts, gamma, bounds)
        return estimate_by_matching(target, data, starts, gamma, bounds, rng)


def check_dataset(dataset: Dataset | None) -> Dataset:
    """`dataset`, once it is known to hold what an estimate reads."""
    if not isinstance(dataset, Dataset):
        raise ValueError(f"An estimate needs a Dataset, not {dataset!r}. Use Dataset.load for a file.")
    if dataset.rewards is None:
        raise ValueError("An estimate of the return needs rewards, and this dataset has none.")
    if dataset.next_observations is None and not dataset.ambiguous:
        raise ValueError("An estimate of the return needs next observations, or rows in flagged episodes.")
    return dataset


def _starts(data: Any, given: Any) -> Any:
    if given is not None:
        name = "initial_observations"
        check_lengths({name: (given := as_field(name, given))})
        return conform(name, given, data.observation_space)
    if (starts := data.start_observations()) is None:
        raise ValueError(
            "A return is counted from the start states, and this data shows none: its rows are not in "
            "episodes. Give initial_observations, or an env to draw them from (an agent's env, or --env)."
        )
    return starts


def _bounds(data: Any, gamma: float, reward_range: tuple[float, float] | None, tabular: bool) -> Bounds:
    rewards, ended = data.rewards.astype(float), data.terminations
    if reward_range is not None:
        extremes = check_table("reward_range", reward_range, (2,), signed=True)
        least, most = extremes.astype(data.rewards.dtype)  # rounded as the rewards were
        if rewards.min() < least or rewards.max() > most:
            logged = f"{rewards.min():g} to {rewards.max():g}"
            raise ValueError(f"reward_range is {reward_range}, but the logged rewards run from {logged}.")
        return Bounds.of(extremes, extremes, gamma)
    may_hide_goal = rewards.max() < HIDDEN_GOAL if tabular else not rewards.any()
    return Bounds.of(np.append(rewards[~ended], HIDDEN_GOAL * may_hide_goal), rewards[ended], gamma)
