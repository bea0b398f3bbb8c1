"""A conjugate posterior over finite MDPs."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from dualrl_plugins.core.checks import check_number
from dualrl_plugins.core.strays import reward_range
from dualrl_plugins.data.replay import Transitions
from dualrl_plugins.interfaces.model import Model
from dualrl_plugins.models.evidence import Evidence
from dualrl_plugins.models.prior import fit_prior
from dualrl_plugins.tabular.batch import MDPBatch
from dualrl_plugins.tabular.counts import Counts
from dualrl_plugins.tabular.empirical import EmpiricalModel
from dualrl_plugins.tabular.ties import EvidenceRule

MAX_PAIRS = 5_000_000
MAX_PENDING = 10_000  # steps, or rows of a dataset, that may wait to be counted


@dataclass(eq=False)
class Dirichlet(Model):
    """Each state-action pair has a Dirichlet over its outcomes and a Normal-Gamma over its rewards.

    Args:
        optimism: the posterior standard deviations that the optimistic reference adds to each reward.
        luck: the standard errors of the observed r + γV(s') that it adds too.
        novelty: how many times further than the prior's width an untried action's reward may lie above
            the usual. The rewards found so far say little about how large the others are.
        doubt: the evidence, as Σ log(visits), that the prior's belief in a noisy, random env is worth.
        normal_gamma: the prior's λ, α and β for noisy rewards of scale 1.
        new_state_weight: of all the states never seen, where each distinct transition so far weighs 1.
        new_state_patience: the visits to each pair, in a random env, without a new state, over which the
            belief that there is one falls by a factor of e.
        pessimism: offline, the standard errors by which an action must beat the log's policy to be taken in
            place of the log's favourite. 0 trusts every action in the data.
        pairs_per_step: a large table is slow to plan in, so between replannings it waits a step for each
            so many of its pairs.

    Offline nothing can be tried out, so there is no optimism: an outcome not in the data is to stay
    in place, and an action that the data does not support pays the lowest reward, or 0 if that is lower.
    """

    tabular = True

    optimism: float = 0.25
    luck: float = 2.0
    novelty: float = 1e4
    doubt: float = 150.0
    _: KW_ONLY
    normal_gamma: Sequence[float] = (4.0, 3.0, 3.0)
    new_state_weight: float = 50.0
    new_state_patience: float = 20.0
    pessimism: float = 2.0
    pairs_per_step: float = 300.0

    def __post_init__(self) -> None:
        for name in ("optimism", "luck", "pessimism"):
            setattr(self, name, check_number(name, getattr(self, name)))
        for name in ("doubt", "new_state_weight", "new_state_patience", "pairs_per_step"):
            setattr(self, name, check_number(name, getattr(self, name), open_low=True))
        self.novelty = check_number("novelty", self.novelty, 1)
        if np.shape(self.normal_gamma) != (3,):
            raise ValueError(f"normal_gamma must be three numbers, λ, α and β, not {self.normal_gamma!r}.")
        self.normal_gamma = tuple(
            check_number(f"normal_gamma's {name}", value, low, open_low=True)
            for name, value, low in zip("λαβ", self.normal_gamma, (0, 1, 0), strict=True)
        )

    def setup(self) -> None:
        self.counts: Evidence
        self._log: Counts | None  # the rows that came offline
        self._shape = self.context.policy.table.shape
        self._n_pairs = self.context.policy.table.size
        if self._n_pairs > MAX_PAIRS:
            raise ValueError(
                f"The dirichlet model takes up to {MAX_PAIRS:,} state-action pairs, not {self._n_pairs:,}."
            )
        self.load_state_dict(vars(Evidence.empty(*self._shape)))

    def observe(self, transitions: Transitions) -> None:
        if not self.context.online:
            transitions = self._take_log(transitions)
        self._pending.append(transitions)
        if max(len(self._pending), len(transitions.actions)) >= MAX_PENDING:
            self.fit()
            return
        recent, visits, policy = self._recent, self.counts.visits, self.context.policy
        states = policy.index(transitions.observations).tolist()  # for a few rows, ints beat arrays
        for state, action in zip(states, policy.columns(transitions.actions).tolist(), strict=True):
            pair = state * policy.n_actions + action
            recent[pair] += 1
            # Once a pair's data has doubled, the plan that chose it is out of date.
            self._doubled |= recent[pair] >= visits.item(pair)
        self.stale = self._doubled and len(self._pending) * self.pairs_per_step >= self._n_pairs

    def _take_log(self, rows: Transitions) -> Transitions:
        """Count a dataset for the evidence rule. Returns it without stray rewards."""
        policy, rewards = self.context.policy, rows.rewards.clip(*reward_range(rows.rewards))
        states, following = policy.index(rows.observations), policy.index(rows.next_observations)
        self._log = self._log or Counts.empty(*self._shape)
        self._log.add(states, policy.columns(rows.actions), rewards, following, rows.terminations)
        return rows._replace(rewards=rewards)

    def _find_unsupported(self) -> np.ndarray:
        """The (S·A,) mask of the pairs to plan without. After exploring, those are the untried ones."""
        log, supported = self._log, self.counts.visits.reshape(self._shape) > 0
        if (
            self.pessimism
            and log
            and log.visits.sum() == self.counts.visits.sum()
            and not self.context.online
        ):
            model = EmpiricalModel(log, self.context.gamma)
            supported[model.states] = EvidenceRule(self.pessimism).ties(model).supported
        return ~supported.ravel()

    def observe_starts(self, observations: Any) -> None:
        np.add.at(self.counts.starts, self.context.policy.index(observations), 1)

    def fit(self) -> None:
        self._count_pending(self.counts)
        self._pending: list[Transitions] = []
        self._recent: Counter[int] = Counter()  # visits since the last fit
        self._doubled = False
        self._sources, self._outcomes = self.counts.outcomes()
        self.prior = fit_prior(
            self.counts,
            strength=self.doubt,
            normal_gamma=self.normal_gamma,
            new_state_weight=self.new_state_weight,
            new_state_patience=self.new_state_patience,
        )
        self._fit_rewards()

    def _count_pending(self, counts: Evidence) -> None:
        if self._pending:
            index, fields = self.context.policy.index, list(zip(*self._pending, strict=True))[:5]
            observations, actions, rewards, following, ended = map(np.concatenate, fields)
            pairs = index(observations) * self._shape[1] + self.context.policy.columns(actions)
            counts.add(pairs, rewards, index(following), ended)

    def _fit_rewards(self) -> None:
        """A pair's mean reward is `reward_means` + `reward_stds`·t for a Student's t of variance 1.

        For an untried pair it is |t|: bad surprises give no reason to explore.
        """
        counts, prior = self.counts, self.prior
        weights, gaps = prior.weight + counts.visits, counts.means - prior.mean
        shifts = counts.visits * gaps / weights
        rates = prior.rate + (counts.squares + prior.weight * gaps * shifts) / 2
        self._shapes = prior.shape + counts.visits / 2
        self.reward_means = prior.mean + shifts
        self.reward_stds = np.sqrt(rates / ((self._shapes - 1) * weights))
        self._unsupported = untried = counts.visits == 0
        if self.context.online:
            reachable = np.where(counts.seen, 1, prior.unseen_state_weight).repeat(self._shape[1])
            self.reward_stds *= 1 + (self.novelty - 1) * reachable * untried
        else:
            self._unsupported = self._find_unsupported()
            self.reward_means[self._unsupported] = min(counts.lowest, 0)
            self.reward_stds[self._unsupported] = 0

    def impartial(self) -> Dirichlet:
        model = copy.copy(self)
        model.pessimism = 0.0
        model._fit_rewards()
        return model

    def reference(self, optimistic: bool) -> MDPBatch:
        """The posterior's mean outcomes and `reward_means`, which are raised if `optimistic`."""
        rewards = self.reward_means + (self._bonuses(standard_errors=self.luck) if optimistic else 0)
        totals = self.counts.visits + self.prior.concentrations
        known, other = self.counts.tallies / totals[self._sources], self.prior.concentrations / totals
        if self.context.online:
            return self._batch(rewards[None], known[None], jumps=other)
        return self._offline_batch(rewards[None], known[None], other[None])

    def _bonuses(self, standard_errors: float) -> np.ndarray:
        """Optimism about the posterior's width, and about the noise in the draws of r + γV(s') so far.

        V is the latest plan's. Each pair also gets the variance usual for its action, since a single draw
        shows none. Without that, one unlucky try would rule a pair out for good.
        """
        counts, sources, visits = self.counts, self._sources, np.maximum(self.counts.visits, 1)
        values = self.context.gamma * np.append(self.context.policy.state_values, 0)[self._outcomes]
        gaps = values - (np.bincount(sources, counts.tallies * values, self._n_pairs) / visits)[sources]
        squares = counts.squares + np.bincount(sources, counts.tallies * gaps**2, self._n_pairs)
        squares, visits = squares.reshape(self._shape), visits.reshape(self._shape)
        usual = (np.log(visits) * squares / visits).sum(axis=0) / (np.log(visits).sum(axis=0) + 1)
        errors = (np.sqrt(squares + usual) / visits).ravel()
        # Bonuses widen the next V, so this one needs a ceiling.
        return self.optimism * self.reward_stds + np.minimum(standard_errors * errors, self.prior.scale)

    def sample(self, count: int | None, rng: np.random.Generator) -> MDPBatch:
        """Sparse draws, whose means and covariances are exactly the posterior's.

        Dirichlet(tallies + c·base) is the normalised sum of a Gamma(tally) on each outcome seen and a
        Gamma(c) spread by a Dirichlet(c·base). Two draws from `base` stand in for that dense spread.
        """
        counts, concentrations = self.counts, self.prior.concentrations
        shape = count or self._default_count(), self._n_pairs
        t = rng.standard_t(2 * self._shapes, shape) * np.sqrt(1 - 1 / self._shapes)
        rewards = self.reward_means + self.reward_stds * np.where(counts.visits > 0, t, np.abs(t))

        known = rng.standard_gamma(counts.tallies, (shape[0], len(counts.tallies)))
        tried = counts.visits.nonzero()[0]
        other = np.ones(shape)
        other[:, tried] = rng.standard_gamma(concentrations[tried], (shape[0], len(tried)))
        totals = other.copy()
        totals[:, tried] += np.add.reduceat(known, self._sources.searchsorted(tried), axis=1)
        known /= totals.take(self._sources, axis=1)
        other /= totals
        if not self.context.online:
            return self._offline_batch(rewards, known, other)
        share = (1 + np.sqrt((1 - concentrations) / (1 + concentrations))) / 2  # so Σ share² = 1/(1 + c)
        first, second = self._draw_outcomes((2, *shape), rng)
        return self._batch(rewards, known, (first, share * other), (second, (1 - share) * other))

    def _default_count(self) -> int:
        """Online, a few are quick and their noise explores. Offline there is one update, so take many."""
        most = 16 if self.context.online else 128
        return min(max(most * 750 // self._n_pairs, 4), most)

    def _draw_outcomes(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Draws from `base`, which is even over the distinct transitions and over the unseen states."""
        unseen = (~self.counts.seen).nonzero()[0]
        outcomes = rng.choice(self._outcomes if len(self._outcomes) else unseen, shape)
        if len(unseen):
            new = rng.random(shape) < self.prior.base[unseen].sum()
            outcomes[new] = rng.choice(unseen, np.count_nonzero(new))
        return outcomes

    def _offline_batch(self, rewards: np.ndarray, known: np.ndarray, other: np.ndarray) -> MDPBatch:
        in_place = np.tile(np.arange(self._n_pairs) // self._shape[1], (len(rewards), 1))
        staying = in_place, np.where(self._unsupported, 1, other)
        return self._batch(rewards, known * ~self._unsupported[self._sources], staying)

    def _batch(
        self,
        rewards: np.ndarray,
        known: np.ndarray,
        *others: tuple[np.ndarray, np.ndarray],
        jumps: np.ndarray | None = None,
    ) -> MDPBatch:
        """`known` has the chances of the outcomes seen. `others` are (outcomes, chances) for every pair."""
        seen = self._outcomes[None].repeat(len(rewards), axis=0), known
        outcomes, chances = (np.concatenate(parts, axis=1) for parts in zip(seen, *others, strict=True))
        ends = outcomes == self._shape[0]
        outcomes[ends], chances[ends] = 0, 0
        starts = self.counts.starts if self.counts.starts.any() else np.ones(self._shape[0])
        return MDPBatch(
            pairs=np.concatenate([self._sources, *[np.arange(self._n_pairs)] * len(others)]),
            successors=outcomes,
            chances=chances,
            jumps=np.zeros(self._shape) if jumps is None else jumps.reshape(self._shape),
            landing=self.prior.base[:-1],
            rewards=rewards.reshape(-1, *self._shape),
            initial=starts / starts.sum(),
        )

    def metrics(self) -> dict[str, float]:
        tried = self.counts.visits > 0
        totals = (self.counts.visits + self.prior.concentrations)[self._sources]
        chances = self.counts.tallies / totals
        return {
            "model/coverage": float(tried.mean()),
            "model/reward_std": float(self.reward_stds[tried].mean()),
            "model/transition_std": float(np.sqrt(chances * (1 - chances) / (totals + 1)).mean()),
        }

    def state_dict(self) -> dict[str, Any]:
        counts = copy.deepcopy(self.counts)  # so that saving changes nothing about the run
        self._count_pending(counts)
        return vars(counts) | ({"log": self._log.state_dict()} if self._log else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._log = Counts.from_state_dict(state["log"]) if "log" in state else None
        self.counts, self._pending = Evidence(**{key: state[key] for key in state.keys() - {"log"}}), []
        self.fit()
