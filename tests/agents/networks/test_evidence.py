"""Where a log has no evidence, networks do what it did."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import TransformReward
from scipy.signal import lfilter

from dualrl_agents import ILQ, IQL, DualQ, DualV
from dualrl_plugins import Dataset
from dualrl_plugins.testing.problems import Slider

SMALL = {"batch_size": 64, "learning_rate": 0.01, "seed": 0, "policy_kwargs": {"net_arch": [16]}}
ROWS = 2000
STATES = np.random.default_rng(0).uniform(-1, 1, (ROWS, 2))
CHOICES, FORCES = (
    np.random.default_rng(1).integers(2, size=ROWS),
    np.random.default_rng(2).uniform(-1, 1, (ROWS, 1)),
)
BEST = STATES[:, 0] > 0


def bandit(actions, rewards, states=STATES, **more):
    return Dataset(states, actions, rewards, states, np.ones(ROWS, bool), **more)


def choices(agent, states=STATES):
    return agent.predict(states, deterministic=True)[0]


@pytest.mark.parametrize("cls", [DualV, DualQ])
def test_an_action_that_was_never_logged_is_not_chosen_though_every_logged_one_loses(cls):
    log = bandit(1 + CHOICES, -1.0 - (CHOICES != BEST), action_space=Discrete(3))
    found = choices(cls("MlpPolicy", dataset=log, **SMALL).learn(200))
    assert found.min() == 1 and (found == 1 + BEST).mean() > 0.9


@pytest.mark.parametrize("cls", [DualV, DualQ])
@pytest.mark.parametrize("noisy", [True, False], ids=["pure noise", "a large alpha"])
def test_with_nothing_to_go_by_the_policy_is_the_logs(cls, noisy):
    rng = np.random.default_rng(3)
    actions = rng.choice(3, ROWS, p=[0.7, 0.25, 0.05])
    log = bandit(actions, rng.normal(size=ROWS) if noisy else 1.0 * actions)
    agent = cls("MlpPolicy", dataset=log, **SMALL | {"learning_rate": None}, alpha="auto" if noisy else 1e4)
    np.testing.assert_allclose(
        agent.learn(400).action_probabilities(STATES).mean(0), [0.7, 0.25, 0.05], atol=0.05
    )


def test_a_numeric_alpha_is_the_tutorials():
    agent = DualV("MlpPolicy", dataset=bandit(CHOICES, 10.0 * CHOICES), alpha=5.0, **SMALL).learn(250)
    # π/μ = 1 + (r - 5)/2α.
    assert agent.action_probabilities(STATES)[:, 1].mean() == pytest.approx(0.75, abs=0.05)


@pytest.mark.parametrize("flaw", ["reading", "reward", "clock"])
def test_a_stray_value_or_a_clock_changes_nothing(flaw):
    states, rewards = STATES.copy(), 1.0 * (CHOICES == BEST)
    if flaw == "clock":
        states = np.column_stack([states, 1.7e12 + 20 * np.arange(ROWS)])
    else:
        (states if flaw == "reading" else rewards)[9] = -9999
    agent = DualV("MlpPolicy", dataset=bandit(CHOICES, rewards, states), **SMALL).learn(150)
    assert (choices(agent, states) == BEST).mean() > 0.93


def test_bounds_far_wider_than_the_log_change_nothing():
    rewards = -((FORCES[:, 0] - STATES[:, 0] / 2) ** 2)
    logs = (bandit(FORCES, rewards, action_space=Box(-bound, bound, (1,))) for bound in (1, 1e4))
    tight, wide = (choices(DualV("MlpPolicy", dataset=log, **SMALL).learn(60)) for log in logs)
    np.testing.assert_allclose(wide, tight, atol=0.05)


@pytest.mark.parametrize("cls", [DualV, DualQ, ILQ])
def test_padding_changes_no_setting(cls):
    plain, padded = (
        cls("MlpPolicy", dataset=bandit(FORCES, FORCES[:, 0], states))
        for states in (STATES, np.pad(STATES, [(0, 0), (0, 40)]))
    )
    assert plain.config == padded.config


@pytest.mark.parametrize("cls", [DualV, IQL])
def test_a_budget_binds_and_is_spent(cls):
    rewards = CHOICES + 4 * STATES[:, 1]
    log = bandit(CHOICES, rewards, costs=1.0 * CHOICES * (1 + BEST), initial_observations=STATES)
    settings = (
        {"return_range": 3.0, "inverse_temperature": 30.0, "target_rate": 0.2}
        if cls is IQL
        else {"alpha": 0.1}
    )
    agent = cls("MlpPolicy", dataset=log, budget=0.4, gamma=0.5, **SMALL, **settings).learn(700)
    taken = agent.action_probabilities(STATES)[:, 1]
    assert (taken * (1 + BEST)).mean() == pytest.approx(0.4, abs=0.13)
    assert taken[~BEST].mean() > 2 * taken[BEST].mean() and agent.shadow_prices[0] > 0


@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (DualV, {"target_rate": 0.5}),
        (DualV, {"reach": 1.0}),
        (DualV, {"alpha": 1.0, "alpha_share": 0.1}),
        (DualV, {"tied": False, "n_critics": 2}),
        (DualQ, {"tied": False, "extraction": "cloning"}),
        (DualQ, {"min_likeness": 0.5}),
        (ILQ, {"min_likeness": 0.5}),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(cls, settings):
    with pytest.raises(ValueError, match=f"{[*settings][-1]} has no effect"):
        cls("MlpPolicy", dataset=bandit(CHOICES, 1.0 * CHOICES), **settings)


def test_every_update_logs_its_objective_and_losses():
    for cls in (DualV, DualQ, ILQ, IQL):
        logged = cls("MlpPolicy", dataset=bandit(FORCES, FORCES[:, 0]), **SMALL).learn(3)._metrics()
        assert np.isfinite(
            [logged[f"train/{name}"] for name in ("objective", "critic_loss", "auxiliary_loss")]
        ).all()


def test_a_learned_activation_is_among_the_policys_parameters():
    layers = {"policy_kwargs": {"net_arch": [8], "activation_fn": torch.nn.PReLU}}
    agent = DualV("MlpPolicy", dataset=bandit(CHOICES, 1.0 * CHOICES), **SMALL | layers).learn(3)
    assert dict(agent.policy.named_parameters())["actor.net.activation.weight"].item() != 0.25


def test_rewards_beyond_the_logs_count_once_the_agent_is_online():
    env = TransformReward(Slider(), lambda reward: reward + 100)
    agent = DualQ(
        "MlpPolicy", env, dataset=Dataset.collect(Slider(), n_steps=50), learning_starts=1, **SMALL
    ).learn(1)
    agent.online = True
    batch, units = agent.learn(30).learner.batches.get(0), agent.learner.scales.units
    assert (batch.rewards * units.unit + (1 - batch.discounts) * units.zero).max() > 90


def test_a_later_log_beyond_a_narrowed_range_is_refused(tmp_path):
    narrow, wide = (bandit(FORCES * size, FORCES[:, 0], action_space=Box(-1, 1, (1,))) for size in (0.01, 1))
    DualV("MlpPolicy", dataset=narrow, **SMALL).learn(1).save(tmp_path / "model")
    with pytest.raises(ValueError, match="well beyond"):
        DualV.load(tmp_path / "model", dataset=wide).learn(1)


@pytest.mark.parametrize(("seen", "lasting"), [(True, 0.9), (False, 0.0), (False, 0.9)])
def test_backups_outlast_what_the_observations_miss(seen, lasting):
    mood = lfilter([np.sqrt(1 - lasting**2)], [1, -lasting], np.random.default_rng(4).normal(size=ROWS))
    states = np.column_stack([STATES[:, 0], mood * seen])
    ends = np.arange(ROWS) % 100 == 99
    log = Dataset(states, CHOICES, np.sin(3 * mood) * seen + mood, np.roll(states, -1, 0), 0 * ends, ends)
    steps = DualV("MlpPolicy", dataset=log).options.n_steps
    # The mood's correlation, 0.9^lag, is lost in its standard errors after 15 to 25 steps.
    costly = Dataset(states, CHOICES, log.rewards, log.next_observations, 0 * ends, ends, costs=1.0 * CHOICES)
    assert DualV("MlpPolicy", dataset=costly, budget=9).options.n_steps == 1
    assert steps == 1 if seen or not lasting else 10 < steps <= 30


def test_beyond_the_logs_states_the_policy_still_follows_its_critics_and_the_log():
    states = np.random.default_rng(5).normal(size=(ROWS, 2))
    far = 4 * states[:300]
    gaps = []
    for weight in (0.0, 0.25):
        log = bandit(CHOICES, 1.0 * ((np.abs(states[:, 0]) < 1) == CHOICES), states)
        agent = DualV("MlpPolicy", dataset=log, stray_weight=weight, **SMALL).learn(300)
        worth = np.column_stack([agent.values(far, action) for action in (0, 1)])
        gaps.append((worth.max(1) - (worth * agent.action_probabilities(far)).sum(1)).mean())
    assert gaps[1] < gaps[0]


def test_v_takes_steps_of_its_own_size():
    agent = DualV("MlpPolicy", dataset=bandit(CHOICES, 1.0 * CHOICES), value_pace=0.25, **SMALL)
    objective = agent.learner.objective
    biases = objective.value.net.bias_1, objective.critics.net.bias_1
    before = [bias.clone() for bias in biases]
    agent.learn(1)
    # Adam's first step is as long as its rate.
    moved = [(bias - old).abs().max().item() for bias, old in zip(biases, before, strict=True)]
    assert moved == pytest.approx([0.0025, 0.01], rel=0.01)


@pytest.mark.parametrize(("noise", "tied"), [(0.05, True), (0.5, False)])
def test_a_budget_frees_the_policy_only_where_the_log_explores(noise, tied):
    forces = STATES[:, :1] / 2 + noise * FORCES
    log = bandit(forces, forces[:, 0], costs=forces[:, 0] ** 2, initial_observations=STATES)
    assert DualV("MlpPolicy", dataset=log, budget=0.1).options.tied == tied
