"""Gathers transitions from Gymnasium vector envs and Stable-Baselines3 VecEnvs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import numpy as np
from gymnasium import Env, spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from dualrl_plugins.core.environments import reported_costs
from dualrl_plugins.data.conform import env_spaces
from dualrl_plugins.data.fields import Field, Fields, map_leaves, take
from dualrl_plugins.data.rows import as_rows, from_rows, unweave
from dualrl_plugins.data.unnormalised import unnormalised

# From observations, which of them start an episode, and masks or None, to actions.
type Decide = Callable[[Field, np.ndarray, Any], Field]


def mask_reader(env: Any) -> Callable[[], np.ndarray] | None:
    """A function that gives each env's `action_masks()` as a row, if the envs have that method."""
    read: Callable[[], Any]
    if not isinstance(env_spaces(env)[1], spaces.Discrete | spaces.MultiDiscrete):
        return None
    if isinstance(env, Env):
        if not env.has_wrapper_attr("action_masks"):
            return None
        read = env.get_wrapper_attr("action_masks")
    elif not isinstance(env, VectorEnv):
        if not env.has_attr("action_masks"):
            return None
        read = partial(env.env_method, "action_masks")
    elif hasattr(base := cast(Any, env.unwrapped), "action_masks"):
        read = base.action_masks
    elif hasattr(base, "call") and base.call("has_wrapper_attr", "action_masks")[0]:
        read = partial(base.call, "action_masks")
    else:
        return None
    count = 1 if isinstance(env, Env) else env.num_envs
    return lambda: np.array(read(), bool).reshape(count, -1)


def _copy(batch: Any) -> Field:
    return map_leaves(np.array, as_rows(batch))


def _put(field: Field, row: np.intp, element: Any) -> None:
    map_leaves(lambda array, value: array.__setitem__(row, value), field, element)


class GymnasiumStepper:
    """`step` gives the fields of one step of every env. `observations` are those to act on next."""

    def __init__(self, env: VectorEnv, seed: int | None) -> None:
        self.env, self.mode = env, AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self.observations = self.shown = _copy(env.reset(seed=seed)[0])
        self.resetting = np.zeros(env.num_envs, bool)  # these envs' next step is no transition

    def step(self, actions: Field) -> Fields:
        arrivals, rewards, terminated, truncated, infos = self.env.step(
            from_rows(actions, self.env.single_action_space)
        )
        self.observations, arrivals, ended = _copy(arrivals), _copy(arrivals), terminated | truncated
        costs = infos.get("cost")
        if self.mode == AutoresetMode.NEXT_STEP:
            self.resetting = ended
        elif self.mode == AutoresetMode.SAME_STEP:
            for index in np.flatnonzero(ended):
                _put(arrivals, index, infos["final_obs"][index])
            if "cost" in infos.get("final_info", {}):
                final_costs = infos["final_info"]["cost"]
                costs = final_costs if costs is None else np.where(ended, final_costs.T, costs.T).T
        elif ended.any():
            self.observations = _copy(self.env.reset(options={"reset_mask": ended})[0])
        self.shown = self.observations
        return _step_fields(arrivals, rewards, terminated, truncated, costs)


class BaselinesStepper:
    """Under VecNormalize the policy is `shown` normalised observations, and the data keeps the `raw` ones."""

    def __init__(self, env: Any, raw: Any, seed: int | None) -> None:
        self.env, self.raw, self.resetting = env, raw, np.zeros(env.num_envs, bool)
        env.seed(seed)
        self.shown = as_rows(env.reset())
        self.observations = _copy(raw.reset() if raw else self.shown)

    def step(self, actions: Field) -> Fields:
        outcome = self.env.step(actions)
        observations, rewards, ended, infos = self.raw.step_wait() if self.raw else outcome
        self.shown, self.observations = as_rows(outcome[0]), _copy(observations)
        arrivals, truncated = _copy(observations), np.zeros(len(infos), bool)
        for index in np.flatnonzero(ended):
            truncated[index] = infos[index].get("TimeLimit.truncated", False)
            _put(arrivals, index, infos[index]["terminal_observation"])
        return _step_fields(arrivals, rewards, ended & ~truncated, truncated, reported_costs(outcome[3]))


@contextmanager
def _stepping(env: Any, seed: int | None) -> Iterator[GymnasiumStepper | BaselinesStepper]:
    if not isinstance(env, VectorEnv):
        with unnormalised(env) as raw:
            yield BaselinesStepper(env, raw, seed)
        return
    # Gymnasium gives each array of infos the type of its first value, so a cost of 0 would cut a later 0.5.
    base: Any = env.unwrapped
    merge = base._add_info
    base._add_info = lambda infos, info, index: merge(
        infos, info | {"cost": np.asarray(info["cost"], float)} if "cost" in info else info, index
    )
    try:
        yield GymnasiumStepper(env, seed)
    finally:
        del base._add_info


def _step_fields(arrivals: Field, rewards: Any, terminated: Any, truncated: Any, costs: Any) -> Fields:
    return {
        "next_observations": arrivals,
        "rewards": np.array(rewards),
        "terminations": np.array(terminated),
        "truncations": np.array(truncated),
        "costs": None if costs is None else np.array(costs, float),
    }


def run_many(
    env: Any, decide: Decide, n_steps: int, seed: int | None, report: Callable[[int], Any]
) -> Fields:
    """Exactly `n_steps` transitions, env after env."""
    steps, usable, left, starts = [], [], n_steps, np.ones(env.num_envs, bool)
    with _stepping(env, seed) as stepper:
        read_masks = mask_reader(env)
        while left:
            real = ~stepper.resetting
            usable.append(real & (real.cumsum() <= left))
            step = {"observations": stepper.observations}
            if read_masks:  # an env that is about to reset ignores its action, and may allow none
                step["action_masks"] = read_masks() | ~real[:, None]
            step["actions"] = decide(stepper.shown, starts, step.get("action_masks"))
            steps.append(step := step | stepper.step(step["actions"]))
            starts = step["terminations"] | step["truncations"] | ~real
            if read_masks:  # once an env has reset, the mask of its last state is gone
                step["next_action_masks"] = read_masks() | starts[:, None]
            taken = int(np.count_nonzero(usable[-1]))
            left -= taken
            report(taken)
    costs = [step.pop("costs") for step in steps]
    streams = map_leaves(lambda *arrays: np.stack(arrays), *steps)
    if known := [cost for cost in costs if cost is not None]:
        streams["costs"] = np.stack([np.zeros_like(known[0]) if cost is None else cost for cost in costs])
    fields = unweave(streams, np.arange(len(steps)), np.array(usable))
    is_start = np.append(True, (fields["terminations"] | fields["truncations"])[:-1])
    return fields | {"initial_observations": take(fields["observations"], is_start)}
