"""Which actions a log cannot tell from its own policy, so that a learner has to take them as it did."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dualrl_plugins.core.checks import check_number
from dualrl_plugins.tabular.empirical import EmpiricalModel, Signal
from dualrl_plugins.tabular.linalg.linear import discounted_sum, policy_chain
from dualrl_plugins.tabular.shrinkage import shrink

MAX_ROUNDS, SETTLED = 16, 0.01  # of policy iteration, which ends sooner if no probability moves by this
DRAWS, DRAW_STEPS = 40, 30  # simulated errors of V, and how far ahead they come from
ROUNDING = 1e-12  # of a sum of squares
MAX_VARIANCE_RATIO = 100  # to the median state's, so that one wild state does not make all others look noisy


class Advantages(NamedTuple):
    """Over the log's policy. Each is (S, A)."""

    estimates: np.ndarray  # as counted
    means: np.ndarray  # after shrinking
    variances: np.ndarray
    exact: np.ndarray  # where the data shows no noise
    support: np.ndarray  # what each adds to the log odds against pure noise
    log_odds: float

    def dismissed(self) -> Advantages:
        """As they are if all that is noisy is noise alone."""
        return self._replace(means=self.means * self.exact, variances=0 * self.variances)


class Ties(NamedTuple):
    shares: np.ndarray  # (S, A) the proportions in which tied actions are taken, and 0 for the free ones
    luck: np.ndarray  # (S, A) what to take off each reward, so that actions rank by their shrunken advantages
    supported: (
        np.ndarray
    )  # (S, A) each state's likeliest action, and any other that is clearly a gain or exact


