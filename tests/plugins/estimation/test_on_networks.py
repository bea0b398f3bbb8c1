from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO

from dualrl_agents import IQL
from dualrl_plugins import Dataset, EstimatorSettings, estimate_gain, estimate_return
from dualrl_plugins.evaluation import descent
from dualrl_plugins.evaluation.critics import POLICY
from dualrl_plugins.evaluation.estimate import weigh
from dualrl_plugins.evaluation.findings import Findings
from dualrl_plugins.evaluation.fitted import Fitted
from dualrl_plugins.evaluation.interval import Bounds
from dualrl_plugins.evaluation.judgement import conclude
from dualrl_plugins.evaluation.own_episodes import find_own_episodes
from dualrl_plugins.evaluation.question import Question
from dualrl_plugins.evaluation.ratios import Flows
from dualrl_plugins.evaluation.rollouts import Course, Dynamics, Weights
from dualrl_plugins.evaluation.steps import Starts, Steps
from dualrl_plugins.evaluation.targets import Target
from dualrl_plugins.nn.mlp import MLP

GAMMA = 0.9
SMALL = EstimatorSettings(
    width=24,
    batch_size=96,
    max_updates=120,
    rounds=8,
    learning_rate=0.02,
    probe_updates=60,
    model_updates=60,
    rollout_steps=25,
)
QUICK = {"settings": SMALL}


def regulator_log(size, widest_action=1.5, **fields):
    """s' = s + a + noise, at a cost of s² + a², from s = 1."""
    rng = np.random.default_rng(0)
    states, actions = rng.uniform(-1.5, 1.5, (size, 1)), rng.uniform(-widest_action, widest_action, (size, 1))
    following = states + actions + 0.1 * rng.standard_normal((size, 1))
    rewards = -(states**2 + actions**2)
    return Dataset(states, actions, rewards, following, initial_observations=np.ones((100, 1)), **fields)


def regulator_return(gain):
    """The closed form for a = -gain·s."""
    return -(1 + gain**2) / (1 - GAMMA * (1 - gain) ** 2) * (1 + GAMMA * 0.01 / (1 - GAMMA))


def episodes(states, actions, rewards, **fields):
    """From arrays of shape (episodes, steps, ...). `states` has one step more."""
    ends = np.broadcast_to(np.arange(rewards.shape[1]) == rewards.shape[1] - 1, rewards.shape)
    arrays = states[:, :-1], actions, rewards, states[:, 1:]
    return Dataset(
        *(array.reshape(-1, *array.shape[2:]) for array in arrays), truncations=ends.ravel(), **fields
    )


def delayed_log(parts=(), count=100, **fields):
    """Action 1 costs 1 now, and pays 3 a step later. The log takes it half the time."""
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=(count, 20, *parts))
    taken = actions.reshape(count, 20, -1).mean(2)
    due = np.pad(taken, [(0, 0), (1, 0)])
    states = np.stack([due, rng.normal(size=due.shape)], 2)
    return episodes(states, actions, 3 * due[:, :-1] - taken + rng.normal(0, 0.3, taken.shape), **fields)


ALWAYS = (3 * GAMMA - 1) / (1 - GAMMA)


def always(action):
    return lambda observations: np.array([action] * len(observations))


@pytest.mark.parametrize("gain", [0.3, 1.0])
def test_a_regulator_matches_its_closed_form(gain):
    settings = replace(SMALL, model_room=100, range_slack=1)  # the critics alone, with nothing held back
    estimate = estimate_return(lambda s: -gain * s, regulator_log(4000), GAMMA, settings=settings)
    assert estimate.value == pytest.approx(regulator_return(gain), abs=0.5)
    assert estimate.low < regulator_return(gain) < estimate.high and estimate.coverage > 0.6


@pytest.mark.parametrize(
    ("parts", "action", "truth", "verdict"),
    [((), 1, ALWAYS, "better"), ((), 0, 0, "worse"), ((2,), [0, 1], ALWAYS / 2, "unclear")],
)
def test_a_delayed_reward_is_credited(parts, action, truth, verdict):
    gain = estimate_gain(always(action), delayed_log(parts), GAMMA, **QUICK)
    assert gain.baseline == pytest.approx(ALWAYS / 2, abs=0.7)
    assert gain.baseline + gain.value == pytest.approx(truth, abs=0.7)
    assert gain.verdict == verdict and gain.low < truth - ALWAYS / 2 < gain.high


