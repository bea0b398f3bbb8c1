"""Checks that an objective learns, and keeps the rules that stacking and CUDA graphs rest on."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from dualrl_plugins.core import registry
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.interfaces.objective import Objective
from dualrl_plugins.solvers.stacking import StackedProblem
from dualrl_plugins.testing.faults import CheckError, during, require
from dualrl_plugins.testing.problems import GAMMA, sliders
from dualrl_plugins.testing.trials import Trial, accepted, check_repeats, check_slides_home, require_same

FEW_UPDATES = 6
READS = {"item", "tolist", "nonzero", "unique", "__bool__", "__float__", "__int__", "__index__"}


def check_objective(objective: str | type[Objective], *, timesteps: int = 200, **settings: Any) -> None:
    """Check an `Objective`, given by its registered name or its class, on each kind of action that it takes.

    It gets `timesteps` to learn an easy task from a decent log. `settings` go to its agent.
    """
    cls = registry.get("objective", objective) if isinstance(objective, str) else objective
    require(
        isinstance(cls, type) and issubclass(cls, Objective), f"Pass a subclass of Objective, not {cls!r}."
    )
    factory = registry.get("agent", "bc").hosting(cls)  # type: ignore[attr-defined]
    for trial in accepted(*([trial] for trial in _trials(factory, settings))):
        check_updates(trial)
        check_slides_home(trial.learned(timesteps), trial, "The losses must train self.actor.")


def check_updates(trial: Trial) -> None:
    """All but the learning itself."""
    _check_reads_nothing(trial)
    agent = check_repeats(trial, FEW_UPDATES, "batch.noise")
    loaded = trial.reloaded(agent)
    with during("Learning on after loading"):
        for each in (agent, loaded):
            each.learn(FEW_UPDATES, reset_num_timesteps=False)
    require_same(agent, loaded, "A loaded run goes on differently, in {}. Keep state in buffers.")
    _check_stacks(trial)


def _trials(factory: Any, settings: dict[str, Any]) -> Iterator[Trial]:
    small = {"gamma": GAMMA, "batch_size": 64, "learning_rate": 3e-3, "policy_kwargs": {"net_arch": [32, 32]}}
    for make_env in sliders():
        yield Trial(
            factory, "MlpPolicy", make_env, small | {"dataset": _log(make_env()), "device": "cpu"} | settings
        )


def _log(env: Any) -> Dataset:
    rng = np.random.default_rng(0)

    def unsteady(position: np.ndarray) -> Any:
        push = np.clip(rng.normal(-4 * position, 0.7), -2, 2)
        return int(np.clip(np.round(push[0] / 2), -1, 1)) + 1 if env.discrete else push.astype(np.float32)

    return Dataset.collect(env, unsteady, n_steps=500)


class _NoReads(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in READS or (name == "__getitem__" and getattr(args[1], "dtype", None) == torch.bool):
            raise CheckError(f"An update reads a tensor back, through {name}. Use torch.where, not a branch.")
        return function(*args, **(kwargs or {}))


def _check_reads_nothing(trial: Trial) -> None:
    agent = trial.learned(1)
    problem = agent.learner.problem
    for _ in range(problem.objective.policy_interval + 1):
        problem.feed.get(problem.updates)  # drawing batches is the host's business
        with during("An update"), _NoReads():
            shapes = {tuple(loss.shape) for loss in problem.losses()}
            agent.solver.step(problem)
        require(shapes == {(1,)}, f"Each loss must have one number for each run, not the shapes {shapes}.")
    with during("metrics"):
        problem.metrics()


def _check_stacks(trial: Trial) -> None:
    """Runs that are stacked must learn what they learn alone."""
    alone, together = ([trial.learned(1, seed=seed) for seed in range(3)] for _ in range(2))
    with during("An update of three stacked runs"):
        stack = StackedProblem([agent.learner.problem for agent in together])
        for problem in (stack, *(agent.learner.problem for agent in alone)):
            for _ in range(FEW_UPDATES):
                problem.update(alone[0].solver)
        stack.hand_back()
    for pair in zip(alone, together, strict=True):
        one, other = (agent.learner.problem.optimiser.means for agent in pair)
        require(
            (one - other).norm() <= 2e-3 * one.norm(),
            "A stacked run learns something else than it does alone. Reduce over rows, never over runs.",
        )
