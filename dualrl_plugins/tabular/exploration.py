"""How tabular dual agents gather data online."""

import numpy as np

from dualrl_plugins.tabular.empirical import Counts
from dualrl_plugins.tabular.iteration import optimise

BONUS = 0.5  # in standard errors of the backup


def optimistic_policy(counts: Counts, gamma: float) -> np.ndarray:
    """The best (S, A) policy if untried actions are as good as can be, and the rest a little better than seen.

    The learned policy cannot do this job: it keeps to the data by design.
    """
    visits = counts.visits.clip(min=1)
    transitions, rewards = counts.means()
    scale = np.abs(rewards).sum() / max(np.count_nonzero(counts.visits), 1) or 1.0
    best_return = (max(rewards.max(), 0) + scale) / (1 - gamma)
    hopeful = np.where(
        counts.visits > 0, rewards + scale * (BONUS / np.sqrt(visits) + 1 / visits), best_return
    )
    return optimise(transitions, hopeful, gamma, ends=True)[1]