def test_linear_ratios_are_the_occupancy_of_a_chain():
    """With one-hot features they are exact, so a matrix inverse checks them."""
    states, following = torch.tensor([0, 0, 1, 1, 1, 2]), torch.tensor([1, 2, 0, 2, 2, 2])
    chain = np.array([[0, 1 / 2, 1 / 2], [1 / 3, 0, 2 / 3], [0, 0, 1]])
    features = torch.tensor([[1.0, 0, 0], [1, 1, 0], [1, 0, 1]]).__getitem__
    settings, shares = EstimatorSettings(ratio_ridge=1e-9), [torch.full((6,), 1 / 6)]
    flows = Flows(features, states, [following], torch.full((6,), GAMMA), shares, settings)
    weights, _ = flows.solve(0, flows.total(states[:1], torch.ones(1)))
    assert np.bincount(states, weights) == pytest.approx(
        np.linalg.inv(np.eye(3) - GAMMA * chain)[0], abs=1e-3
    )


@pytest.mark.parametrize("stated", [{}, {"action_space": spaces.Box(-1.5, 1.5)}])
def test_actions_that_the_log_never_took_are_not_vouched_for(stated):
    data = regulator_log(1000, widest_action=0.2, **stated)
    estimate = estimate_return(lambda s: -s, data, GAMMA, reward_range=(-5, 0), **QUICK)
    assert (estimate.low, estimate.high, estimate.coverage) == pytest.approx((-50, 0, 0))


def test_a_policy_that_reads_masks_gets_them_and_one_that_breaks_them_has_left_the_data():
    masks = np.ones((2000, 3), bool)
    masks[:, 2] = False
    data = delayed_log(action_masks=masks)
    careful = estimate_gain(lambda _, action_masks: action_masks.sum(1) - 1, data, GAMMA, **QUICK)
    careless = estimate_gain(always(2), data, GAMMA, **QUICK)
    assert (careful.verdict, careless.verdict, careless.coverage) == ("better", "unclear", 0)


def test_a_hidden_state_is_found_from_the_past():
    """As the delayed log, but what is due does not show. Taken as Markov, action 1 would only cost."""
    seen = delayed_log()
    data = Dataset(
        seen.observations[:, 1:],
        seen.actions,
        seen.rewards,
        seen.next_observations[:, 1:],
        truncations=seen.truncations,
    )
    evidence = weigh(always(1), data, Question(GAMMA, **QUICK))
    assert evidence.worth.value == pytest.approx(ALWAYS, rel=0.1) and "hides" in evidence.caveats[0]
    assert not weigh(always(1), seen, Question(GAMMA, **QUICK)).caveats


def test_an_agent_with_a_history_is_asked_about_the_logged_past():
    data = delayed_log()
    agent = IQL(
        "MlpPolicy", dataset=delayed_log(count=30), history=2, gamma=GAMMA, policy_kwargs={"net_arch": [8]}
    )
    agent.policy.act = lambda wide, *_: (wide[:, -1] > 0).astype(int)  # all but an episode's first step
    assert agent.estimate_return(data, **QUICK).value == pytest.approx(GAMMA * ALWAYS, abs=0.7)


@pytest.mark.parametrize(("overridden", "found"), [(False, True), (True, False)])
def test_the_policys_own_episodes_are_used_unless_their_outcomes_sorted_them(overridden, found):
    rng = np.random.default_rng(0)
    actions = np.ones((40, 60), int)
    actions[20:, 45 if overridden else 0 :] = 0
    data = episodes(rng.normal(size=(40, 61, 1)), actions, 1.0 * actions)
    evidence = weigh(always(1), data, Question(GAMMA, **QUICK))
    assert any("20 episodes" in caveat or "40 episodes" in caveat for caveat in evidence.caveats) == found
    assert evidence.worth.value == pytest.approx(10, abs=0.02 if found else 1)


def test_a_near_twins_episode_does_not_hide_the_policys_own():
    """The twin's opening is only a little off, so the rest of its episode has to give it away."""
    rng = np.random.default_rng(0)
    actions = rng.normal(size=(10, 400, 1))
    actions[0, :30] += 1.1
    actions[0, 30:] += 5
    data = episodes(rng.normal(size=(10, 401, 1)), actions, np.ones((10, 400))).for_env()
    steps = Steps(data, data.rewards, Starts(data.observations[::400], np.arange(0, 4000, 400)), GAMMA, SMALL)
    draws = [steps.encode_actions(rng.normal(size=4000)) for _ in range(4)]
    assert find_own_episodes(steps, steps.actions, draws, SMALL).tolist() == [False] + [True] * 9
    assert find_own_episodes(steps, steps.actions, draws, replace(SMALL, suspect_errors=3)) is None


