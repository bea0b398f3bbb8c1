"""Gymnasium environments in the `dualrl/` namespace. Importing this package registers them."""

import gymnasium

from dualrl_plugins.core.hookspecs import hookimpl

_TABULAR = {
    "dualrl/DiscreteMountainCar-v0": ("mountain_car:DiscreteMountainCar", 200),
    "dualrl/NChain-v0": ("chains:NChain", 1000),
    "dualrl/RiverSwim-v0": ("chains:RiverSwim", 1000),
}


@hookimpl
def dualrl_envs() -> None:
    for env_id, (path, limit) in _TABULAR.items():
        _register(env_id, path, limit, vector_entry_point=f"{__name__}.{path}Vector")
    _register("dualrl/InvertedPendulumSwingUp-v0", "swing_up:InvertedPendulumSwingUp", 200)


def _register(env_id: str, path: str, limit: int, vector_entry_point: str | None = None) -> None:
    if env_id not in gymnasium.registry:
        gymnasium.register(
            env_id, f"{__name__}.{path}", max_episode_steps=limit, vector_entry_point=vector_entry_point
        )


dualrl_envs()