@dataclass(frozen=True)
class EvidenceRule:
    """An action is free of the log's proportions only where the data shows it to be better or worse.

    Attributes:
        standard_errors: how far from 0 an action's shrunken advantage must be to set it free.
        tilt: the others keep the log's proportions, times exp(tilt · their advantage in standard errors).
        pooled_tries: how many of an action's own tries its state's variance counts for.
    """

    standard_errors: float = 2.0
    tilt: float = 10.0
    pooled_tries: float = 20.0

    def __post_init__(self) -> None:
        check_number("standard_errors", self.standard_errors)
        check_number("tilt", self.tilt)
        check_number("pooled_tries", self.pooled_tries, open_low=True)

    def ties(self, model: EmpiricalModel) -> Ties:
        """Advantages depend on what is done later, so this is policy iteration from the log's policy."""
        policy = behaviour = model.behaviour
        rewards, *costs = model.signals()
        free = ~model.seen
        for cost in costs:
            found = self.advantages(model, cost, behaviour)
            free |= self._stands_out(found if self._convinces(found) else found.dismissed())
        found = self.advantages(model, rewards, behaviour)
        # If no action beats the log's policy it is optimal. Later rounds are no fair test of that.
        convinced = self._convinces(found)
        for turn in range(MAX_ROUNDS):
            found = self.advantages(model, rewards, policy) if turn else found
            found = found if convinced else found.dismissed()
            means, variances = found.means, found.variances
            tied = ~(free | self._stands_out(found))
            errors = np.sqrt(variances + (behaviour * variances).sum(axis=1, keepdims=True))
            # A state whose own data looks like noise gains little from the effects found in others.
            tilts = self.tilt * np.exp(found.support.sum(axis=1, keepdims=True).clip(max=0))
            scores = tilts * np.divide(means, errors, np.zeros_like(means), where=tied & (errors > 0))
            shares = tied * behaviour * np.exp((scores - scores.max(axis=1, keepdims=True)).clip(min=-100))
            shares /= shares.sum(axis=1, keepdims=True).clip(min=1e-300)
            rivals = np.where(model.seen & ~tied, means, -np.inf)
            leaves = (rivals.max(axis=1) > (shares * means).sum(axis=1)) | ~shares.any(axis=1)
            best = np.arange(means.shape[1]) == rivals.argmax(axis=1, keepdims=True)
            previous, policy = policy, np.where(leaves[:, None], best, shares)
            if np.abs(policy - previous).max() < SETTLED:
                break
        luck = found.estimates - means
        likeliest = np.arange(means.shape[1]) == policy.argmax(axis=1, keepdims=True)
        supported = likeliest | (rivals > 0) | (model.seen & found.exact)
        return Ties(shares, luck - (policy * luck).sum(axis=1, keepdims=True), supported)

    def _convinces(self, found: Advantages) -> bool:
        return found.log_odds > self.standard_errors**2

    def _stands_out(self, found: Advantages) -> np.ndarray:
        return found.exact | (np.abs(found.means) > self.standard_errors * np.sqrt(found.variances))

    def advantages(self, model: EmpiricalModel, signal: Signal, policy: np.ndarray) -> Advantages:
        """What the data says of each action, if `policy` is followed after it."""
        gamma, behaviour, transitions = model.gamma, model.behaviour, model.mdp.transitions
        chain = policy_chain(transitions, policy)
        values = discounted_sum(chain, (policy * signal.means).sum(axis=1), gamma)
        backups = signal.means + gamma * (transitions @ values).reshape(policy.shape)
        estimates = backups - (behaviour * backups).sum(axis=1, keepdims=True)

        noise, errors = self._noise(model.visits, backups, model.mean_squares(signal, values))
        variances = errors * (1 - 2 * behaviour) + (behaviour**2 * errors).sum(axis=1, keepdims=True)
        variances += _inherited_variances(model, chain, (policy**2 * errors).sum(axis=1))
        noisy = model.seen & (behaviour < 1) & (variances > 0)
        means, log_odds = estimates * model.seen, 0.0
        spreads, support = np.zeros((2, *means.shape))
        if noisy.any():
            units = np.broadcast_to(np.sqrt(noise), noisy.shape)[noisy]
            means[noisy], spreads[noisy], support[noisy], log_odds = shrink(
                estimates[noisy], variances[noisy], units
            )
            log_odds *= (
                1 - behaviour[noisy]
            ).mean()  # a state's advantages say one thing less than their number
        return Advantages(estimates, means, spreads, ~noisy, support, log_odds)

    def _noise(
        self, visits: np.ndarray, backups: np.ndarray, mean_squares: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The variance of one try's r + γV(s') in each state, and that of each pair's mean.

        A few tries can agree by chance. So a pair borrows from its state, and a state a little from all.
        """
        deviations, repeats = mean_squares - backups**2, (visits - 1).clip(min=0)
        squares = visits * np.where(deviations > ROUNDING * mean_squares, deviations, 0)
        # Rare actions are the ones that borrow, so the usual action must not outweigh them.
        few = self.pooled_tries / 4
        weights = repeats.clip(max=few)
        in_state = weights.sum(axis=1, keepdims=True)
        own = (weights * squares / repeats.clip(min=1)).sum(axis=1, keepdims=True) / in_state.clip(min=1e-300)
        most = MAX_VARIANCE_RATIO * np.median(own[own > 0]) if own.any() else 0
        overall = np.average(own.clip(max=most), weights=in_state) if most else 0
        noise = (in_state * own + few * overall) / (in_state + few)
        expected = np.where(repeats > self.pooled_tries, noise.clip(max=most), noise)
        per_try = (squares + self.pooled_tries * expected) / (repeats + self.pooled_tries)
        return noise, per_try / visits.clip(min=1)


def _inherited_variances(model: EmpiricalModel, chain: sparse.csr_array, own: np.ndarray) -> np.ndarray:
    """What the errors of later steps, with the (S,) variances `own`, add to each advantage's variance.

    They are simulated, since an error that lies on the way from every action cancels out.
    """
    sources = np.sqrt(own)[:, None] * np.random.default_rng(0).standard_normal((len(own), DRAWS))
    draws, variances = sources, np.zeros(model.seen.shape)
    for _ in range(DRAW_STEPS):
        draws = sources + model.gamma * (chain @ draws)
    for draw in draws.T:
        backups = model.gamma * (model.mdp.transitions @ draw).reshape(variances.shape)
        variances += (backups - (model.behaviour * backups).sum(axis=1, keepdims=True)) ** 2 / DRAWS
    return variances
