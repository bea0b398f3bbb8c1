"""The doubly robust estimate for problems that are not tables, and the room that its interval needs."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dualrl_plugins.data.fields import count_rows, take
from dualrl_plugins.evaluation.critics import LOG, POLICY, Critics, Pairs
from dualrl_plugins.evaluation.interval import variance_of_sum
from dualrl_plugins.evaluation.own_episodes import DRAWS, find_own_episodes
from dualrl_plugins.evaluation.probes import Habits, memories, probe_outlook
from dualrl_plugins.evaluation.ratios import Flows
from dualrl_plugins.evaluation.rollouts import Course, Weights, roll_out
from dualrl_plugins.evaluation.settings import EstimatorSettings
from dualrl_plugins.evaluation.steps import Steps, floats
from dualrl_plugins.evaluation.targets import Target, take_masks


class Reading(NamedTuple):
    """One estimate, as a sum over the log's independent parts."""

    terms: np.ndarray
    weights: Tensor
    """Each row's discounted number of uses."""
    value: float
    disagreement: float
    """The standard deviation of the members' own estimates."""
    imbalance: float

    def error(self, against: Reading | None = None) -> float:
        return math.sqrt(variance_of_sum(self.terms - (0 if against is None else against.terms)))


class Fitted:
    """Everything learned from one log about one policy."""

    def __init__(self, target: Target, steps: Steps, settings: EstimatorSettings) -> None:
        self.steps, data = steps, steps.data
        self._habits = habits = Habits(steps, settings)
        encode = steps.encode_actions
        recurrent = target.remembers(data)
        memory, noise = probe_outlook(steps, settings)
        self.settings = settings = settings.for_noise(noise)
        self.hidden = memory is not None
        if recurrent:
            memory = memories(steps, settings.fade)[-1]
        if memory is not None:
            steps.remember(memory)

        if (next_masks := data.next_action_masks) is not None:
            # After a time-out the mask is often unknown, and then stands as all True.
            next_masks, unknown = next_masks.copy(), steps.lasts[next_masks[steps.lasts].all(1)]
            next_masks[unknown] = habits.allowed(steps.next_states[unknown])
        if recurrent:
            here, following = target.replay(data)
            self._draws = [encode(here)]
        else:
            following = _following(target, data, next_masks)
            here, again = (target.act(data.observations, take_masks(data)) for _ in range(2))
            self._draws = [encode(here), encode(again)]
            if torch.equal(*self._draws):
                self._draws *= DRAWS // 2
            while len(self._draws) < DRAWS:
                self._draws.append(encode(target.act(data.observations, take_masks(data))))
        self._chosen = here
        self._leaves = habits.is_outside(steps.next_states, following, next_masks)
        self._false_alarms = habits.false_alarms

        # Each start is repeated, for a policy that draws its actions.
        n_starts = count_rows(steps.starts.observations)
        repeated = np.tile(np.arange(n_starts), -(-settings.start_draws // n_starts))
        masks = None if steps.starts.rows is None else take_masks(data, steps.starts.rows[repeated])
        states, first = (
            steps.start_states[repeated],
            target.act(take(steps.starts.observations, repeated), masks),
        )
        self._leaves_at_once = float(habits.is_outside(states, first, masks).float().mean())

        logged = torch.cat([steps.states, steps.actions], 1)
        own_starts = None if steps.starts.rows is None else logged[steps.starts.rows]
        self._starts = [
            torch.cat([states, encode(first)], 1),
            torch.cat([states, encode(habits.draw(states))], 1) if own_starts is None else own_starts,
        ]
        usual = steps.actions.roll(-1, 0)
        usual[steps.lasts] = encode(habits.draw(steps.next_states[steps.lasts]))
        self._followings = [
            torch.cat([steps.next_states, actions], 1) for actions in (encode(following), usual)
        ]

        shares, corrections = self._row_shares(), self._row_corrections()
        self._rows = Weights(shares * corrections / (shares @ corrections), corrections)
        pairs = Pairs(logged, self._followings[POLICY], self._followings[LOG], self._closeness())
        self.critics = Critics(steps, pairs, shares, settings)
        bases = [self._rows.shares, shares]
        self._flows = Flows(self.critics.features, logged, self._followings, steps.discounts, bases, settings)

    def predicted(self, head: int) -> Reading:
        """The return of the `POLICY` or of the `LOG`: its critics' value at the start, plus Σ w·δ."""
        steps, inputs = self.steps, self._starts[head]
        start = self._flows.total(inputs, torch.full((len(inputs),), 1 / len(inputs)))
        weights, imbalance = self._flows.solve(head, start)
        n_starts = len(steps.start_states)
        values = self.critics.values(inputs)[..., head].view(-1, n_starts, self.settings.members).mean(0)
        at_start = (values.mean(1) - values.mean()).numpy() / n_starts
        if (exact := self._exact_weights(head)) is None:
            reading = self._corrected(head, values.mean(0), weights, imbalance)
        else:  # errors on rows that a member has learned would hide its bias
            reading = self._corrected(head, values.mean(0), exact, 0.0)
            value = float(values.mean() + reading.terms.sum())
            reading = reading._replace(value=value, disagreement=0.0)
        if steps.starts.rows is None:
            return reading._replace(terms=np.concatenate([reading.terms - reading.terms.mean(), at_start]))
        return reading._replace(terms=reading.terms + steps.by_unit(at_start, steps.starts.rows))

    def observed(self, head: int, episodes: np.ndarray) -> Reading:
        """The mean return of the flagged episodes. Only what follows a time-out is estimated."""
        steps, count = self.steps, int(episodes.sum())
        path = steps.gamma**steps.elapsed * episodes[steps.episodes] / count
        lasts = steps.lasts[episodes]
        tails, inputs = torch.from_numpy(path[lasts]) * steps.discounts[lasts], self._followings[head][lasts]
        weights, imbalance = self._flows.solve(head, self._flows.total(inputs, tails))
        earned = np.bincount(steps.episodes, path * steps.rewards.numpy())[episodes]
        returns = torch.from_numpy(earned)[:, None] + tails[:, None] * self.critics.values(inputs)[..., head]
        reading = self._corrected(head, returns.sum(0), weights, imbalance)
        luck = (returns.mean(1) - returns.mean()).numpy() * math.sqrt(count / max(count - 1, 1))
        terms = reading.terms + steps.by_unit(luck, steps.firsts[episodes])
        return reading._replace(terms=terms, weights=weights + torch.from_numpy(path))

    def own_episodes(self) -> np.ndarray | None:
        if len(self._draws) < DRAWS:
            return None
        return find_own_episodes(self.steps, self.steps.actions, self._draws, self.settings)

    def rollouts(self) -> tuple[Course, Course]:
        is_random = not torch.equal(self._draws[0], self._draws[-1])
        return roll_out(self.steps, self._rows, self._chosen, is_random, self._habits, self.settings)

    def coverage(self, weights: Tensor) -> float:
        """The share of the policy's time before it leaves the data, if it does so at a steady rate."""
        uses, later = weights * self.steps.discounts, max(float(weights.sum()) - 1, 1e-9)
        leaving = (uses / uses.sum().clamp(min=1e-30))[self._leaves]
        chance = min(float(leaving.norm()), self.settings.leaving_slack / later)
        rate = float(leaving.sum()) - self._false_alarms - chance
        return (1 - self._leaves_at_once) / (1 + min(max(rate, 0), 1) * later)

    def misfit(self, change: Tensor) -> float:
        """The members' disagreement on each row's error, summed over a `change` in the weights."""
        return float(change.abs() @ self.critics.errors[..., POLICY].std(1))

    def _corrected(self, head: int, values: Tensor, weights: Tensor, imbalance: float) -> Reading:
        errors = self.critics.errors[..., head]
        members = values + weights @ errors
        unseen = errors.gather(1, self.steps.folds[:, None])[:, 0]  # from the member that never saw the row
        terms = self.steps.by_unit((weights * unseen).numpy())
        return Reading(terms, weights, float(members.mean()), float(members.std()), imbalance)

    def _exact_weights(self, head: int) -> Tensor | None:
        """π/μ, where each row is a whole episode with a known propensity."""
        steps, propensities = self.steps, self.steps.data.propensities
        if propensities is None or steps.discounts.any() or not steps.encode_actions.discrete:
            return None
        if steps.starts.rows is None:
            return None
        same = torch.stack([(draw == steps.actions).all(1) for draw in self._draws]).double().mean(0)
        ratios = same / torch.tensor(propensities) if head == POLICY else torch.ones(len(steps)).double()
        return ratios / ratios.sum() if ratios.any() else None

    def _closeness(self) -> Tensor:
        steps, far, draws = self.steps, self.settings.far_trace, self._draws
        if steps.encode_actions.discrete:
            return (draws[0] == steps.actions).all(1).float().clamp(min=far)
        excess = (draws[0] - steps.actions).square().mean(1) - (draws[0] - draws[-1]).square().mean()
        return (-excess.clamp(min=0) / far).exp()

    def _row_corrections(self) -> Tensor:
        """Weights under which actions follow the observation alone, and nothing else that the log knew."""
        propensities, surprise = self.steps.data.propensities, self._habits.surprise
        if propensities is None or surprise is None:
            return torch.ones(len(self.steps))
        return (-surprise.clamp(max=self.settings.max_surprise)).exp() / floats(propensities)

    def _row_shares(self) -> Tensor:
        """Favours early steps, which count for most, and rare actions, which alone show what actions do."""
        early = floats(self.steps.gamma**self.steps.elapsed)
        shares = 1 + early / early.mean()
        if (surprise := self._habits.surprise) is not None:
            shares *= (self.settings.rare_power * surprise.clamp(max=self.settings.max_surprise)).exp()
        return shares / shares.sum()


def _following(target: Target, data: Any, masks: np.ndarray | None) -> np.ndarray:
    """The policy's action at each next observation. It is not asked about what follows a termination."""
    rows = np.flatnonzero(~data.terminations)
    actions = data.actions.astype(np.result_type(data.actions, np.int64))
    if len(rows):
        actions[rows] = target.act(take(data.next_observations, rows), None if masks is None else masks[rows])
    return actions
