"""A conjugate posterior over finite MDPs, whose prior takes its scale from the data."""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from dualrl_plugins.checks import check_number
from dualrl_plugins.models.base import Model
from dualrl_plugins.models.batch import MDPBatch
from dualrl_plugins.models.counts import Counts
from dualrl_plugins.replay import Transitions

MEAN_WEIGHT, SHAPE, RATE = 4.0, 3.0, 3.0  # the Normal-Gamma's λ, α and β for rewards of scale 1
UNSEEN_WEIGHT = 2  # of all the states never seen, where each distinct transition so far weighs 1
PAIRS_PER_STEP = 500  # a large table is slow to plan in, so it asks less often
MOST_PENDING = 10_000
NMOD = 16


class Prior(NamedTuple):
    """Outcomes are Dirichlet(`concentration`·`base`), and rewards Normal-Gamma(`mean`, `weight`, α, `rate`)."""

    concentration: float
    base: np.ndarray  # (S + 1,) over next states, then the end of the episode
    mean: float
    weight: float
    rate: float


class Dirichlet(Model):
    """Each state-action pair has a Dirichlet over its outcomes and a Normal-Gamma over its rewards.

    Args:
        optimism: the posterior standard deviations that the optimistic reference adds to each reward.
        novelty: how many times wider the prior is for an action never tried. The rewards so far
            say little about how large the others are.
        doubt: the evidence it takes to halve the prior's belief in noise and in further outcomes.

    Offline nothing can be tried out, so the prior holds no hope: an outcome not in the data is to stay
    in place, and an action not in the data pays the lowest reward, or 0 if that is lower.
    """

    tabular = True

    def __init__(self, optimism: float = 0.25, novelty: float = 1000.0, doubt: float = 100.0) -> None:
        self.optimism = check_number("optimism", optimism)
        self.novelty = check_number("novelty", novelty, 1)
        self.doubt = check_number("doubt", doubt, open_low=True)

    def setup(self) -> None:
        policy = self.context.policy
        self._shape = policy.n_states, policy.n_actions
        self.counts = Counts.empty(*self._shape)
        self._pending: list[Transitions] = []
        self._recent: Counter[int] = Counter()  # visits since the last fit
        self.fit()

    def observe(self, transitions: Transitions) -> None:
        self._pending.append(transitions)
        if len(self._pending) >= MOST_PENDING or len(transitions.actions) >= MOST_PENDING:
            self.fit()
            return
        recent, visits = self._recent, self.counts.visits
        for pair in self._pairs(transitions.observations, transitions.actions).tolist():
            recent[pair] += 1
            # Once a pair's data has doubled, the plan that keeps choosing it is out of date.
            if recent[pair] > visits.item(pair) + 1 and recent.total() * PAIRS_PER_STEP >= len(visits):
                self.stale = True

    def observe_starts(self, observations: Any) -> None:
        np.add.at(self.counts.starts, self.context.policy.index(observations), 1)

    def _pairs(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        policy = self.context.policy
        return policy.index(observations) * policy.n_actions + (actions - np.int64(policy.first_action))

    def fit(self) -> None:
        if self._pending:
            fields = list(zip(*self._pending, strict=True))[:5]
            observations, actions, rewards, following, ended = map(np.concatenate, fields)
            next_states = self.context.policy.index(following)
            self.counts.add(self._pairs(observations, actions), rewards, next_states, ended)
        self._pending.clear()
        self._recent.clear()
        self._sources, self._outcomes = self.counts.outcomes()
        self.prior = self._fit_prior()
        self._fit_rewards()

    def _fit_prior(self) -> Prior:
        """Empirical Bayes: the pairs tried so far show what to expect of the others."""
        counts, scale = self.counts, self.counts.reward_scale()
        tried = counts.visits.nonzero()[0]
        visits = counts.visits[tried]
        # At concentration 1, n visits turn up about log n outcomes after the first.
        evidence = np.log(visits)
        total = self.doubt + evidence.sum()
        concentration = min((self.doubt + len(counts.keys) - len(tried)) / total, 1.0)
        noise = (self.doubt + evidence @ (counts.squares[tried] / visits) / scale**2) / total
        base = np.bincount(self._outcomes, minlength=len(counts.seen) + 1).astype(float)
        unseen = (~counts.seen).nonzero()[0]
        base[unseen] = UNSEEN_WEIGHT / max(len(unseen), 1)
        mean = counts.means.sum() / max(len(tried), 1)
        return Prior(concentration, base / base.sum(), mean, MEAN_WEIGHT * noise, RATE * noise * scale**2)

    def _fit_rewards(self) -> None:
        """Each pair's mean reward is `reward_means` + `reward_stds` times a Student's t of variance 1."""
        counts, prior = self.counts, self.prior
        weights, gaps = prior.weight + counts.visits, counts.means - prior.mean
        shifts = counts.visits * gaps / weights
        rates = prior.rate + (counts.squares + prior.weight * gaps * shifts) / 2
        self._shapes = SHAPE + counts.visits / 2
        self.reward_means = prior.mean + shifts
        self.reward_stds = np.sqrt(rates / ((self._shapes - 1) * weights))
        untried = counts.visits == 0
        self.reward_stds[untried] *= self.novelty if self.context.online else 0
        if not self.context.online:
            self.reward_means[untried] = min(counts.lowest, 0)

    def reference(self, optimistic: bool) -> MDPBatch:
        """The posterior mean, with rewards raised if `optimistic`."""
        counts, concentration = self.counts, self.prior.concentration
        rewards = self.reward_means + (self.optimism if optimistic else 0) * self.reward_stds
        totals = counts.visits + concentration
        known, other = counts.tallies / totals[self._sources], concentration / totals
        if self.context.online:
            return self._batch(rewards[None], known[None], jumps=other)
        return self._batch(rewards[None], known[None], (self._own_states(1), other[None]))

    def sample(self, count: int | None, rng: np.random.Generator) -> MDPBatch:
        """Sparse draws, whose means and covariances are exactly the posterior's.

        Dirichlet(tallies + c·base) is the normalised sum of a Gamma(tally) on each outcome seen and a
        Gamma(c) spread by a Dirichlet(c·base). Two draws from `base` stand in for that dense spread.
        """
        counts, concentration = self.counts, self.prior.concentration
        count = count or NMOD
        shape = count, len(counts.visits)
        spreads = self.reward_stds * np.sqrt((self._shapes - 1) / rng.standard_gamma(self._shapes, shape))
        rewards = self.reward_means + spreads * rng.standard_normal(shape)

        known = rng.standard_gamma(counts.tallies, (count, len(counts.tallies)))
        tried, firsts = np.unique(self._sources, return_index=True)
        other = np.ones(shape)
        other[:, tried] = rng.standard_gamma(concentration, (count, len(tried)))
        totals = other.copy()
        totals[:, tried] += np.add.reduceat(known, firsts, axis=1)
        known /= totals.take(self._sources, axis=1)
        other /= totals
        if not self.context.online:
            return self._batch(rewards, known, (self._own_states(count), other))
        share = (1 + math.sqrt((1 - concentration) / (1 + concentration))) / 2  # Σ share² = 1/(1 + c)
        first, second = self._draw_outcomes((2, *shape), rng)
        return self._batch(rewards, known, (first, share * other), (second, (1 - share) * other))

    def _draw_outcomes(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Draws from the prior's `base`, by way of an urn."""
        unseen = (~self.counts.seen).nonzero()[0]
        urn = np.concatenate([self._outcomes, np.full(UNSEEN_WEIGHT if len(unseen) else 0, -1)])
        outcomes = urn[rng.integers(len(urn), size=shape)]
        if len(unseen):
            blank = outcomes < 0
            outcomes[blank] = unseen[rng.integers(len(unseen), size=np.count_nonzero(blank))]
        return outcomes

    def _own_states(self, count: int) -> np.ndarray:
        return np.tile(np.arange(len(self.counts.visits)) // self._shape[1], (count, 1))

    def _batch(
        self,
        rewards: np.ndarray,
        known: np.ndarray,
        *others: tuple[np.ndarray, np.ndarray],
        jumps: np.ndarray | None = None,
    ) -> MDPBatch:
        """`known` has the chances of the outcomes seen. Each of `others` adds an outcome to every pair."""
        n_states, every_pair = self._shape[0], np.arange(len(self.counts.visits))
        seen = self._outcomes[None].repeat(len(rewards), axis=0), known
        outcomes, chances = (np.concatenate(parts, axis=1) for parts in zip(seen, *others, strict=True))
        goes_on = outcomes < n_states
        starts = self.counts.starts if self.counts.starts.any() else np.ones(n_states)
        return MDPBatch(
            pairs=np.concatenate([self._sources, *[every_pair] * len(others)]),
            successors=outcomes * goes_on,
            chances=chances * goes_on,
            jumps=np.zeros(self._shape) if jumps is None else jumps.reshape(self._shape),
            landing=self.prior.base[:-1],
            rewards=rewards.reshape(-1, *self._shape),
            initial=starts / starts.sum(),
        )

    def metrics(self) -> dict[str, float]:
        tried = self.counts.visits > 0
        totals = self.counts.visits + self.prior.concentration
        chances = self.counts.tallies / totals[self._sources]
        return {
            "model/coverage": float(tried.mean()),
            "model/reward_std": float(self.reward_stds[tried].mean()),
            "model/transition_std": float(
                np.sqrt(chances * (1 - chances) / (totals[self._sources] + 1)).mean()
            ),
        }

    def state_dict(self) -> dict[str, Any]:
        return {"counts": vars(self.counts), "pending": [list(rows) for rows in self._pending]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts, self._pending = Counts(**state["counts"]), []
        self.fit()
        for rows in state["pending"]:
            self.observe(Transitions(*rows))
