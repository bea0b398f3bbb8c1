"""Checks that a model learns known dynamics, and hands them out in the form that planners take."""

from typing import Any

import numpy as np
import torch

from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.interfaces.model import Model
from dualrl_plugins.interfaces.planner import Planner
from dualrl_plugins.interfaces.simulator import Simulator, Step
from dualrl_plugins.tabular.batch import MDPBatch
from dualrl_plugins.tabular.mdp import TabularMDP
from dualrl_plugins.testing.faults import during, instance_of, require
from dualrl_plugins.testing.problems import GAMMA, lake
from dualrl_plugins.testing.trials import Trial, accepted, offline_trials

N_DRAWS = 2
GOAL = 0.5  # off centre, so that even a linear model explains most of the slider's reward
TABLE_ERROR = 0.1  # in any probability or reward, with about 500 visits to each pair
UNEXPLAINED = 0.5  # the share of a target's variance that a simulator may miss


class Idle(Planner):
    """Leaves the policy alone, so that any fault is the model's."""

    def referential_update(self, dynamics: Any) -> None:
        pass

    def conservative_update(self, samples: Any, reference: Any, eta: float) -> None:
        pass


class IdleOnTables(Idle):
    tabular = True


def check_model(model: Any, *, timesteps: int = 100) -> None:
    """Check what a model predicts from a dataset and `timesteps` online, its draws, seeding and saving."""
    model = instance_of("model", model, Model)
    planner = IdleOnTables() if model.tabular else Idle()
    (trial,) = accepted(offline_trials("cdpo", model.tabular, GOAL, model=model, solver=planner, online=True))
    agent, twin = trial.learned(timesteps), trial.learned(timesteps)
    predict = _Tables() if model.tabular else _Simulators(trial)

    def reference(host: Any, optimistic: bool = False) -> Any:
        with during("reference"):
            return predict(host.model.reference(optimistic), "reference", 1)

    def draws(seed: int, count: int | None = N_DRAWS) -> Any:
        with during("sample"):
            return predict(agent.model.sample(count, np.random.default_rng(seed)), f"sample({count})", count)

    fitted = reference(agent)
    predict.check_accuracy(fitted, "reference")
    require(_same(fitted, reference(agent)), "reference must be steady, but two calls differ.")
    require(
        _same(fitted, reference(twin)),
        "Two runs with one seed fit different models. Draw only from context.rng and context.generator.",
    )
    require(
        predict.worth(reference(agent, optimistic=True)) >= predict.worth(fitted) - 1e-6,
        "reference(optimistic=True) promises less than the least-squares fit does.",
    )
    require(_same(draws(0), draws(0)), "sample must draw only from the rng that it is given.")
    require(
        not all(_same(draws(0, 1), draws(seed, 1)) for seed in range(1, 9)),
        "sample gives the same model whatever the rng. It must draw from the posterior.",
    )
    predict.check_accuracy(draws(0, None), "sample")
    loaded = trial.reloaded(agent)
    if model.tabular:  # a table may leave its sums to `fit`, whereas a network would learn on
        with during("After loading, fit"):
            loaded.model.fit()
    require(
        _same(fitted, reference(loaded)),
        "The model differs after saving and loading. state_dict must hold all that it has learned.",
    )


def _same(first: dict[str, np.ndarray], second: dict[str, np.ndarray]) -> bool:
    return all(np.allclose(first[name], second[name], rtol=1e-6, atol=1e-9) for name in first)


class _Tables:
    """Turns tabular dynamics into arrays, and judges them by the lake's own."""

    def __init__(self) -> None:
        self._mdp = TabularMDP.from_env(lake())
        self._truth = self(self._mdp, "The lake", 1)

    def __call__(self, dynamics: Any, source: str, count: int | None) -> dict[str, np.ndarray]:
        batch, shape = MDPBatch.of(dynamics), self._mdp.rewards.shape
        require(count in (None, len(batch)), f"{source} gave {len(batch)} MDPs, not {count}.")
        require(
            batch.rewards.shape[1:] == shape, f"{source} must have the policy's (S, A), which is {shape}."
        )
        return {
            "transitions": batch.transitions(),
            "rewards": batch.rewards.copy(),
            "start probabilities": batch.initial.copy(),
            "values": batch.evaluate(np.full(shape, 1 / shape[1]), GAMMA),
        }

    def worth(self, predicted: dict[str, np.ndarray]) -> float:
        return predicted["values"].mean()

    def check_accuracy(self, predicted: dict[str, np.ndarray], source: str) -> None:
        for name in ("transitions", "rewards", "start probabilities"):
            error = np.abs(predicted[name] - self._truth[name]).max()
            require(
                error < (TABLE_ERROR if source == "reference" else 2 * TABLE_ERROR),
                f"{source} has {name} that are off by {error:.2f}, with plenty of data. Each call of observe "
                "and observe_starts adds to the data, and a terminating step leads to no next state.",
            )


class _Simulators:
    """Steps simulators on fresh transitions, and judges them by what happened in those."""

    def __init__(self, trial: Trial) -> None:
        self._data: Any = Dataset.collect(trial.make_env(), n_steps=200, seed=1)

    def __call__(self, dynamics: Any, source: str, count: int | None) -> dict[str, np.ndarray]:
        require(
            isinstance(dynamics, Simulator),
            f"{source} must return a Simulator, not {dynamics!r}. A model of tables sets tabular = True.",
        )
        copies = dynamics.n_models
        require(count in (None, copies), f"{source} gave a Simulator with n_models={copies}, not {count}.")
        observations, actions = (
            torch.tensor(np.concatenate([field] * copies))
            for field in (self._data.observations, self._data.actions)
        )
        predicted = {}
        for prefix, generator in (("", None), ("drawn ", torch.Generator().manual_seed(0))):
            step = dynamics.step(given := observations.clone(), actions, generator)
            require(torch.equal(given, observations), "Simulator.step changes its observations in place.")
            require(
                isinstance(step, Step), f"Simulator.step must return a Step, not a {type(step).__name__}."
            )
            shapes = (observations.shape, observations.shape[:1], observations.shape[:1])
            for name, value, shape in zip(step._fields, step, shapes, strict=False):
                require(
                    torch.is_tensor(value) and value.shape == shape and value.isfinite().all(),
                    f"Step.{name} must be a finite tensor of shape {tuple(shape)}, not {np.shape(value)}.",
                )
                predicted[prefix + name] = value.detach().double().unflatten(0, (copies, -1)).numpy()
        return predicted

    def worth(self, predicted: dict[str, np.ndarray]) -> float:
        return predicted["rewards"].mean()

    def check_accuracy(self, predicted: dict[str, np.ndarray], source: str) -> None:
        following, rewards = self._data.next_observations, self._data.rewards
        moves = following - self._data.observations
        for name, error, variance in (
            ("next_observations", predicted["next_observations"] - following, moves.var()),
            ("terminations", predicted["terminations"], 0.01),
            ("rewards", predicted["rewards"] - rewards, rewards.var()),
        ):
            require(
                np.mean(error**2) < UNEXPLAINED * variance,
                f"{source} misses the {name} of a simple env by {np.mean(error**2) ** 0.5:.2f} (root mean "
                "square). Predictions are in the env's units, and a time-out is no termination.",
            )
