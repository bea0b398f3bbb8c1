"""An agent looks better on the rows that it learned from. Cross-fitting measures by how much."""

from dataclasses import replace
from typing import Any

import numpy as np

from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.evaluation.fingerprints import seen_share
from dualrl_plugins.evaluation.interval import Evidence
from dualrl_plugins.evaluation.question import Question

CROSS_FITTED = (
    "The agent learned from these rows, which flatters it by about {:.3g}. That has been taken off."
)
NEGLIGIBLE = 0.02  # of the episodes
MIN_ROWS = 4


def cross_fitted(agent: Any, dataset: Dataset, question: Question) -> Evidence:
    """The answer to `question`, less the optimism of an agent that has learned from `dataset`.

    A twin learns from each half, and is judged on both. Each half serves once as seen and once as unseen,
    so that most of its luck cancels.
    """
    dataset = getattr(dataset, "source", dataset)  # the log itself, if an agent has added its history
    evidence = question.ask(agent, dataset)
    if not hasattr(agent, "retrained") or not (agent.num_timesteps or agent.inherits) or not agent.imprints:
        return evidence
    dataset = dataset.for_model(agent)
    share = max(seen_share(dataset, imprint) for imprint in agent.imprints)
    if share < NEGLIGIBLE or len(dataset) < MIN_ROWS:
        return evidence
    halves = split(dataset, 0.5, question.seed)
    if question.initial_observations is None and dataset.n_episodes == 1:
        question = replace(question, initial_observations=dataset.start_observations())
    twins = [agent.retrained(half) for half in halves]
    seen = [question.ask(twin, half).worth for twin, half in zip(twins, halves, strict=True)]
    unseen = [question.ask(twin, half).worth for twin, half in zip(twins, halves[::-1], strict=True)]
    worth, gain = evidence.worth, evidence.gain
    gaps = [own.value - other.value for own, other in zip(seen, unseen, strict=True)]
    # With half the data the twins are flattered more, and are no better: what they earn unseen is a floor.
    floor = np.mean([one.value for one in unseen])
    optimism = max(min(share * float(np.mean(gaps)), float(worth.value - floor)), 0.0)
    value = worth.value - optimism
    # The optimism is an estimate too, so the low end moves further and the high end stays.
    room = optimism + share * min(abs(gaps[0] - gaps[1]) / 2, optimism)
    room = max(min(room, worth.low - min(one.low for one in unseen)), 0.0)
    return evidence._replace(
        worth=replace(worth, value=value, low=min(worth.low - room, value)),
        gain=replace(gain, value=gain.value - optimism, low=min(gain.low - room, gain.value - optimism)),
        caveats=(*evidence.caveats, CROSS_FITTED.format(optimism)),
    )


def split(dataset: Dataset, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
    """As `Dataset.split`, but a log of one long episode is cut in two."""
    if dataset.n_episodes != 1:
        return dataset.split(fraction, seed)
    early = np.arange(len(dataset)) < np.clip(fraction * len(dataset), 1, len(dataset) - 1)
    return Dataset._of(dataset._take(early)), Dataset._of(dataset._take(~early))
