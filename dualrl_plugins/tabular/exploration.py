"""How tabular dual agents gather data online."""

import numpy as np
from scipy import sparse

from dualrl_plugins.tabular.counts import Counts
from dualrl_plugins.tabular.iteration import optimise

BONUS = 0.5  # in standard errors of the backup


def optimistic_policy(counts: Counts, gamma: float, barred: np.ndarray) -> np.ndarray:
    """The best (S, A) policy if untried actions are as good as can be, and the rest better than seen.

    The learned policy cannot do this job: it keeps to the data by design. `barred` is an (S, A) mask.
    """
    gamma = gamma if gamma < 1 else 1 - 1 / (len(barred) + 100)  # optimism needs a horizon
    visits = counts.visits.clip(min=1)
    transitions, rewards = counts.means()
    scale = np.abs(rewards).sum() / max(np.count_nonzero(counts.visits), 1) or 1.0
    rewards += scale * (BONUS / np.sqrt(visits) + 1 / visits)
    best_return = (max(rewards.max(), 0) + scale) / (1 - gamma)
    unseen_probability = 1 / (1 + counts.visits) ** 2  # of a new outcome, so that one bad draw bars no way
    trusted = sparse.csr_array(sparse.diags_array(1 - unseen_probability.ravel()) @ transitions)
    rewards += unseen_probability * (best_return - rewards)
    return optimise(trusted, np.where(barred, -np.inf, rewards), gamma, ends=True).policy
