"""Asking an agent for actions and values."""

import copy
import os
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from dualrl_agents import environments, masks
from dualrl_agents.history import Recurrent
from dualrl_agents.loop import LearningLoop
from dualrl_plugins.data import formats
from dualrl_plugins.data.conform import conform
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.data.fields import as_field, count_rows, in_chunks, map_leaves
from dualrl_plugins.data.inference import nearest_known
from dualrl_plugins.nn.export import export_policy
from dualrl_plugins.nn.policy import as_batch
from dualrl_plugins.nn.tabular_policy import TabularPolicy

TABLE_ROWS = 1 << 15


class Acting(LearningLoop):
    """Takes one observation or a batch of any size. The hooks get checked batches of a bounded size.

    With a `history`, pass on the `state` that `predict` returned. Without one, each row starts an episode.
    """

    # Hooks for subclasses

    def _publish(self) -> None:
        """Bring the policy up to date before it is read, if `_train` does not."""

    def _act(self, observations: Any, rng: np.random.Generator | None, allowed: Any) -> np.ndarray:
        """What `predict` answers: drawn with `rng`, or the best without it."""
        return self.policy.act(observations, rng, allowed)

    def _check_policy_acts(self, refusal: str) -> None:
        """Raise `ValueError` if `predict` does more than ask the policy. `refusal` says what then fails."""

    def _values(self, observations: Any) -> np.ndarray:
        """V(s) for a NumPy batch, in the env's reward units."""
        if not isinstance(self.policy, TabularPolicy):
            raise NotImplementedError(f"{type(self).__name__} learns no values.")
        return self.policy.state_values[self.policy.index(observations)]

    def _action_values(self, observations: Any, actions: np.ndarray) -> np.ndarray:
        """Q(s, a) for NumPy batches, in the env's units of action and reward."""
        raise NotImplementedError(f"{type(self).__name__} learns no action values.")

    # Using the result

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """The actions, among those that `action_masks` allows, and the state for the next call.

        A data frame is read by its columns' names, mask columns included, and answered in the log's labels.
        """
        if formats.is_table(observation, self.observation_space):
            answers = []
            for part, read in formats.decisions().read_frame(
                self, observation, None if self.history else TABLE_ROWS
            ):
                given = np.asarray(action_masks)[part] if np.ndim(action_masks) == 2 else action_masks
                allowed = read.masks if given is None else given
                actions, state = self.predict(read.observations, state, episode_start, deterministic, allowed)
                answers.append(actions)
            return formats.decisions().in_labels(self.schema, np.concatenate(answers)), state
        rows, single = self._rows(observation, state, episode_start, action_masks)
        rng = None if deterministic else self.policy.rng
        actions = self._in_chunks(lambda seen, part: self._act(seen, rng, part.get("masks")), rows)
        if history := self.history:
            rows["actions"] = actions
            state = (self._in_chunks(lambda seen, part: history.after(seen, part["actions"]), rows),)
        return actions[0] if single else actions, state  # a NumPy scalar hashes; a 0-d array would not

    def action_probabilities(
        self, observation: Any, action_masks: Any = None, *, state: Any = None, episode_start: Any = None
    ) -> np.ndarray:
        """π(·|s) over discrete actions."""
        self._check_policy_acts("has no action probabilities to give")
        rows, single = self._rows(observation, state, episode_start, action_masks)
        chances = self._in_chunks(lambda seen, part: self.policy.probabilities(seen, part.get("masks")), rows)
        return chances[0] if single else chances

    def values(
        self, observation: Any, actions: Any = None, *, state: Any = None, episode_start: Any = None
    ) -> np.ndarray:
        """The learned V(s), or Q(s, a) with `actions`, in the env's reward units.

        One observation may go with many actions, or one action with many observations.
        """
        rows, single = self._rows(observation, state, episode_start)
        if actions is not None and formats.is_table(observation, self.observation_space):
            actions = formats.decisions().from_labels(self.schema, actions)
        if actions is None:
            values = self._in_chunks(lambda seen, _: self._values(seen), rows)
        else:
            rows["actions"], one_action = self._actions(actions)
            counts = count_rows(rows["observations"]), len(rows["actions"])
            if counts[0] != counts[1] and 1 not in counts:
                raise ValueError(f"There are {counts[1]} actions for {counts[0]} observations.")
            rows = map_leaves(lambda leaf: np.broadcast_to(leaf, (max(counts), *leaf.shape[1:])), rows)
            values = self._in_chunks(
                lambda seen, part: self._action_values(seen, part["actions"].copy()), rows
            )
            single = single and one_action
        return values[0] if single else values

    def export(self, path: str | os.PathLike[str], action_masks: bool | None = None) -> None:
        """Write the deterministic policy, scaling included, as `.onnx` or as `torch.export`'s `.pt2`.

        It takes an input `action_masks` if asked to, or by default if the agent learned with masks.
        """
        self._check_policy_acts("has no policy to export")
        self._publish()
        graph: Any = Recurrent(self.policy, self.history) if self.history else self.policy
        learned = self.masked or self._last_masks is not None
        export_policy(graph, path, self.schema, learned if action_masks is None else action_masks)

    def stateless(self, dataset: Dataset) -> tuple[Self, Dataset]:
        """This agent as one with no `history`, and `dataset` with each row's history in its observation.

        That is how to ask about the rows of a log, where the actions taken were not the agent's.
        """
        if not self.history:
            return self, dataset
        view = copy.copy(self)
        view.history, view.observation_space, view.has_env = None, self.history.space, False
        view.dataset = self._as_seen(dataset)
        return view, view.dataset

    # Checking what is asked

    def _rows(self, observation: Any, state: Any, starts: Any, allowed: Any = None) -> tuple[Any, bool]:
        """A query's arrays by name, and whether it was for one observation."""
        if formats.is_table(observation, self.observation_space):
            ((_, read),) = formats.decisions().read_frame(self, observation)
            observation, allowed = read.observations, read.masks if allowed is None else allowed
        batch, single = as_batch(
            environments.arranged(observation, self.observation_space), self.observation_space
        )
        if "observation_space" in self.inferred_spaces:
            batch = nearest_known("observations", batch, self.observation_space)
        rows = {"observations": batch}
        if allowed is not None:
            rows["masks"] = masks.check(allowed, self.action_space, count_rows(batch))
        if self.history and state is not None:
            shape = count_rows(batch), *self.history.state_space.shape
            if len(state) != 1 or np.shape(state[0]) != shape:
                raise ValueError(
                    f"state must be what predict last returned for these {shape[0]} observations."
                )
            rows["state"] = np.asarray(state[0], self.history.state_space.dtype)
            if np.size(starts) not in (1, shape[0]):
                raise ValueError(f"episode_start has {np.size(starts)} flags for {shape[0]} observations.")
            rows["state"] = rows["state"] * ~np.asarray(starts, bool).reshape(-1, 1)
        self._publish()
        return rows, single

    def _actions(self, actions: Any) -> tuple[np.ndarray, bool]:
        space: Any = self.action_space
        single = np.shape(actions) == space.shape or np.ndim(actions) == 0
        batch = as_field("actions", np.asarray(actions)[None] if single else actions)
        if isinstance(space, spaces.Box) and "action_space" in self.inferred_spaces:
            space = spaces.Box(-np.inf, np.inf, space.shape, space.dtype.type)
        return conform("actions", batch, space), single

    def _in_chunks(self, function: Callable[[Any, Any], np.ndarray], rows: dict[str, Any]) -> np.ndarray:
        """Calls `function` with the observations as the policy sees them, and the rows that go with them."""

        def on(part: dict[str, Any]) -> np.ndarray:
            seen = part["observations"]
            return function(self.history.widen(seen, part.get("state")) if self.history else seen, part)

        # A table's Q is worked out whole for each call, and takes no more room for many rows.
        whole = "actions" in rows and isinstance(self.policy, TabularPolicy)
        return on(rows) if whole or count_rows(rows["observations"]) == 1 else in_chunks(on, rows)
