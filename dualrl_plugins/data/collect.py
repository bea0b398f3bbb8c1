"""Gathers transitions from environments."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from dualrl_plugins.core.checks import check_count
from dualrl_plugins.data import masks
from dualrl_plugins.data.collect_many import Decide, mask_reader, run_many
from dualrl_plugins.data.conform import env_spaces, unreliable_spaces
from dualrl_plugins.data.fields import DataWarning, Field, Fields, count_rows, take
from dualrl_plugins.data.rows import allocate, as_rows
from dualrl_plugins.tabular.outcomes import Outcomes

N_STARTS = 10_000


def sample_uniformly(env: Any, n_steps: int, seed: int | None) -> Fields:
    from dualrl_plugins.tabular.mdp import TabularMDP  # SciPy is slow to import

    n_steps, rng = check_count("n_steps", n_steps), np.random.default_rng(seed)
    mdp = TabularMDP.from_env(env)
    pairs = rng.integers(mdp.n_states * mdp.n_actions, size=n_steps)
    next_states, rewards, terminations = Outcomes.from_env(env, mdp).sample(pairs, rng)
    return {
        "observations": pairs // mdp.n_actions,
        "actions": pairs % mdp.n_actions,
        "rewards": rewards,
        "next_observations": next_states,
        "terminations": terminations,
        "initial_observations": rng.choice(mdp.n_states, N_STARTS, p=mdp.initial),
        "observation_space": spaces.Discrete(mdp.n_states),
        "action_space": spaces.Discrete(mdp.n_actions),
    }


def roll_out(
    env: Any, policy: Any, n_steps: int, seed: int | None, deterministic: bool, progress_bar: bool
) -> Fields:
    from dualrl_plugins.core.progress import ProgressBar

    n_steps = check_count("n_steps", n_steps)
    if not (policy is None or hasattr(policy, "predict") or callable(policy)):
        raise ValueError(f"policy must be None, a model with `predict`, or a function, not {policy!r}.")
    observation_space, action_space = env_spaces(env)
    rng = np.random.default_rng(None if seed is None else seed + 1)
    with ProgressBar(total=n_steps, unit="step", disable=not progress_bar) as bar:
        if isinstance(env, gymnasium.Env):
            decide = _decider(policy, env, rng, seed, deterministic, None)
            fields = _run_one(env, decide, policy is None, n_steps, seed, bar.update)
        else:
            decide = _decider(policy, env, rng, seed, deterministic, env.num_envs)
            fields = run_many(env, decide, n_steps, seed, bar.update)
    if (
        "action_masks" in fields
        and not masks.allow(action_space, fields["action_masks"], fields["actions"]).all()
    ):
        message = "The policy took actions that the env's action_masks() forbids, so the data keeps no masks."
        warnings.warn(message, DataWarning, stacklevel=3)
        fields |= dict.fromkeys(masks.MASKS)
    fields["inferred_spaces"] = unreliable_spaces(env)
    return fields | {"observation_space": observation_space, "action_space": action_space}


def _random_actions(space: spaces.Space, count: int, seed: int | None) -> Callable[..., Field]:
    """A function that draws `count` actions at once."""
    batched = batch_space(space, count)
    batched.seed(None if seed is None else seed + 1)  # with the env's own seed, actions would mirror its luck
    return lambda *_: as_rows(batched.sample())


def _as_action(choice: Any, space: spaces.Space) -> Any:
    """A policy's choice as the env expects it. Continuous ones are clipped, as Stable-Baselines3 does."""
    if isinstance(space, spaces.Box):
        return np.asarray(choice, space.dtype).reshape(space.shape).clip(space.low, space.high)
    return np.asarray(choice).item() if isinstance(space, spaces.Discrete) else choice


