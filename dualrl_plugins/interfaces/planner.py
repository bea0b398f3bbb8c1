"""The interface of a model-based solver."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from dualrl_plugins.interfaces.model import Part


class Planner(Part, ABC):
    """Improves `context.policy` against the dynamics that a `Model` hands out.

    At each replanning CDPO asks for a referential update and then a conservative one. PSRL, H-UCRL
    and the greedy baseline ask for the first alone, each against its own dynamics.
    """

    replan_every = 20
    """The timesteps until the next replanning, unless the user says. Read after each one."""
    warmup = 1
    """How many transitions to have before the first, unless the user says. Until then actions are random."""
    acts_with_model = False
    """True if `act` searches the dynamics. After loading, the updates are repeated with a period of 0."""
    n_phases = 1
    """How many updates this replanning asks for, which share its period: CDPO sets 2 for its pair."""
    takes_masks = False
    """True if it plans within the action masks of the replay's rows. The agent refuses masks otherwise."""

    @abstractmethod
    def referential_update(self, dynamics: Any) -> None:
        """Make the policy the best one under `dynamics`, starting from what it is. That policy is q."""

    @abstractmethod
    def conservative_update(self, samples: Any, reference: Any, eta: float) -> None:
        """Raise the policy's mean value over `samples`, keeping E[TV(π, q)] ≤ `eta`.

        q is the policy as it stands, and the expectation is over the states it visits under `reference`.
        A planner that bounds KL instead holds it under 2·eta².
        """

    def act(self, observations: Any, rng: np.random.Generator | None) -> np.ndarray:
        """The env's actions for a NumPy batch: drawn with `rng`, or the best ones without it."""
        return self.context.policy.act(observations, rng)

    def explore(self, observations: Any, rng: np.random.Generator) -> np.ndarray:
        """The actions that are played while learning."""
        return self.act(observations, rng)

    def act_within(self, masks: np.ndarray, observations: Any, rng: np.random.Generator | None) -> np.ndarray:
        """As `act`, among the actions that `masks` allows. One that `acts_with_model` must write its own."""
        if self.acts_with_model:
            raise ValueError(
                f"The solver {type(self).__name__} searches the model for each action, and takes no action "
                "masks. Train with solver='dyna'."
            )
        return self.context.policy.act(observations, rng, masks)

    def values(self, observations: Any) -> np.ndarray:
        """V(s) for a NumPy batch, in the env's reward units."""
        if not self.tabular:
            raise NotImplementedError(f"{type(self).__name__} learns no values.")
        policy = self.context.policy
        return policy.state_values[policy.index(observations)]

    def action_values(self, observations: Any, actions: np.ndarray) -> np.ndarray:
        """Q(s, a) for NumPy batches in the env's units. For tables, the agent works it out from `values`."""
        raise NotImplementedError(f"{type(self).__name__} learns no action values.")
