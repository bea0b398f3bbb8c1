"""A policy's discounted return, and its gain over the logging policy, from logged steps alone."""

from typing import Any

from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.evaluation.interval import Evidence, GainEstimate, ReturnEstimate
from dualrl_plugins.evaluation.optimism import cross_fitted
from dualrl_plugins.evaluation.question import Question, check_dataset
from dualrl_plugins.evaluation.settings import EstimatorSettings


def estimate_return(
    policy: Any,
    dataset: Dataset,
    gamma: float = 0.99,
    *,
    deterministic: bool | None = None,
    reward_range: tuple[float, float] | None = None,
    initial_observations: Any = None,
    seed: int = 0,
    settings: EstimatorSettings | None = None,
) -> ReturnEstimate:
    """Estimate E[Σ γ^t r_t] from the start states, with no time limit. No env is stepped.

    Args:
        policy: an agent, any Stable-Baselines3 model, an (S, A) table of action probabilities, or a
            function from a batch of observations to a batch of actions.
        dataset: steps with rewards and next observations, from any policies. If an agent learned from
            them, it is trained twice more to measure how much that flatters it.
        gamma: the discount. It may be 1 if every episode ends.
        deterministic: whether to value the likeliest actions, or sampled ones. By default a model takes
            its likeliest, as in `evaluate`, and a table or a function is valued as it stands.
        reward_range: the least and most that a step can pay where the data does not cover the policy.
            By default it comes from the logged rewards.
        initial_observations: draws of the start state, in place of the dataset's.
    """
    question = Question(gamma, deterministic, reward_range, initial_observations, seed, settings)
    return weigh(policy, dataset, question).worth


def estimate_gain(policy: Any, dataset: Dataset, gamma: float = 0.99, **options: Any) -> GainEstimate:
    """Estimate the policy's return less the logging policy's. `options` are those of `estimate_return`."""
    return weigh(policy, dataset, Question(gamma, **options)).gain


def weigh(policy: Any, dataset: Dataset, question: Question) -> Evidence:
    return cross_fitted(policy, check_dataset(dataset), question)
