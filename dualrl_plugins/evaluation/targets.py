"""The policy to be valued, whatever library made it."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from dualrl_plugins.core.spaces import is_tabular
from dualrl_plugins.data.fields import count_rows, in_chunks, map_leaves, take
from dualrl_plugins.nn.policy import Policy
from dualrl_plugins.nn.tabular_policy import TabularPolicy, draw_rows
from dualrl_plugins.tabular.validation import check_sums, check_table

TRIAL_DRAWS, DRAWS = 64, 4096  # for each state of a table, from a policy that can only be sampled


def table_policy(
    table: Any, observation_space: spaces.Space | None, action_space: spaces.Space | None
) -> TabularPolicy:
    """An (S, A) table as a policy, over the given spaces where they are known."""
    if not isinstance(table, np.ndarray | list | tuple | torch.Tensor):
        raise ValueError(
            f"policy must be a model with `predict`, a function or an (S, A) table, not {table!r}."
        )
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


def _with_masks(function: Callable[..., Any], masks: Any) -> dict[str, Any]:
    """The keyword that hands `masks` to a function that takes them."""
    takes = masks is not None and "action_masks" in inspect.signature(function).parameters
    return {"action_masks": masks} if takes else {}


class Target:
    """A model's deterministic or sampled policy, or a function, on batches of observations."""

    def __init__(self, model: Any, action_space: Any, deterministic: bool, rng: np.random.Generator) -> None:
        self._model, self._space, self._deterministic, self._rng = model, action_space, deterministic, rng

    def act(self, observations: Any, masks: Any = None) -> np.ndarray:
        """The actions at these observations, each taken as the first of an episode if that matters."""
        if self._explores:  # DQN's own `predict` tosses one coin for the whole batch
            return draw_rows(self.probabilities(observations, masks), self._rng) + self._space.start
        return self._in_chunks(lambda *part: self._predict(*part)[0], observations, masks)

    def remembers(self, data: Any) -> bool:
        """Whether the policy is recurrent."""
        return self._predict(take(data.observations, slice(2)), take_masks(data, slice(2)))[1] is not None

    def replay(self, data: Any) -> tuple[np.ndarray, np.ndarray]:
        """A recurrent policy's actions at each row's observation, and at its next, as the episodes unfold."""
        if not data.n_episodes:
            raise ValueError("A recurrent policy needs a log whose rows are episodes in order.")
        ends, lengths = data.episode_ends, data.episode_lengths()
        here, after = (np.zeros((len(data), *self._space.shape), self._space.dtype) for _ in range(2))
        firsts = ends + 1 - lengths
        here[firsts], state = self._predict(take(data.observations, firsts), take_masks(data, firsts))
        for step in range(lengths.max()):
            rows, live = np.minimum(firsts + step, ends), step < lengths
            masks = take_masks(data, rows, following=True)
            actions, state = self._predict(take(data.next_observations, rows), masks, state=state)
            after[rows[live]] = actions[live]
            here[rows[rows < ends] + 1] = actions[rows < ends]
        return here, after

    def probabilities(self, observations: np.ndarray, masks: Any = None) -> np.ndarray:
        """π(·|s) over Discrete actions. A row sums to less than 1 if π acts outside the space."""
        chances = self._in_chunks(self._chances, observations, masks)
        if missing := int(self._space.n) - chances.shape[1]:  # the log holds actions that the model never saw
            before = int(self._model.action_space.start - self._space.start)
            return np.pad(chances, [(0, 0), (before, missing - before)])
        return chances

    @contextmanager
    def seeded(self) -> Iterator[None]:
        """Make the model's draws repeatable, and leave its generators as they were."""
        policy = getattr(self._model, "policy", self._model)
        own = policy.rng if isinstance(policy, Policy) else np.random.default_rng()
        state = copy.deepcopy(own.bit_generator.state)
        device, seed = getattr(policy, "device", None), int(self._rng.integers(2**62))
        gpus = [device] if isinstance(device, torch.device) and device.type == "cuda" else []
        with torch.random.fork_rng(devices=gpus):
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                with torch.cuda.device(gpu):
                    torch.cuda.manual_seed(seed)
            own.bit_generator.state = self._rng.spawn(1)[0].bit_generator.state
            try:
                yield
            finally:
                own.bit_generator.state = state

    @cached_property
    def _explores(self) -> bool:
        return not self._deterministic and hasattr(self._model, "exploration_rate")

    @staticmethod
    def _in_chunks(function: Callable[[Any, Any], np.ndarray], observations: Any, masks: Any) -> np.ndarray:
        def on(rows: np.ndarray) -> np.ndarray:  # indexing copies, so a policy cannot write into the log
            return function(take(observations, rows), None if masks is None else masks[rows])

        return in_chunks(on, np.arange(count_rows(observations)))

    def _predict(self, observations: Any, masks: Any, **state: Any) -> tuple[np.ndarray, Any]:
        model, greedy = self._model, self._deterministic or self._explores
        observations = map_leaves(np.array, observations)
        if isinstance(model, Policy):
            actions, memory = model.act(observations, None if greedy else model.rng, masks), None
        elif hasattr(model, "predict"):
            options = state | _with_masks(model.predict, masks)
            actions, memory = model.predict(observations, deterministic=greedy, **options)
        else:
            actions, memory = model(observations, **_with_masks(model, masks)), None
        return self._checked(np.asarray(actions), count_rows(observations)), memory

    def _checked(self, actions: np.ndarray, count: int) -> np.ndarray:
        shape = count, *self._space.shape
        if actions.dtype.kind not in "biuf" or actions.size != np.prod(shape):
            raise ValueError(
                f"For a batch of {count} observations, the policy must give numbers of shape {shape}, "
                f"not {actions.dtype} of shape {actions.shape}."
            )
        if not np.isfinite(actions).all():
            raise ValueError("The policy chose an action that holds NaN or an infinity.")
        if isinstance(self._space, spaces.Box):
            return actions.reshape(shape).clip(self._space.low, self._space.high)
        if (actions != actions.astype(int)).any():
            raise ValueError(f"The policy chose an action that is not a whole number, for {self._space}.")
        return actions.reshape(shape).astype(int)

    def _chances(self, observations: Any, masks: Any) -> np.ndarray:
        model, size = self._model, int(self._space.n)
        rows = np.arange(count_rows(observations))

        def one_hot(rows: np.ndarray) -> np.ndarray:
            actions, _ = self._predict(take(observations, rows), None if masks is None else masks[rows])
            return actions[:, None] == self._space.start + np.arange(size)

        if hasattr(model, "predict") and (self._deterministic or self._explores):
            epsilon = model.exploration_rate if self._explores else 0.0
            return (1 - epsilon) * one_hot(rows) + epsilon / size
        if isinstance(model, Policy):
            return model.probabilities(observations, masks)
        if known := getattr(model, "action_probabilities", None):
            return known(observations, **_with_masks(known, masks))
        if hasattr(policy := getattr(model, "policy", model), "get_distribution"):
            policy.set_training_mode(False)
            inputs, options = (
                policy.obs_to_tensor(observations)[0],
                _with_masks(policy.get_distribution, masks),
            )
            with torch.no_grad():
                logits = policy.get_distribution(inputs, **options).distribution.logits
            return logits.double().softmax(1).cpu().numpy()
        trial = np.mean([one_hot(rows) for _ in range(TRIAL_DRAWS)], axis=0)
        if np.isin(trial, (0, 1)).all():
            return trial
        return np.array([one_hot(np.full(DRAWS, row)).mean(axis=0) for row in rows])


def take_masks(data: Any, rows: Any = slice(None), *, following: bool = False) -> np.ndarray | None:
    masks = data.next_action_masks if following else data.action_masks
    return None if masks is None else masks[rows]
