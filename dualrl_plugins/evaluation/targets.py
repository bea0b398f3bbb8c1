"""The policy to be valued, whatever library made it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from dualrl_plugins.core.spaces import is_tabular
from dualrl_plugins.data.fields import count_rows, in_chunks, take
from dualrl_plugins.nn.policy import Policy
from dualrl_plugins.nn.tabular_policy import TabularPolicy, draw_rows
from dualrl_plugins.tabular.validation import check_sums, check_table

DRAWS = 4096  # for each state, from a model that can only be sampled


def table_policy(
    table: Any, observation_space: spaces.Space | None, action_space: spaces.Space | None
) -> TabularPolicy:
    """An (S, A) table as a policy, over the given spaces where they are known."""
    if not isinstance(table, np.ndarray | list | tuple | torch.Tensor):
        raise ValueError(f"policy must be a model with `predict`, or an (S, A) table, not {table!r}.")
    table = check_table("policy", table, ("S", "A"))
    states = spaces.Discrete(table.shape[0]) if observation_space is None else observation_space
    actions = spaces.Discrete(table.shape[1]) if action_space is None else action_space
    if not is_tabular(states, actions):
        raise ValueError(f"A table cannot be the policy for data from {states} and {actions}.")
    policy = TabularPolicy(states, actions)
    if table.shape != policy.table.shape:
        raise ValueError(f"policy must have the data's shape {policy.table.shape}, not {table.shape}.")
    policy.table[:] = table / check_sums("policy", table.sum(axis=1))[:, None]
    return policy


class Target:
    """A model's deterministic or sampled policy, on batches of observations."""

    def __init__(self, model: Any, action_space: Any, deterministic: bool, rng: np.random.Generator) -> None:
        self._model, self._space, self._deterministic, self._rng = model, action_space, deterministic, rng

    def act(self, observations: Any) -> np.ndarray:
        if self._explores:  # DQN's own `predict` tosses one coin for the whole batch
            return draw_rows(self._chances(observations), self._rng) + self._space.start
        return self._predict(observations, self._deterministic)

    def probabilities(self, observations: np.ndarray) -> np.ndarray:
        """π(·|s) over Discrete actions."""
        return in_chunks(self._chances, observations)

    @contextmanager
    def seeded(self) -> Iterator[None]:
        """Make the model's draws repeatable, and leave its generators as they were."""
        policy = getattr(self._model, "policy", self._model)
        own = policy.rng if isinstance(policy, Policy) else np.random.default_rng()
        state = copy.deepcopy(own.bit_generator.state)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(self._rng.integers(2**62)))
            own.bit_generator.state = self._rng.spawn(1)[0].bit_generator.state
            try:
                yield
            finally:
                own.bit_generator.state = state

    @property
    def _explores(self) -> bool:
        return not self._deterministic and hasattr(self._model, "exploration_rate")

    def _predict(self, observations: Any, deterministic: bool) -> np.ndarray:
        actions, memory = self._model.predict(observations, deterministic=deterministic)
        if memory is not None:
            raise ValueError(
                "A recurrent policy cannot be valued: its actions depend on more than the state."
            )
        actions = np.asarray(actions).reshape(count_rows(observations), *self._space.shape)
        if not np.isfinite(actions).all():
            raise ValueError("The policy chose an action that holds NaN or an infinity.")
        if isinstance(self._space, spaces.Box):
            return actions.clip(self._space.low, self._space.high)
        return actions

    def _chances(self, observations: Any) -> np.ndarray:
        model, size = self._model, int(self._space.n)

        def one_hot(batch: Any, deterministic: bool) -> np.ndarray:
            return self._predict(batch, deterministic)[:, None] == self._space.start + np.arange(size)

        if self._deterministic or self._explores:
            epsilon = model.exploration_rate if self._explores else 0.0
            return (1 - epsilon) * one_hot(observations, True) + epsilon / size
        if isinstance(model, Policy):
            return model.probabilities(observations)
        if hasattr(model, "action_probabilities"):
            return model.action_probabilities(observations)
        if hasattr(policy := getattr(model, "policy", model), "get_distribution"):
            policy.set_training_mode(False)
            with torch.no_grad():
                logits = policy.get_distribution(policy.obs_to_tensor(observations)[0]).distribution.logits
            return logits.double().softmax(1).cpu().numpy()
        repeats = (take(observations, np.full(DRAWS, row)) for row in range(count_rows(observations)))
        return np.array([one_hot(batch, False).mean(axis=0) for batch in repeats])
