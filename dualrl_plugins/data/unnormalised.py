"""What a Stable-Baselines3 VecEnv would have shown without its VecNormalize."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any


class _Tap:
    """Lies under the normaliser, and keeps a copy of what passes."""

    def __init__(self, venv: Any) -> None:
        self.venv = venv

    def __getattr__(self, name: str) -> Any:
        return getattr(self.venv, name)

    def reset(self) -> Any:
        self.last = self.venv.reset()
        return copy.deepcopy(self.last)

    def step_wait(self) -> Any:
        *arrays, infos = self.venv.step_wait()
        self.last = *copy.deepcopy(arrays), [dict(info) for info in infos]
        return *arrays, infos


@contextmanager
def unnormalised(env: Any) -> Iterator[Any]:
    """A twin whose `reset` and `step_wait` repeat the last call on `env`, raw. None with no normaliser."""
    from stable_baselines3.common.vec_env import unwrap_vec_normalize

    normaliser: Any = unwrap_vec_normalize(env)
    if normaliser is None:
        yield None
        return

    def twin_of(layer: Any) -> Any:
        if layer is normaliser:
            return SimpleNamespace(reset=lambda: tap.last, step_wait=lambda: tap.last)
        if layer.observation_space == layer.venv.observation_space:
            return twin_of(layer.venv)
        twin = object.__new__(type(layer))
        vars(twin).update(vars(layer), venv=twin_of(layer.venv))
        if "stacked_obs" in vars(layer):
            twin.stacked_obs = copy.deepcopy(layer.stacked_obs)
        return twin

    tap = normaliser.venv = _Tap(normaliser.venv)
    try:
        yield twin_of(env)
    finally:
        normaliser.venv = tap.venv
