"""Gathers transitions from environments."""

from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from dualrl_plugins.core.checks import check_count
from dualrl_plugins.data.collect_many import run_many
from dualrl_plugins.data.conform import env_spaces
from dualrl_plugins.data.fields import Field, Fields, count_rows, take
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
    from tqdm import tqdm

    n_steps = check_count("n_steps", n_steps)
    if not (policy is None or hasattr(policy, "predict") or callable(policy)):
        raise ValueError(f"policy must be None, a model with `predict`, or a function, not {policy!r}.")
    with tqdm(total=n_steps, unit="step", disable=not progress_bar) as bar:
        if isinstance(env, gymnasium.Env):
            fields = _run_one(env, policy, n_steps, seed, deterministic, bar.update)
        else:
            fields = run_many(env, _batch_policy(env, policy, seed, deterministic), n_steps, seed, bar.update)
    fields["observation_space"], fields["action_space"] = env_spaces(env)
    return fields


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


def _batch_policy(env: Any, policy: Any, seed: int | None, deterministic: bool) -> Callable[[Field], Field]:
    action_space = env_spaces(env)[1]
    if policy is None:
        return _random_actions(action_space, env.num_envs, seed)
    if hasattr(policy, "predict"):
        return lambda observations: policy.predict(observations, deterministic=deterministic)[0]

    def one_by_one(observations: Field) -> Field:
        actions = allocate(action_space, env.num_envs)
        for index, observation in enumerate(_each(observations, env_spaces(env)[0])):
            actions[index] = _as_action(policy(observation), action_space)
        return actions

    return one_by_one


def _run_one(
    env: Any, policy: Any, n_steps: int, seed: int | None, deterministic: bool, report: Callable[[int], Any]
) -> Fields:
    """The inner loop stores as little as it can: each observation is the one that the last step led to."""
    arrivals, actions = allocate(env.observation_space, n_steps), allocate(env.action_space, n_steps)
    rewards, terminations, truncations = np.zeros(n_steps), np.zeros(n_steps, bool), np.zeros(n_steps, bool)
    observations, start_rows, costs = allocate(env.observation_space, n_steps + 1), [0], {}
    step = env.step
    observation = observations[0] = env.reset(seed=seed)[0]

    def decide(rows: range) -> Iterator[Any]:
        for row in rows:
            if hasattr(policy, "predict"):
                action = policy.predict(observation, deterministic=deterministic)[0]
            else:
                action = policy(observation)
            actions[row] = action = _as_action(action, env.action_space)
            yield action

    if policy is None:
        actions = _random_actions(env.action_space, n_steps, seed)()
    for first in range(0, n_steps, 1000):
        rows = range(first, min(first + 1000, n_steps))
        chosen = (
            decide(rows) if policy is not None else _each(take(actions, np.array(rows)), env.action_space)
        )
        for row, action in zip(rows, chosen, strict=True):
            observation, rewards[row], terminated, truncated, info = step(action)
            arrivals[row] = observation
            if "cost" in info:
                costs[row] = np.array(info["cost"], float)
            if terminated or truncated:
                terminations[row], truncations[row] = terminated, truncated
                observation = observations[row + 1] = env.reset()[0]
                start_rows.append(row + 1)
        report(len(rows))
    starts = take(observations, start_rows)
    observations[1:] = arrivals
    observations[start_rows] = starts
    return {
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