@pytest.mark.parametrize(("is_cost", "value"), [(False, 12), (True, 20)])
def test_a_gain_outside_the_data_gets_no_credit_but_a_cost_counts(is_cost, value):
    lucks = dict.fromkeys(["noise", "value_luck", "gain_luck", "baseline_luck"], 1.0)
    found = Findings(value=20, baseline=10, imbalance=0, hidden=False, staying=0.2, **lucks)
    assert conclude(found, Bounds(0, 100), SMALL, is_cost).worth.value == pytest.approx(value)


@pytest.mark.parametrize(
    ("modelled", "hidden", "reach"), [([49, 50, 90], False, 3), ([47, 48, 40], False, 5), ([40] * 3, True, 3)]
)
def test_the_interval_widens_by_what_a_model_misses_of_the_log_itself(modelled, hidden, reach):
    """The median miss of 3 is 2 beyond luck, which makes a room of 4 beside the 3 for sampling."""
    course = Course(np.array(modelled, float), np.zeros(3))
    lucks = {"noise": 1, "value_luck": 3, "gain_luck": 3, "baseline_luck": 1}
    found = Findings(value=50, baseline=50, imbalance=0, hidden=hidden, courses=(course, course), **lucks)
    evidence = conclude(found, Bounds(0, 100), replace(SMALL, unchecked_room=2), False)
    assert (evidence.gain.low, evidence.worth.high) == pytest.approx((-reach, 50 + reach))
    assert any("does not reproduce" in caveat for caveat in evidence.caveats) == (reach > 3)


def test_a_random_policy_does_not_pass_for_the_one_that_made_the_log():
    rng = np.random.default_rng(0)
    states = rng.normal(size=(20, 61, 1))
    data = episodes(states, (states[:, :-1, 0] > 0).astype(int), np.ones((20, 60))).for_env()
    steps = Steps(data, data.rewards, Starts(states[:, 0], np.arange(0, 1200, 60)), GAMMA, SMALL)
    coin, *draws = (steps.encode_actions(rng.integers(2, size=1200)) for _ in range(5))
    assert find_own_episodes(steps, steps.actions, draws, SMALL) is None
    assert find_own_episodes(steps, coin, draws, SMALL).sum() >= 19


def test_propensities_repair_a_bandit_log_that_a_hidden_cause_confounds():
    rng = np.random.default_rng(0)
    keen = rng.random(4000) < 0.5
    chance = np.where(keen, 0.8, 0.2)
    actions = (rng.random(4000) < chance).astype(int)
    log = {
        "observations": rng.normal(size=(4000, 1)),
        "actions": actions,
        "rewards": 2.0 * keen - 0.5 * actions,
    }
    log |= {"terminations": np.ones(4000, bool), "propensities": np.where(actions, chance, 1 - chance)}
    gain = estimate_gain(always(1), Dataset(**log), **QUICK)
    assert gain.low < -0.25 < gain.high and gain.value == pytest.approx(-0.25, abs=0.08)
    assert gain.baseline == pytest.approx(log["rewards"].mean(), abs=1e-3)


def test_propensities_repair_a_longer_log_too():
    """The hidden cause also brings the delayed reward, so action 1 looks good. It only costs 0.5."""
    rng = np.random.default_rng(0)
    keen = rng.random((200, 20)) < 0.5
    chance = np.where(keen, 0.8, 0.2)
    actions = (rng.random(keen.shape) < chance).astype(int)
    states = np.stack([np.pad(keen, [(0, 0), (1, 0)]), rng.normal(size=(200, 21))], 2)
    log = states, actions, 2 * states[:, :-1, 0] - 0.5 * actions
    known = episodes(*log, propensities=np.where(actions, chance, 1 - chance).ravel())
    assert estimate_gain(always(1), episodes(*log), GAMMA, **QUICK).value > 2
    assert estimate_gain(always(1), known, GAMMA, **QUICK).value == pytest.approx(
        -0.25 / (1 - GAMMA), abs=0.8
    )


