"""The policy that an agent went live with. It plays in place of the learning one while that earns less."""

import copy
import math
from typing import Any

import numpy as np

from dualrl_plugins.data.replay import Transitions
from dualrl_plugins.nn.policies import NeuralPolicy

MAX_OWED = 20  # episodes between two trials
MAX_REMEMBERED = 1000


class Fallback:
    """A *trial* is an episode of the learning policy. They are spaced to cost `max_dip` on average."""

    def __init__(self, policy: NeuralPolicy, max_dip: float) -> None:
        self.policy, self._max_dip = copy.deepcopy(policy), max_dip
        self._own: list[float] = []  # returns
        self._trials: list[float] = []
        self._owed = 0.0
        self.restart(0)

    def restart(self, n_envs: int) -> None:
        """Every env begins an episode."""
        self.plays = np.array([self._takes_next() for _ in range(n_envs)], bool)
        self._sums = np.zeros(n_envs)

    def forget_unfinished(self) -> None:
        self._sums[:] = 0

    def forget_trials(self) -> None:
        self._trials, self._owed = [], 0.0

    def observe(self, step: Transitions) -> None:
        self._sums += step.rewards
        for env in np.flatnonzero(step.terminations | step.truncations):
            returns = self._own if self.plays[env] else self._trials
            returns[:] = *returns[1 - MAX_REMEMBERED :], float(self._sums[env])
            if not self.plays[env]:
                self._owed += self._episodes_to_make_up()
            elif len(self._own) == 1:  # only now can the trials so far be judged
                self._owed = max(self._episodes_to_make_up() - 1, 0)
            self.plays[env], self._sums[env] = self._takes_next(), 0

    def _episodes_to_make_up(self) -> float:
        """For the latest trial. One that fails outright is paid for at once, whatever the others earned."""
        if not (self._own and self._trials):
            return 0.0
        outright = self._share(np.mean(self._own) - np.std(self._own) - self._trials[-1])
        return min(max(max(self.shortfall, outright) / self._max_dip - 1, 0), MAX_OWED)

    def _share(self, lost: Any) -> float:
        return float(lost / max(np.sqrt(np.mean(np.square(self._own))), 1e-30))

    def _takes_next(self) -> bool:
        owes = self._owed >= 1
        self._owed -= owes
        return owes or len(self._own) < math.sqrt(2 * len(self._trials))  # its own mean must firm up too

    @property
    def shortfall(self) -> float:
        """How much less the later half of the trials earned, as a share of the size of its own returns."""
        if not (self._own and self._trials):
            return 0.0
        return self._share(np.mean(self._own) - np.mean(self._trials[len(self._trials) // 2 :]))

    @property
    def is_better(self) -> bool:
        """Whether the trials fall short by over `max_dip`, and by more than a standard error."""
        if len(self._own) < 2 or not self._trials:
            return False
        own, later = np.array(self._own), self._trials[len(self._trials) // 2 :]
        error = own.std(ddof=1) * math.sqrt(1 / len(own) + 1 / len(later))
        return self.shortfall > self._max_dip and bool(own.mean() - np.mean(later) > error)

    def state_dict(self) -> dict[str, Any]:
        return {"policy": dict(self.policy.state_dict()), "record": [self._own, self._trials, self._owed]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.policy.load_state_dict(state["policy"])
        own, trials, self._owed = state["record"]
        self._own, self._trials = list(own), list(trials)