def _decider(
    policy: Any, env: Any, rng: np.random.Generator, seed: int | None, deterministic: bool, n_envs: int | None
) -> Decide:
    """`policy` for one env's observation or, with `n_envs`, for a batch. A model's state is carried along."""
    observation_space, space = env_spaces(env)
    state = None

    def by_model(observations: Any, starts: np.ndarray, allowed: Any) -> Any:
        nonlocal state
        extras = {"state": state, "episode_start": starts} if state is not None else {}
        if allowed is not None and masked:
            extras["action_masks"] = allowed
        actions, state = policy.predict(observations, deterministic=deterministic, **extras)
        return actions

    def by_function(observations: Any, *_: Any) -> Any:
        if n_envs is None:
            return policy(observations)
        actions = allocate(space, n_envs)
        for index, observation in enumerate(_each(observations, observation_space)):
            actions[index] = _as_action(policy(observation), space)
        return actions

    def at_random(_: Any, __: Any, allowed: Any) -> Any:
        if allowed is None:
            return uniform()
        return masks.draw(space, np.atleast_2d(allowed), rng)[slice(None) if n_envs else 0]

    if policy is None:
        uniform = _random_actions(space, n_envs or 1, seed)
        return at_random
    if not hasattr(policy, "predict"):
        return by_function
    masked = masks.takes_masks(policy)
    return by_model


def _run_one(
    env: Any, decide: Decide, blind: bool, n_steps: int, seed: int | None, report: Callable[[int], Any]
) -> Fields:
    """The inner loop stores as little as it can: each observation is the one that the last step led to."""
    arrivals, actions = allocate(env.observation_space, n_steps), allocate(env.action_space, n_steps)
    rewards, terminations, truncations = np.zeros(n_steps), np.zeros(n_steps, bool), np.zeros(n_steps, bool)
    observations, start_rows, costs = allocate(env.observation_space, n_steps + 1), [0], {}
    step, read_masks, kept = env.step, mask_reader(env), {}
    observation = observations[0] = env.reset(seed=seed)[0]
    if read_masks:
        kept = {name: np.ones((n_steps, read_masks().size), bool) for name in masks.MASKS}

    def decided(rows: range) -> Iterator[Any]:
        for row in rows:
            allowed = None
            if read_masks:
                allowed = kept["action_masks"][row] = read_masks()[0]
            choice = decide(observation, np.array([start_rows[-1] == row]), allowed)
            actions[row] = action = _as_action(choice, env.action_space)
            yield action

    if in_advance := blind and not read_masks:
        actions = _random_actions(env.action_space, n_steps, seed)()
    for first in range(0, n_steps, 1000):
        rows = range(first, min(first + 1000, n_steps))
        chosen = _each(take(actions, np.array(rows)), env.action_space) if in_advance else decided(rows)
        for row, action in zip(rows, chosen, strict=True):
            observation, rewards[row], terminated, truncated, info = step(action)
            arrivals[row] = observation
            if "cost" in info:
                costs[row] = np.array(info["cost"], float)
            if read_masks and not terminated:
                allowed = read_masks()[0]
                kept["next_action_masks"][row] = allowed if allowed.any() else True
            if terminated or truncated:
                terminations[row], truncations[row] = terminated, truncated
                observation = observations[row + 1] = env.reset()[0]
                start_rows.append(row + 1)
        report(len(rows))
    starts = take(observations, start_rows)
    observations[1:] = arrivals
    observations[start_rows] = starts
    return kept | {
        "observations": take(observations, slice(n_steps)),
        "actions": actions,
        "rewards": rewards,
        "next_observations": arrivals,
        "terminations": terminations,
        "truncations": truncations,
        "costs": _cost_rows(costs, n_steps),
        "initial_observations": starts,
    }


def _each(field: Field, space: spaces.Space) -> Any:
    """The rows of `field`, each as an element of `space`."""
    if isinstance(space, spaces.Dict):
        return [take(field, row) for row in range(count_rows(field))]
    if isinstance(space, spaces.Tuple):
        return map(tuple, field.tolist())
    return field.tolist() if isinstance(space, spaces.Discrete) else field


def _cost_rows(costs: dict[int, np.ndarray], n_steps: int) -> np.ndarray | None:
    """The costs as an array. A step that reported none cost nothing."""
    if not costs:
        return None
    rows = np.zeros((n_steps, *next(iter(costs.values())).shape))
    for index, cost in costs.items():
        rows[index] = cost
    return rows
