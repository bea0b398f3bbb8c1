import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions

from dualrl_agents import CDPO, HUCRL, PSRL
from dualrl_plugins import MPC, Dataset, Dyna, Ensemble, Model, Simulator, Step, get
from dualrl_plugins.nn.actors import make_actor
from dualrl_plugins.nn.distributions import Categorical, Gaussian
from dualrl_plugins.nn.multiplier import Multiplier
from dualrl_plugins.solvers.averaging import Averaging
from dualrl_plugins.solvers.planning_critic import lambda_returns, loss_by_ending
from dualrl_plugins.solvers.trust_region import retreat

STATES = np.linspace(-1, 1, 50, dtype=np.float32)[:, None]
CASES = [("dyna", False), ("backprop", False), ("mpc", False), ("dyna", True), ("mpc", True)]


class Bandit(Simulator):
    """The state stays. Each model pays for nearness to its own favourite action."""

    def __init__(self, *favourites, ending=0.5):
        self.favourites, self.n_models, self.ending = torch.tensor(favourites), len(favourites), ending

    def step(self, observations, actions, generator):
        wanted = self.favourites.repeat_interleave(len(actions) // self.n_models)
        rewards = 1 - (actions.flatten() - wanted) ** 2
        return Step(observations, rewards, torch.full_like(rewards, self.ending))


class Fixed(Model):
    def __init__(self, reference, samples=None):
        self._reference, self._samples = reference, samples

    def reference(self, optimistic):
        return self._reference

    def sample(self, count, rng):
        return self._samples


def build(solver, model, discrete=False, cls=CDPO, period=200, step=0.0, **options):
    data = Dataset(
        observations=STATES,
        actions=np.zeros(50, int) if discrete else STATES,
        rewards=np.zeros(50),
        next_observations=STATES + step,
        observation_space=spaces.Box(-9, 9, (1,)),
        action_space=spaces.Discrete(3, start=-1) if discrete else spaces.Box(-2, 2, (1,)),
    )
    solver = get("solver", solver)(log_reach=None) if isinstance(solver, str) else solver
    small = {"batch_size": 32, "policy_kwargs": {"net_arch": [16]}, "learning_rate": 0.01, "seed": 0}
    return cls("MlpPolicy", dataset=data, model=model, solver=solver, replan_every=period, **small | options)


def best(agent):
    return agent.predict(STATES[::7], deterministic=True)[0].mean()


@given(st.integers(0, 999), st.integers(1, 5), st.floats(0, 1))
def test_lambda_returns_are_a_geometric_mean_of_n_step_returns(seed, steps, trace):
    rewards, discounts, values = torch.tensor(np.random.default_rng(seed).random((3, steps, 2)))
    reached = discounts.cumprod(0)
    n_step = (rewards * reached / discounts).cumsum(0) + reached * values
    weights = torch.tensor(
        [trace**n * (1 - trace if n < steps - 1 else 1) for n in range(steps)], dtype=float
    )
    torch.testing.assert_close(lambda_returns(rewards, discounts, values, trace)[0], weights @ n_step)


@given(st.integers(0, 999))
def test_kl_matches_torch(seed):
    first, second, log_std = torch.tensor(np.random.default_rng(seed).standard_normal((3, 4, 3)))
    normals = [distributions.Normal(mean.tanh(), log_std[0].exp()) for mean in (first, second)]
    ours = Gaussian(first, log_std[0]).kl(Gaussian(second, log_std[0]))
    torch.testing.assert_close(ours, distributions.kl_divergence(*normals).sum(1))
    ours = Categorical.of(first).kl(Categorical.of(second))
    theirs = distributions.kl_divergence(*(distributions.Categorical(logits=x) for x in (first, second)))
    torch.testing.assert_close(ours, theirs)


@given(st.floats(1e-9, 1), st.floats(0, 1e6), st.floats(0.2, 4))
def test_retreat_ends_inside_the_bound(bound, size, power):
    assert retreat(lambda share: size * share**power, bound) <= bound


def test_the_multiplier_follows_the_violation():
    multiplier = Multiplier(0.1, (1e-4, 0.2), ())
    multiplier.ascend(torch.tensor(0.5), 0.1)
    assert float(multiplier.value) == pytest.approx(0.1 * np.exp(0.05))
    multiplier.ascend(torch.tensor(99.0), 10)
    assert float(multiplier.value) == pytest.approx(0.2)


def test_rescaling_the_critic_leaves_its_values_alone():
    critic, rows = build("dyna", Fixed(None)).planner.critic, torch.tensor(STATES)
    critic.set_extra_state([3.0, 2.0])
    before = critic.values(rows, rows)
    critic.standardise(torch.linspace(50, 90, 9), 0.05)
    assert critic.offset > 3 and critic.scale > 2
    torch.testing.assert_close(critic.values(rows, rows), before)


@pytest.mark.parametrize(("solver", "discrete"), CASES)
def test_q_follows_the_reference_and_pi_the_mean_of_the_members(solver, discrete):
    reference, members = Bandit(1.0), Bandit(-2.5, 0.5)  # their mean reward peaks at -1
    # Dyna's continuous actor overshoots until Q catches up.
    effort = {"period": 600, "batch_size": 256} if (solver, discrete) == ("dyna", False) else {}
    agent = build(solver, Fixed(reference, members), discrete, conservative=False, **effort).learn(1)
    assert best(agent) == pytest.approx(1, abs=0.25)
    agent.planner.conservative_update(members, reference, eta=10)
    assert best(agent) == pytest.approx(-1, abs=0.7 if solver == "mpc" else 0.35)  # its search starts at q


@pytest.mark.parametrize(("solver", "discrete"), CASES[:2] + CASES[3:4])
@settings(max_examples=3)
@given(eta=st.floats(0.02, 0.4))
def test_the_kl_bound_holds_and_is_used(solver, discrete, eta):
    agent = build(solver, Fixed(Bandit(1.0), Bandit(-1.0)), discrete, period=80, eta=eta).learn(1)
    features = agent.policy.features(torch.tensor(STATES))
    with torch.no_grad():
        everywhere = float(agent.policy.actor(features).kl(agent.planner.q(features)).mean())
    assert 0 < agent.planner.metrics()["train/kl"] <= 2 * eta**2
    assert everywhere == pytest.approx(agent.planner.metrics()["train/kl"], rel=0.4)


@pytest.mark.parametrize("discrete", [False, True])
def test_mpc_holds_the_bound_at_each_state(discrete):
    agent = build("mpc", Fixed(Bandit(1.0), Bandit(-1.0)), discrete, period=8, eta=0.1).learn(1)
    for state in torch.tensor(STATES[::10]):
        q, policy = agent.planner.plans(state, torch.Generator().manual_seed(0))
        assert float(policy.kl(q)) <= 0.02
        assert discrete or policy.raw_mean < q.raw_mean


def offline(actions, space, solver, model):
    states = np.random.default_rng(0).uniform(-1, 1, (len(actions), 1)).astype(np.float32)
    data = Dataset(states, actions, 0 * states, states, action_space=space)
    return CDPO(
        "MlpPolicy",
        dataset=data,
        model=model,
        solver=solver,
        policy_kwargs={"net_arch": [16]},
        batch_size=64,
        learning_rate=0.005,
        seed=0,
    )


@pytest.mark.parametrize(("noise", "low", "high"), [(0.05, -0.05, 0.05), (0.6, 0.1, 1.0)])
def test_offline_the_policy_leaves_the_log_as_far_as_the_log_explores(noise, low, high):
    states = np.random.default_rng(0).uniform(-1, 1, (2000, 1)).astype(np.float32)
    actions = 0.3 * states + noise * np.random.default_rng(1).uniform(-1, 1, states.shape).astype(np.float32)
    agent = offline(actions, spaces.Box(-1, 1, (1,)), "backprop", Fixed(Bandit(1.0), Bandit(1.0))).learn(300)
    shift = (agent.predict(states, deterministic=True)[0] - 0.3 * states).mean()
    assert low < shift < high
    if noise > 0.1:  # its square is 0.05 times the noise's variance, times that over the explained one
        assert shift == pytest.approx((0.05 * 0.12 * 0.12 / 0.03) ** 0.5, rel=0.35)


def test_offline_a_discrete_action_that_the_log_never_took_is_not_chosen():
    states = np.random.default_rng(0).uniform(-1, 1, (2000, 1))
    model = Fixed(Bandit(2.0), Bandit(2.0))
    tied, free = (
        offline((states[:, 0] > 0).astype(int), spaces.Discrete(3), Dyna(log_reach=reach), model).learn(100)
        for reach in (0.05, None)
    )
    assert best(free) == 2
    assert tied.predict(STATES, deterministic=True)[0].max() == 1


def test_offline_a_step_loses_reward_by_the_members_disagreement():
    data = Dataset.collect("Pendulum-v1", n_steps=300)
    model = Ensemble(hidden=[16], pessimism=2.0, min_first_updates=30)
    model = CDPO("MlpPolicy", dataset=data, model=model, replan_every=1, seed=0).learn(1).model
    rows, actions = 5 * torch.tensor(data.observations[:20]), torch.tensor(data.actions[:20])

    def rewards():
        simulators = model.reference(optimistic=False), model.sample(None, np.random.default_rng(0))
        return torch.stack([one.step(rows, actions, None).rewards for one in simulators])

    cautious, model.pessimism = rewards(), 0.0
    inputs = model.units.inputs(rows, actions).expand(5, -1, -1)
    spread = model.network(inputs)[..., :4].var(0).mean(1).sqrt().detach()
    expected = 2 * data.rewards.std() * (spread / model.check.disagreement).clamp(min=1).log()
    assert expected.max() > 1
    torch.testing.assert_close(rewards() - cautious, expected.expand(2, -1).float(), rtol=0.1, atol=0.2)


def test_offline_the_clone_is_of_the_better_episodes():
    rng, good = np.random.default_rng(0), np.arange(2000) // 20 % 2 == 0
    states = rng.uniform(-1, 1, (2001, 1)).astype(np.float32)
    actions = np.where(good, 0.5, -0.5)[:, None].astype(np.float32)
    ends = np.zeros(2000, bool), np.arange(2000) % 20 == 19
    data = Dataset(states[:-1], actions, 1.0 * good, states[1:], *ends, action_space=spaces.Box(-1, 1, (1,)))
    small = {"model": Fixed(Bandit(0.0), Bandit(0.0)), "policy_kwargs": {"net_arch": [16]}, "replan_every": 1}
    tilted, plain = (
        best(CDPO("MlpPolicy", dataset=data, solver=Dyna(reference_share=share), seed=0, **small).learn(1))
        for share in (0.4, 1)
    )
    assert (tilted, plain) == pytest.approx((0.45, 0), abs=0.08)  # a tenth of the weight stays uniform


@given(st.lists(st.floats(-5, 5), min_size=1, max_size=12))
def test_the_average_over_all_timesteps_is_the_mean_of_the_trained_weights(shifts):
    policy = make_actor(spaces.Box(-1, 1, (1,)), [1])
    averaging, start = Averaging(policy), float(policy.net.layers[1].detach())
    for shift in shifts:
        averaging.actor.net.layers[1].data += shift
        averaging.add(20, share=1)
    trained, average = (float(one.net.layers[1].detach()) - start for one in (averaging.actor, policy))
    assert (trained, average) == pytest.approx((sum(shifts), np.cumsum(shifts).mean()), abs=1e-3)


def test_a_late_lurch_of_the_trained_policy_barely_moves_the_one_that_predicts():
    agent = build("backprop", Fixed(Bandit(1.0)), period=60, conservative=False, step=2.0).learn(1)
    before = best(agent)
    agent.planner.averaged_share, agent.context.period = 1.0, 12
    agent.planner.referential_update(Bandit(-1.0))
    played = agent.planner.explore(STATES.repeat(20, 0), agent.rng).mean()
    assert played < 0.5 and before - best(agent) == pytest.approx((before - played) * 12 / 72, rel=0.5)


@pytest.mark.parametrize(
    ("going_on", "ending", "loss"), [(1, 0, 10), (1, -5, 10), (1, 2, 8), (1, 4, 0), (-1, -1, 0), (0, 1, 0)]
)
def test_only_an_ending_that_pays_less_than_going_on_is_a_failure(going_on, ending, loss):
    rewards, ended = torch.tensor([going_on, going_on, ending, -9.0]), torch.arange(4) > 1
    assert loss_by_ending(rewards, ended, 0.9) == pytest.approx(loss)


@pytest.mark.parametrize("aversion", [0, 2])
def test_online_a_failure_costs_more_than_what_it_loses(aversion):
    solver, model = Dyna(end_aversion=aversion), Fixed(Bandit(0.0, ending=0.5))
    small = {"gamma": 0.9, "learning_starts": 19, "conservative": False, "batch_size": 8, "seed": 0}
    agent = CDPO("MlpPolicy", "InvertedPendulum-v5", model=model, solver=solver, **small)
    planner = agent.learn(20).planner
    rollout = planner.imagine(Bandit(0.0, ending=0.5), torch.zeros(4, 4))
    paid = 1 - planner.actor.to_env(rollout.actions[0]).flatten() ** 2
    torch.testing.assert_close(paid - rollout.rewards[0], torch.full((4,), aversion * 10 * 0.5))


def test_new_input_scaling_changes_neither_the_policy_nor_its_values():
    agent = build("backprop", Fixed(Bandit(1.0)), period=5, conservative=False).learn(1)
    before = agent.predict(STATES, deterministic=True)[0], agent.values(STATES, STATES)
    agent.planner._refit_scaler(torch.tensor(1.7 * STATES + 0.4))
    assert float(agent.policy.scaler.mean) == pytest.approx(0.4)
    np.testing.assert_allclose(agent.predict(STATES, deterministic=True)[0], before[0], atol=1e-5)
    np.testing.assert_allclose(agent.values(STATES, STATES), before[1], atol=1e-5)


def test_a_search_pays_for_a_failure_as_the_critic_does():
    planner = build(MPC(1, updates_per_step=0), Fixed(Bandit(0.0))).planner
    planner._end_cost.fill_(10)
    assert planner._score(Bandit(0.0, ending=0.5), torch.zeros(1), torch.zeros(1, 1, 1))[0] == 1 - 0.5 * 10


def test_a_learned_activation_is_trained_and_a_search_starts_from_an_inherited_policy():
    layers = {"policy_kwargs": {"net_arch": [4], "activation_fn": torch.nn.PReLU}, "conservative": False}
    source = build("backprop", Fixed(Bandit(1.0)), period=30, step=2.0, **layers).learn(1)
    assert source.policy.actor.net.activation.weight != 0.25
    heir = CDPO("MlpPolicy", dataset=source.dataset, solver="mpc", start_from=source)
    assert best(heir) == pytest.approx(best(source), abs=1e-4)


def test_psrl_follows_the_sample():
    assert best(build("backprop", Fixed(Bandit(1.0), Bandit(-1.0)), cls=PSRL, period=60).learn(1)) < -0.7


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_values_are_in_reward_units_and_respect_termination(scale):
    class Steady(Simulator):
        def step(self, observations, actions, generator):
            return Step(observations, scale * (2 + observations[:, 0]), torch.full((len(actions),), 0.2))

    agent = build("dyna", Fixed(Steady()), period=300, conservative=False, gamma=0.9).learn(1)
    np.testing.assert_allclose(agent.values(STATES), scale * (2 + STATES[:, 0]) / (1 - 0.72), rtol=0.15)


@pytest.mark.parametrize(("step", "horizon"), [(0.0, 10), (0.01, 10), (0.35, 5), (2.0, 3)])
def test_rollouts_are_longer_where_the_state_moves_slowly(step, horizon):
    agent = build("backprop", Fixed(Bandit(1.0)), period=1, conservative=False, step=step).learn(1)
    assert agent.planner.n_steps == horizon  # three standard deviations of the states are 1.77
    assert len(agent.planner.imagine(Bandit(1.0), torch.zeros(4, 1)).rewards) == horizon


def test_hucrl_hallucinates_towards_higher_values():
    class Slope(Simulator):
        def step(self, observations, actions, generator):
            rewards = -observations[:, 0]
            return Step(observations, rewards, 0 * rewards + 0.5, torch.full_like(observations, 0.1))

    agent = build("dyna", Fixed(Slope()), cls=HUCRL, beta=2.0)
    agent.context.period = 30
    agent.context.online = True
    agent._plan()
    rows = torch.tensor(STATES)
    shifts = agent.hallucinated().step(rows, rows, None).next_observations - rows
    assert shifts.min() >= -0.2 - 1e-6 and shifts.mean() < -0.15


def test_parts_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="Use dyna or mpc"):
        build("backprop", "ensemble", discrete=True)
    with pytest.raises(ValueError, match="hands out a Simulator"):
        build("dyna", Fixed("a table")).learn(1)
    with pytest.raises(ValueError, match="gives the uncertainty"):
        build("dyna", Fixed(Bandit(1.0)), cls=HUCRL).learn(1)


@pytest.mark.parametrize("discrete", [False, True])
def test_mpc_can_search_without_an_actor_or_a_critic(discrete):
    agent = build(MPC(updates_per_step=0), Fixed(Bandit(-1.0), Bandit(-1.0)), discrete).learn(1)
    assert best(agent) == pytest.approx(-1, abs=0.3)
    assert not agent.planner.critic.scale
