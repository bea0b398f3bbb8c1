"""The built-in parts pass the plugin checks, and planted mistakes fail them for the right reason."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import DQN

from dualrl_agents import Agent
from dualrl_plugins import (
    Dirichlet,
    Divergence,
    DualSolver,
    Dyna,
    Ensemble,
    Model,
    PolicyIteration,
    Simulator,
    Step,
    available,
    get,
    testing,
)
from dualrl_plugins.testing import CheckError, check_agent, check_divergence, check_model, check_solver

Chi2 = get("divergence", "chi2")
BUILT_IN = [(kind, name) for kind in ("divergence", "model", "solver", "agent") for name in available(kind)]
SHORTCUTS = {  # HUCRL covers the networks of the other two
    "cdpo": {"env": "FrozenLake-v1"},
    "psrl": {"env": "FrozenLake-v1"},
    "hucrl": {"model": Ensemble(2, [8]), "timesteps": 50},
    "ensemble": {"timesteps": 1},
}


def planted(base, **changes):
    return type(f"Faulty{base.__name__}", (base,), changes)


def each_fault(*faults):
    return pytest.mark.parametrize(("cause", "changes"), faults, ids=[cause for cause, _ in faults])


@pytest.mark.parametrize(("kind", "name"), BUILT_IN)
def test_built_in_parts_pass(kind, name):
    getattr(testing, f"check_{kind}")(name, **SHORTCUTS.get(name, {}))


def test_an_algorithm_of_stable_baselines3_passes():
    check_agent(DQN, "CartPole-v1")


@given(st.floats(0.2, 0.9) | st.floats(1.1, 3))
def test_power_divergences_pass(order):
    class Power(Divergence):
        upper_bound = 1 / (1 - order) if order < 1 else math.inf

        def f(self, x):
            return (x**order - order * (x - 1) - 1) / (order * (order - 1))

        def ratio(self, y):
            return (1 + (order - 1) * y).clamp(min=0) ** (1 / (order - 1))

    check_divergence(Power())


@each_fault(
    ("not convex", {"f": lambda _, x: ((x - 1) ** 2).log1p()}),
    ("strictly convex", {"f": lambda _, x: torch.nn.functional.huber_loss(x, x * 0 + 1, reduction="none")}),
    (r"f\(1\) must be 0", {"f": lambda _, x: x**2}),
    (r"f'\(1\) must be 0", {"f": lambda _, x: torch.xlogy(x, x)}),
    (r"f\(0\) must be finite", {"f": lambda _, x: x - 1 - x.log()}),
    ("written in torch", {"f": lambda _, x: (x.detach() - 1) ** 2}),
    ("shape and dtype", {"f": lambda _, x: ((x - 1) ** 2).sum()}),
    ("elementwise", {"ratio": lambda _, y: y.softmax(-1)}),
    ("in place", {"ratio": lambda _, y: y.div_(2).add_(1).clamp_(min=0)}),
    ("not the inverse of f'", {"ratio": lambda _, y: (1 + y).clamp(min=0)}),
    ("Clamp it", {"ratio": lambda _, y: 1 + y / 2}),
    ("upper_bound must be the limit", {"upper_bound": 1.0}),
    ("conjugate is not f's", {"conjugate": lambda _, y: y + y**2 / 2}),
)
def test_faulty_divergences(cause, changes):
    with pytest.raises(CheckError, match=cause):
        check_divergence(planted(Chi2, **changes))


def test_a_missing_upper_bound_is_given():
    with pytest.raises(CheckError, match=r"0\.693147, not inf"):
        check_divergence(planted(get("divergence", "js"), upper_bound=math.inf))


@pytest.mark.parametrize(
    ("check", "part", "cause"),
    [
        (check_divergence, Dirichlet, "subclass of Divergence"),
        (check_solver, Chi2(), "subclass of DualSolver or Planner"),
        (check_model, Model, "abstract"),
        (check_agent, 3, "class or its registered name"),
    ],
)
def test_the_wrong_kind_of_part(check, part, cause):
    with pytest.raises(CheckError, match=cause):
        check(part)


def forgetful(self, rows):
    self.setup()
    Dirichlet.observe(self, rows)


def refusing(self):
    raise ValueError("Only images will do.")


def shifted(self, optimistic):
    batch = Dirichlet.reference(self, False)
    return replace(batch, rewards=batch.rewards - optimistic)


@each_fault(
    ("adds to the data", {"observe": forgetful}),
    ("start probabilities", {"observe_starts": lambda *_: None}),
    ("must return a TabularMDP", {"reference": lambda *_, **__: np.zeros(3)}),
    ("must be steady", {"reference": lambda self, optimistic: self.sample(1, self.context.rng)}),
    ("promises less", {"reference": shifted}),
    ("gave 3 MDPs, not 2", {"sample": lambda self, _, rng: Dirichlet.sample(self, 3, rng)}),
    ("only from the rng", {"sample": lambda self, n, _: Dirichlet.sample(self, n, np.random.default_rng())}),
    ("whatever the rng", {"sample": lambda self, n, _: Dirichlet.sample(self, n, np.random.default_rng(0))}),
    ("state_dict must hold", {"state_dict": lambda self: self.setup() or Dirichlet.state_dict(self)}),
    ("Only images will do", {"setup": refusing}),
)
def test_faulty_tabular_models(cause, changes):
    with pytest.raises(CheckError, match=cause):
        check_model(planted(Dirichlet, **changes))


@pytest.mark.parametrize(
    ("cause", "step"),
    [
        ("must return a Step", lambda s, a, zeros: (s, zeros, zeros)),
        (r"Step.rewards .* shape \(200,\)", lambda s, a, zeros: Step(s, s, zeros)),
        ("misses the next_observations", lambda s, a, zeros: Step(a / 4, zeros, zeros)),
        ("misses the terminations", lambda s, a, zeros: Step(s + a / 4, zeros, zeros + 0.2)),
        ("misses the rewards", lambda s, a, zeros: Step(s + a / 4, zeros, zeros)),
    ],
)
def test_faulty_simulators(cause, step):
    simulator = planted(Simulator, step=lambda _, s, a, generator: step(s, a, torch.zeros(len(s))))()
    with pytest.raises(CheckError, match=cause):
        check_model(planted(Model, reference=lambda *_, **__: simulator, sample=lambda *_: simulator))


def descending(weigh):
    return lambda _, problem: problem.descend(weigh(*problem.losses()))


@each_fault(
    ("of the best return", {"step": descending(lambda current, _, auxiliary: auxiliary - current)}),
    ("losses.auxiliary", {"step": descending(lambda current, _, auxiliary: current + 0 * auxiliary)}),
    ("follows_flow is True", {"step": descending(lambda now, _, rest: now + rest), "follows_flow": True}),
    ("one seed differ", {"step": descending(lambda now, _, rest: now + random.random() * rest)}),
    ("raised TypeError", {"step": lambda _, problem: problem.descend()}),
)
def test_faulty_dual_solvers(cause, changes):
    with pytest.raises(CheckError, match=cause):
        check_solver(planted(DualSolver, **changes))


def reckless(base):
    return lambda self, samples, reference, eta: base.conservative_update(self, samples, reference, 1.0)


def counting(self, dynamics):
    PolicyIteration.referential_update(self, dynamics)
    self.calls = getattr(self, "calls", 0) + 1
    self.context.policy.table[-1] = np.eye(4)[self.calls % 4]


@pytest.mark.parametrize(
    ("cause", "base", "changes"),
    [
        ("best policy into policy.table", PolicyIteration, {"referential_update": lambda *_: None}),
        ("does not improve", PolicyIteration, {"conservative_update": lambda *_: None}),
        ("past eta", PolicyIteration, {"conservative_update": reckless(PolicyIteration)}),
        (
            "probability",
            PolicyIteration,
            {"conservative_update": lambda self, *_: self.context.policy.table.fill(1)},
        ),
        ("state_dict", PolicyIteration, {"referential_update": counting}),
        ("does not learn", Dyna, {"referential_update": lambda *_: None}),
        ("as it was", Dyna, {"conservative_update": lambda *_: None}),
        ("past eta", Dyna, {"conservative_update": reckless(Dyna)}),
        ("state_dict", Dyna, {"load_state_dict": lambda *_: None}),
    ],
)
def test_faulty_planners(cause, base, changes):
    with pytest.raises(CheckError, match=cause):
        check_solver(planted(base, **changes))


class Drifter(Agent):
    def _setup_model(self):
        self.total = np.zeros(1)

    def _train(self):
        self.total += self.rng.random()

    def _state(self):
        return {"total": self.total}

    def _restore(self, state):
        self.total = state["total"]


def test_an_agent_that_only_keeps_its_contract_passes():
    check_agent(Drifter)


@each_fault(
    ("must return the agent", {"learn": lambda *args, **kwargs: Agent.learn(*args, **kwargs) and None}),
    ("never calls its callback", {"learn": lambda self, steps, callback=None: Agent.learn(self, steps)}),
    ("one seed differ in `total`", {"_train": lambda self: self.total.fill(random.random())}),
    ("NaN in `total`", {"_train": lambda self: self.total.fill(math.nan)}),
    ("loading changes `total`", {"_restore": lambda *_: None}),
    ("not in Discrete", {"predict": lambda *_, **__: (np.int64(7), None)}),
    ("gives a batch", {"predict": lambda *_, **__: (np.int64(0), None)}),
    ("different actions", {"predict": lambda self, observation, **_: Agent.predict(self, observation)}),
    ("raised NotImplementedError", {"_train": Agent._train}),
)
def test_faulty_agents(cause, changes):
    with pytest.raises(CheckError, match=cause):
        check_agent(planted(Drifter, **changes))