def tank(policy, count, length):
    """Inflow pays at once, and each unit in the tank costs later, steeply so above the logged levels."""
    rng = np.random.default_rng(0)
    levels, actions = np.zeros((count, length + 1, 1)), np.zeros((count, length, 1))
    for step in range(length):
        actions[:, step] = policy(levels[:, step])
        levels[:, step + 1] = levels[:, step] + actions[:, step] + rng.normal(0, 0.1, (count, 1))
    return levels, actions, (actions - np.maximum(levels[:, :-1] - 5, 0))[..., 0]


@pytest.mark.parametrize("inflow", [0.0, 0.4])
def test_a_drift_by_familiar_steps_is_not_vouched_for(inflow):
    rng, gamma = np.random.default_rng(1), 0.95
    data = episodes(*tank(lambda level: rng.normal(-0.2 * level, 0.5), 60, 40))

    def policy(level):  # it settles at a level of 0, or of 20
        return inflow - (0.02 if inflow else 0.5) * level

    truth = (tank(policy, 100, 150)[2] @ gamma ** np.arange(150)).mean()
    evidence = weigh(policy, data, Question(gamma, reward_range=(-20, 5), **QUICK))
    assert evidence.worth.low < truth < evidence.worth.high and evidence.gain.verdict == "unclear"
    assert any("add up" in caveat for caveat in evidence.caveats) == bool(inflow)
    assert evidence.worth.coverage < 0.6 if inflow else evidence.worth.coverage > 0.9


def test_rollouts_keep_to_a_calendar_and_end_episodes():
    """Day 2 of 3 pays 1, and action 1 ends the episode half the time."""
    rng = np.random.default_rng(0)
    days, actions = rng.integers(3, size=(2, 2000)) % [[3], [2]]
    ended = rng.random(2000) < 0.5 * actions
    data = Dataset(1.0 * days[:, None], actions, days == 2, (days[:, None] + 1.0) % 3, ended).for_env()
    settings = replace(SMALL, model_updates=120, rollout_steps=60)
    torch.manual_seed(0)
    model = Dynamics(
        Steps(data, data.rewards, Starts(np.zeros((1, 1))), GAMMA, settings),
        Weights(*torch.ones(2, 2000)),
        settings,
    )
    for action, discount in enumerate([GAMMA, GAMMA / 2]):
        returns = model.run(always(action), 0).returns
        assert returns.mean() == pytest.approx(discount**2 / (1 - discount**3), rel=0.1, abs=0.06)


def test_critics_that_take_the_log_in_turns_leave_only_the_rewards_noise():
    data, settings = delayed_log().for_env(), replace(SMALL, round_rows=700, run_length=7)
    target = Target(always(1), data.action_space, True, np.random.default_rng(0))
    with target.seeded():
        steps = Steps(data, data.rewards, Starts(data.start_observations()), GAMMA, settings)
        errors = Fitted(target, steps, settings).critics.errors[..., POLICY]
    assert errors.std() == pytest.approx(0.3, abs=0.15)


def test_replayed_descent_is_torchs(monkeypatch):
    def trained(worth_recording):
        monkeypatch.setattr(descent, "WORTH_RECORDING", worth_recording)
        torch.manual_seed(0)
        network, inputs = MLP([3, 8, 8, 1]), torch.randn(40, 3)
        descent.train(
            network, lambda rows: network(inputs[rows]).square(), torch.arange(40).split(5), 0.02, 0.1
        )
        return network(inputs)

    assert torch.allclose(trained(0), trained(1000), atol=1e-5)


@pytest.mark.parametrize("setting", [{"members": 1}, {"rounds": 0}, {"trace": -1}, {"width": "wide"}])
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        EstimatorSettings(**setting)


def test_no_discount_where_episodes_end():
    """Each step pays 1, and ends the episode with a chance of 0.5 under action 0 or 0.2 under action 1."""
    rng = np.random.default_rng(0)
    actions, states = rng.integers(2, size=4000), rng.normal(size=(4001, 1))
    ended = rng.random(4000) < np.where(actions, 0.2, 0.5)
    gain = estimate_gain(
        always(1), Dataset(states[:-1], actions, np.ones(4000), states[1:], ended), 1, **QUICK
    )
    assert (gain.baseline, gain.baseline + gain.value) == pytest.approx((1 / 0.35, 5), rel=0.12)
    with pytest.raises(ValueError, match="every episode ends"):
        estimate_gain(always(1), delayed_log(), 1)


