"""The MDP that a log's counts describe."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from dualrl_plugins.tabular.counts import Counts
from dualrl_plugins.tabular.endings import NEARLY_ONE, check_ending, made_to_end
from dualrl_plugins.tabular.iteration import optimise
from dualrl_plugins.tabular.linalg.linear import discounted_sum
from dualrl_plugins.tabular.mdp import TabularMDP

RESTART_SHARE = 1e-3  # of the starts, spread over the data so that the program covers all of its states
MIN_RATIO = 1e-9
MIN_TAKEN = 1e-4  # of the likeliest action's probability. Less is what a solver leaves on a dropped action


class Signal(NamedTuple):
    """The reward, or a cost."""

    means: np.ndarray  # (S, A), with what dead ends add
    number: int  # 0 for the reward, then the costs
    dead_end_value: float


class EmpiricalModel:
    """The maximum-likelihood MDP on the states that the data leaves from, which are `states`.

    Any other state is a dead end. Reaching one ends the episode at `dead_end_value`, the worst return
    that the rewards seen allow, so that missing data never looks attractive.
    """

    def __init__(self, counts: Counts, gamma: float) -> None:
        # By chance a log can hold a loop that the env lacks, so a trace of a discount keeps values finite.
        self.counts, self.undiscounted, self.gamma = counts, gamma == 1, min(gamma, NEARLY_ONE)
        known = counts.visits.any(axis=1)
        self.states = np.flatnonzero(known)
        self.visits = visits = counts.visits[known]
        self.seen = visits > 0
        self.frequencies, self.behaviour = visits / visits.sum(), visits / visits.sum(axis=1, keepdims=True)
        self.log_ratios = np.ones(len(visits))  # see `centre_on_log`
        self._shares = np.zeros(visits.shape)  # see `tie`

        chances, mean_rewards = counts.means()
        chances, mean_rewards = chances[known.repeat(visits.shape[1])], mean_rewards[known]
        transitions = chances[:, self.states]
        self.leaks = (chances @ ~known).reshape(visits.shape)  # the chance of reaching a dead end
        starts = counts.starts[known] if counts.starts[known].any() else visits.sum(axis=1)
        going_on = (counts.successors @ known).reshape(counts.visits.shape)[known]
        terminations = 1 - going_on / visits.clip(min=1)
        self.mdp = self._counted = TabularMDP(transitions, mean_rewards, starts / starts.sum(), terminations)

        horizon = self._longest_episode() if self.undiscounted else 1 / (1 - gamma)
        self.dead_end_value = min(mean_rewards.min(), 0.0) * horizon
        self.mdp.rewards = self._with_dead_ends(mean_rewards, self.dead_end_value)
        costs = counts.costs[:, known] / visits.clip(min=1)
        self._worst_costs = costs.max(axis=(1, 2), initial=0) * horizon
        self.costs = self._with_dead_ends(costs, self._worst_costs[:, None, None])

        # A penalty that a good policy never pays must not set the scale.
        allowed = np.where(self.seen, self.mdp.rewards, -np.inf)
        best = optimise(self.mdp.transitions, allowed, self.gamma, ends=True).policy > 0
        sizes = np.abs(mean_rewards)
        self.reward_scale = float(sizes[best].mean() or sizes[sizes > 0].min(initial=np.inf))
        if np.isinf(self.reward_scale):
            self.reward_scale = 1.0

        self.coverage = {
            "states": float(known.mean()),
            "state_actions": float(self.seen.sum() / counts.visits.size),
            "dead_end_steps": float((self.frequencies * self.leaks).sum()),
            "start_states": 1 - float(counts.starts[~known].sum() / max(counts.starts.sum(), 1)),
        }

    def _with_dead_ends(self, means: np.ndarray, value: float | np.ndarray) -> np.ndarray:
        return np.where(self.seen, means + self.gamma * self.leaks * value, value)

    def _longest_episode(self) -> float:
        """The log's expected steps to the end, from the state that is furthest from it."""
        steps = discounted_sum(self.mdp.chain(self.behaviour), np.ones(len(self.states)), self.gamma)
        return float(steps.max())

    def check_ending(self, policy: np.ndarray, whose: str) -> None:
        """Raise an error if, without a discount, a `policy` over the env's actions can go on for ever."""
        if self.undiscounted:
            taken = policy * (policy > MIN_TAKEN * policy.max(axis=1, keepdims=True))
            ends = (taken * self._counted.terminations).any(axis=1)
            check_ending(self._counted.chain(taken), ends, whose, self.states)

    def leaving_loops(self, policy: np.ndarray) -> np.ndarray:
        """`policy`, with probabilities swapped so that its likeliest actions end episodes, if it does itself.

        Without a discount, going round once more is as good as going on, so the likeliest actions may circle.
        """
        mdp, states, usual = self._counted, np.arange(len(policy)), policy.argmax(axis=1)
        taken = policy > MIN_TAKEN * policy.max(axis=1, keepdims=True)
        onward, swapped = made_to_end(mdp.transitions, taken, mdp.terminations > 0, usual), policy.copy()
        swapped[states, usual] = policy[states, onward]
        swapped[states, onward] = policy[states, usual] * (1 + 1e-9 * (onward != usual))
        return swapped

    def signals(self) -> list[Signal]:
        tables, values = [self.mdp.rewards, *self.costs], [self.dead_end_value, *self._worst_costs]
        return [Signal(table, k, value) for k, (table, value) in enumerate(zip(tables, values, strict=True))]

    def mean_squares(self, signal: Signal, values: np.ndarray) -> np.ndarray:
        """(S, A) the mean of (r + γV(s'))² over each pair's tries."""
        counts, ahead = self.counts, np.full(len(self.counts.visits), self.gamma * signal.dead_end_value)
        ahead[self.states] = self.gamma * values
        products = (counts.arrivals @ ahead).reshape(counts.squares.shape)
        sums = (counts.squares + 2 * products)[signal.number]
        sums += (counts.successors @ ahead**2).reshape(sums.shape)
        return sums[self.states] / self.visits.clip(min=1)

    def tie(self, shares: np.ndarray, luck: np.ndarray, entropy: float) -> None:
        """Merge each state's actions that have `shares` into one, which takes them in those proportions.

        It stands in the column of the largest share, and is paid `entropy` times the shares' entropy.
        Every reward loses its `luck`.
        """
        mdp, tied, self._shares = self.mdp, shares > 0, shares
        pairs = np.arange(shares.size).reshape(shares.shape)
        targets = np.where(tied, pairs[:, :1] + shares.argmax(axis=1, keepdims=True), pairs).ravel()
        mixing = sparse.csr_array(
            (np.where(tied, shares, 1).ravel(), (targets, pairs.ravel())), (shares.size,) * 2
        )

        def mixed(table: np.ndarray) -> np.ndarray:
            return (mixing @ table.ravel()).reshape(shares.shape)

        self.frequencies = np.bincount(targets, self.frequencies.ravel(), shares.size).reshape(shares.shape)
        self.seen = self.frequencies > 0
        self.behaviour = self.frequencies / self.frequencies.sum(axis=1, keepdims=True)
        rewards = mixed(mdp.rewards - luck - entropy * np.log(np.where(tied, shares, 1)))
        endings = np.where(self.seen, mixed(mdp.terminations), 1)
        self.mdp = TabularMDP(mixing @ mdp.transitions, rewards, mdp.initial, endings)
        self.costs = np.array([mixed(cost) for cost in self.costs]).reshape(self.costs.shape)

    def untied(self, policy: np.ndarray) -> np.ndarray:
        """A policy of `mdp` as one over the env's actions."""
        merged = np.take_along_axis(policy, self._shares.argmax(axis=1, keepdims=True), axis=1)
        return np.where(self._shares > 0, merged * self._shares, policy)

    def ranks(self, values: np.ndarray) -> np.ndarray:
        """(S, A) each action's place by its backup, from 0 for the worst. Tied ones go by their shares."""
        backups = np.where(self.seen, self.mdp.action_values(values, self.gamma), -np.inf)
        merged = np.take_along_axis(backups, self._shares.argmax(axis=1, keepdims=True), axis=1)
        habits = np.broadcast_to(self.visits.sum(axis=0), backups.shape)
        return np.lexsort([habits, self._shares, np.where(self._shares > 0, merged, backups)]).argsort(axis=1)

    def centre_on_log(self, *, restart: bool) -> None:
        """Find what it takes for a divergence from `frequencies` to be least at the log's own policy.

        Frequencies are not an occupancy: they have no discount, and lose no mass when episodes end. So they
        get the mass of the log's occupancy, and `log_ratios` is what is left between the two in each state.
        """
        in_state = self.frequencies.sum(axis=1)
        if restart:
            self.mdp.initial = (1 - RESTART_SHARE) * self.mdp.initial + RESTART_SHARE * in_state
        occupancy = self.mdp.occupancy(self.behaviour, self.gamma).sum(axis=1)
        self.frequencies = self.frequencies * occupancy.sum()
        self.log_ratios = (occupancy / occupancy.sum() / in_state).clip(min=MIN_RATIO)

    def make_flow_consistent(self) -> None:
        """Replace `frequencies` by the data's policy's discounted occupancy, restarting anywhere in the data.

        Frequencies sum to 1, but an occupancy loses mass when episodes end. Matching the one to the other
        would pay for staying alive, whether or not the data does.
        """
        self.mdp.initial = self.frequencies.sum(axis=1)
        self.frequencies = self.mdp.occupancy(self.behaviour, self.gamma)
