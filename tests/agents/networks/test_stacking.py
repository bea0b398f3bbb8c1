from functools import partial

import numpy as np
import pytest
import torch

from dualrl_agents import BC, ILQ, IQL, DualQ, DualV, ReBRAC, learn_together
from dualrl_plugins import Dataset, Losses, Objective
from dualrl_plugins.testing import CheckError, check_objective
from dualrl_plugins.testing.objectives import check_updates
from dualrl_plugins.testing.problems import Slider
from dualrl_plugins.testing.trials import Trial

SMALL = {"batch_size": 16, "learning_rate": 0.003, "policy_kwargs": {"net_arch": [8]}}


def log(discrete=False, seed=0):
    rows = Dataset.collect(Slider(discrete), n_steps=60, seed=seed)
    fields = rows.observations, rows.actions, rows.rewards, rows.next_observations, rows.terminations
    return Dataset(*fields, rows.truncations, costs=-rows.rewards, action_space=rows.action_space)


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        *((cls, {}) for cls in (IQL, ReBRAC, DualV, DualQ, ILQ)),
        (DualV, {"budget": 0.1, "extraction": "reverse_kl", "solver": "full_gradient"}),
        (DualV, {"tied": False}),
        (DualQ, {"tied": False, "divergence": "kl"}),
    ],
)
def test_updates_read_nothing_back_and_resume_and_stack(cls, settings, discrete):
    check_updates(
        Trial(cls, "MlpPolicy", partial(Slider, discrete), SMALL | settings | {"dataset": log(discrete)})
    )


def test_runs_with_their_own_seeds_data_and_settings_learn_together_what_they_learn_alone():
    def agents():
        own = [
            {"seed": 0},
            {"seed": 1, "expectile": 0.9, "target_rate": 0.5},
            {"seed": 0, "learning_rate": None},
        ]
        return [IQL("MlpPolicy", dataset=log(seed=n), **SMALL | settings) for n, settings in enumerate(own)]

    states = np.linspace(-1, 1, 9, dtype=np.float32)[:, None]
    for alone, stacked in zip(agents(), learn_together(agents(), 20), strict=True):
        alone.learn(20)
        assert stacked.num_timesteps == 20
        np.testing.assert_allclose(stacked.values(states), alone.values(states), rtol=1e-3, atol=1e-6)
        np.testing.assert_allclose(
            *(one.predict(states, deterministic=True)[0] for one in (alone, stacked)), atol=1e-4
        )


@pytest.mark.parametrize(
    ("other", "cause"),
    [({"n_critics": 2}, "n_critics"), ({"alpha": 1.0}, "alpha"), ({"solver": "orthogonal"}, "couple")],
)
def test_runs_that_cannot_share_a_batch_are_refused(other, cause):
    with pytest.raises(ValueError, match=cause):
        learn_together([DualV("MlpPolicy", dataset=log(), **SMALL | settings) for settings in ({}, other)], 1)


class Cloning(Objective):
    def weigh(self, fits):
        return fits.mean(-1)

    def losses(self, batch, **_):
        return Losses.of(auxiliary=-self.weigh(self.actor(batch.features).log_prob(batch.actions))), {}


@pytest.mark.parametrize(
    ("weigh", "cause"),
    [
        (lambda self, fits: fits.mean(-1) * (2 if fits.mean() < 0 else 1), "reads a tensor"),
        (lambda self, fits: fits.mean(), "one number for each run"),
        (lambda self, fits: fits.mean(-1) / fits.detach().abs().sum(), "stacked run"),
        (lambda self, fits: (fits * torch.rand_like(fits)).mean(-1), "one seed"),
        (lambda self, fits: -fits.mean(-1), "does not learn"),
    ],
)
def test_the_check_names_an_objectives_fault(weigh, cause):
    with pytest.raises(CheckError, match=cause):
        check_objective(type("Faulty", (Cloning,), {"weigh": weigh}), timesteps=30)


def test_cloning_passes_the_check_and_refuses_what_it_would_ignore():
    check_objective("bc", timesteps=100)
    for settings, cause in [({"solver": "orthogonal"}, "no effect"), ({"budget": 1}, "no rewards")]:
        with pytest.raises(ValueError, match=cause):
            BC("MlpPolicy", dataset=log(), **settings)
    with pytest.raises(ValueError, match="copy itself"):
        BC("MlpPolicy", Slider()).learn(1)


def test_runs_too_large_to_gain_from_a_stack_take_turns_and_match_to_the_bit():
    def agents():
        return [IQL("MlpPolicy", dataset=log(), seed=seed) for seed in range(2)]

    for alone, together in zip(agents(), learn_together(agents(), 3), strict=True):
        assert torch.equal(*(one.learner.problem.optimiser.flat for one in (alone.learn(3), together)))
        assert together.num_timesteps == 3