@pytest.mark.parametrize(("algorithm", "options"), [(PPO, {}), (DQN, {"buffer_size": 1})])
def test_a_model_is_valued_as_its_own_episodes_show(algorithm, options):
    model = algorithm("MlpPolicy", "CartPole-v1", seed=0, **options)
    data = Dataset.collect(gym.make("CartPole-v1"), model, 1000)
    returns = [
        rewards @ GAMMA ** np.arange(len(rewards))
        for rewards in np.split(data.rewards, data.episode_ends[:-1] + 1)
    ]
    global_states = torch.get_rng_state(), np.random.get_state()[2]  # noqa: NPY002
    estimate = estimate_return(model, data, GAMMA, deterministic=False, **QUICK)
    assert estimate.value == pytest.approx(np.mean(returns), rel=0.07)
    if algorithm is PPO:
        with torch.no_grad():
            assert estimate == estimate_return(model, data, GAMMA, deterministic=False, **QUICK)
    assert torch.equal(global_states[0], torch.get_rng_state())
    assert global_states[1] == np.random.get_state()[2]  # noqa: NPY002


def test_a_recurrent_policy_is_replayed_along_the_episodes():
    model = RecurrentPPO("MlpLstmPolicy", "Pendulum-v1", seed=0, policy_kwargs={"lstm_hidden_size": 8})
    data = Dataset.collect(gym.make("Pendulum-v1", max_episode_steps=12), n_steps=55)
    here, after = Target(model, model.action_space, True, np.random.default_rng()).replay(data)
    state = None
    for row in range(48, 55):
        action, state = model.predict(data.observations[row], state, deterministic=True)
        assert here[row] == pytest.approx(action, abs=1e-6)
    assert after[54] == pytest.approx(
        model.predict(data.next_observations[54], state, deterministic=True)[0], abs=1e-6
    )
    estimate = estimate_return(model, data, GAMMA, **QUICK)
    assert estimate.low < estimate.value < estimate.high


def test_images_and_categories_in_a_dict():
    """A lamp pays 1 while lit, and the action sets it. Only the image shows it."""
    lit, actions = np.random.default_rng(0).integers(2, size=(2, 400))

    def seen(lamps):
        images = np.broadcast_to(255 * lamps[:, None, None, None], (len(lamps), 17, 17, 1)).astype(np.uint8)
        return {"image": images, "room": np.zeros(len(lamps), int), "heat": np.ones((len(lamps), 2))}

    data = Dataset(seen(lit), actions, lit, seen(actions), initial_observations=seen(np.ones(50, int)))
    estimate = estimate_return(lambda s: s["image"][:, 0, 0, 0] == 0, data, GAMMA, **QUICK)
    assert estimate.value == pytest.approx(1 / (1 - GAMMA**2), rel=0.02) and estimate.coverage > 0.95


def test_a_policy_is_asked_only_about_logged_states_and_cannot_change_them():
    data = delayed_log(count=5)
    before = data.observations.copy()
    known = {row.tobytes() for row in (*data.observations, *data.next_observations)}

    def policy(observations):
        assert all(row.tobytes() in known for row in observations)
        observations[:] = 0
        return np.ones(len(observations))

    assert estimate_return(policy, data, GAMMA, **QUICK).value > ALWAYS / 2
    assert (data.observations == before).all()


@pytest.mark.parametrize("size", [1, 9])
def test_a_few_rows_give_the_widest_interval(size):
    estimate = estimate_return(lambda s: -s, regulator_log(size), GAMMA, reward_range=(-5, 0))
    assert (estimate.low, estimate.high, estimate.coverage) == pytest.approx((-50, 0, 0))


def test_constant_rewards_show_no_gain():
    data = episodes(np.zeros((10, 11, 1)), np.arange(100).reshape(10, 10) % 2, np.full((10, 10), 0.1))
    gain = estimate_gain(always(1), data, GAMMA, **QUICK)
    assert (gain.baseline, gain.value, gain.verdict) == (
        pytest.approx(1),
        pytest.approx(0, abs=1e-6),
        "unclear",
    )


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        (np.ones((3, 1)), "A table cannot"),
        (lambda s: s * np.nan, "NaN"),
        (lambda s: 0.5, "batch of"),
        (SimpleNamespace(predict=lambda s, deterministic: (s, s)), "episodes in order"),
    ],
)
def test_unusable_policies_are_named(policy, cause):
    with pytest.raises(ValueError, match=cause):
        estimate_return(policy, regulator_log(50), GAMMA, **QUICK)
