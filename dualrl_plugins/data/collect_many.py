"""Gathers transitions from Gymnasium vector envs and Stable-Baselines3 VecEnvs."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from dualrl_plugins.core.environments import reported_costs
from dualrl_plugins.data.fields import Field, Fields, map_field, take
from dualrl_plugins.data.rows import as_rows, from_rows, unweave


def _copy(batch: Any) -> Field:
    return map_field(np.array, as_rows(batch))


def _put(field: Field, row: np.intp, element: Any) -> None:
    map_field(lambda array, value: array.__setitem__(row, value), field, element)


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
    """Under VecNormalize the policy is `shown` normalised observations, and the data keeps the env's own."""

    def __init__(self, env: Any, seed: int | None) -> None:
        from stable_baselines3.common.vec_env import unwrap_vec_normalize

        self.env, self.normaliser = env, unwrap_vec_normalize(env)
        self.resetting = np.zeros(env.num_envs, bool)
        env.seed(seed)
        self._observe(env.reset())

    def step(self, actions: Field) -> Fields:
        shown, rewards, ended, infos = self.env.step(actions)
        self._observe(shown)
        arrivals, truncated = _copy(self.observations), np.zeros(len(infos), bool)
        for index in np.flatnonzero(ended):
            final = infos[index]["terminal_observation"]
            truncated[index] = infos[index].get("TimeLimit.truncated", False)
            _put(arrivals, index, self.normaliser.unnormalize_obs(final) if self.normaliser else final)
        rewards = self.normaliser.get_original_reward() if self.normaliser else rewards
        return _step_fields(arrivals, rewards, ended & ~truncated, truncated, reported_costs(infos))

    def _observe(self, shown: Any) -> None:
        self.shown = as_rows(shown)
        self.observations = _copy(self.normaliser.get_original_obs() if self.normaliser else shown)


def _step_fields(arrivals: Field, rewards: Any, terminated: Any, truncated: Any, costs: Any) -> Fields:
    return {
        "next_observations": arrivals,
        "rewards": np.array(rewards),
        "terminations": np.array(terminated),
        "truncations": np.array(truncated),
        "costs": None if costs is None else np.array(costs, float),
    }


def run_many(
    env: Any, decide: Callable[[Field], Field], n_steps: int, seed: int | None, report: Callable[[int], Any]
) -> Fields:
    """Exactly `n_steps` transitions, env after env. `decide` maps a batch of observations to actions."""
    stepper = GymnasiumStepper(env, seed) if isinstance(env, VectorEnv) else BaselinesStepper(env, seed)
    steps, usable, left = [], [], n_steps
    while left:
        real = ~stepper.resetting
        usable.append(real & (real.cumsum() <= left))
        step = {"observations": stepper.observations, "actions": decide(stepper.shown)}
        steps.append(step | stepper.step(step["actions"]))
        taken = int(np.count_nonzero(usable[-1]))
        left -= taken
        report(taken)
    costs = [step.pop("costs") for step in steps]
    streams = map_field(lambda *arrays: np.stack(arrays), *steps)
    if known := [cost for cost in costs if cost is not None]:
        streams["costs"] = np.stack([np.zeros_like(known[0]) if cost is None else cost for cost in costs])
    fields = unweave(streams, np.arange(len(steps)), np.array(usable))
    is_start = np.append(True, (fields["terminations"] | fields["truncations"])[:-1])
    return fields | {"initial_observations": take(fields["observations"], is_start)}
