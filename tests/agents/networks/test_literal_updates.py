"""One update of each objective, on networks with no hidden layer, against arithmetic done by hand.

Two rows: s = (1, 2), a = (0.5, -0.5), r = (1, 0), s' = (3, 1), with discounts of 0.5 and 0.
"""

import math

import pytest
import torch
from gymnasium.spaces import Box, Discrete

from dualrl_plugins import Batch, Networks, get
from dualrl_plugins.interfaces.objective import Progress
from dualrl_plugins.losses import Weighting, beyond_spread
from dualrl_plugins.nn.policies import MlpPolicy
from dualrl_plugins.objectives.bc import BC
from dualrl_plugins.objectives.budgets import Budgeted
from dualrl_plugins.objectives.dual_q import DualQ
from dualrl_plugins.objectives.dual_v import DualV
from dualrl_plugins.objectives.extraction import Reading, contrast
from dualrl_plugins.objectives.free_dual_v import FreeDualV
from dualrl_plugins.objectives.ilq import ILQ
from dualrl_plugins.objectives.iql import IQL
from dualrl_plugins.objectives.rebrac import ReBRAC
from dualrl_plugins.objectives.saddle import ContinuousSaddle

CHI2, NORMALISER = get("divergence", "chi2")(), math.log(2 * math.pi) / 2


def column(*numbers):
    return torch.tensor([numbers], dtype=torch.float32)[..., None]


BATCH = Batch(
    features=column(1, 2),
    actions=column(0.5, -0.5),
    rewards=column(1, 0)[..., 0],
    discounts=column(0.5, 0)[..., 0],
    next_features=column(3, 1),
    next_actions=column(1, 1),
    continues=torch.ones(1, 2),
    noise=column(0, 0),
    next_noise=column(0, 0),
    costs=column(2, 4),
    start_features=column(1, 1),
    groups=torch.tensor([[0, 1]]),
    weights=torch.ones(1, 2),
)


@torch.no_grad()
def build(cls, actions=None, wrap=lambda objective: objective, **settings):
    """π and μ are N(0, 1), or uniform. V(s) = s, and each critic is Q(s, a) = s + 2a, or s·a + c.

    A tied objective's continuous critics are A = Q - V = 2a.
    """
    policy = MlpPolicy(Box(-9, 9, (1,)), actions or Box(-1, 1, (1,)), net_arch=[])
    objective = wrap(cls(cls.Settings(**settings), policy.actor, Progress(0.5, True, False)))
    objective.setup(Networks(policy))
    for name, parameter in objective.named_parameters():
        parameter.zero_()
        if "weight" in name and not any(part in name for part in ("actor", "policy", "behaviour")):
            parameter += torch.arange(1, parameter[0].numel() + 1).view_as(parameter[0])
    if hasattr(objective, "unit"):
        objective.unit.fill_(1)
        if actions is None:
            objective.critics.net.weight_0[:, 0] = 0
    return objective


def run(objective, batch=BATCH):
    return objective.losses(batch, through_successors=False, train_policy=True)


def slope(loss, parameter):
    return torch.autograd.grad(loss.sum(), parameter, retain_graph=True)[0].flatten().tolist()


def test_bc():
    assert run(build(BC))[0].auxiliary.item() == pytest.approx(0.125 + NORMALISER)


def test_iql():
    # Q = (2, 1) and V = (1, 2). The backups are (2.5, 0).
    losses, statistics = run(build(IQL, expectile=0.7, inverse_temperature=2.0, max_weight=5.0))
    assert statistics["value_loss"].item() == pytest.approx((0.7 + 0.3) / 2)
    assert losses.current.item() == pytest.approx(0.5 + 2 * (0.25 + 1) / 2)
    assert losses.auxiliary.item() == pytest.approx((5 + math.exp(-2)) / 2 * (0.125 + NORMALISER))


def test_the_expectile_weighs_gains_more_than_losses():
    statistics = run(build(IQL, expectile=0.7), BATCH._replace(actions=column(1, 0)))[1]
    assert statistics["value_loss"].item() == pytest.approx(0.7 * 4 / 2)


def test_rebrac():
    # The target's noise is cut off at 0.5, so a' = 0.5, Q(s', a') = 4, and the penalty is 2·0.25.
    objective = build(ReBRAC, actor_penalty=4.0, critic_penalty=2.0)
    losses, _ = run(objective, BATCH._replace(next_noise=column(9, 0)))
    assert losses.current.item() == pytest.approx(2 * ((2 - 2.75) ** 2 + 1) / 2)
    assert losses.auxiliary.item() == pytest.approx(4 * 0.25 - 1, abs=1e-6)
    assert slope(losses.auxiliary, objective.actor.net.bias_0) == pytest.approx([-2 / 1.5])


def test_dual_v():
    objective = build(DualV, divergence=CHI2, alpha=1.0, n_critics=1, extraction="cloning")
    losses, statistics = run(objective)
    assert statistics["weights"].flatten().tolist() == [1.5, 0.5]  # 1 + (B - V)/2α
    # B = (2, 1) falls short of its targets, (2.5, 0), by (0.5, -1).
    assert slope(losses.auxiliary, objective.critics.net.bias_0) == pytest.approx([0.5])
    assert slope(losses.auxiliary, objective.actor.net.bias_0) == pytest.approx([-(0.75 - 0.25) / 2])
    (by_weight,), (by_bias,) = (slope(losses.current, p) for p in objective.value.parameters())
    assert (by_weight, by_bias) == pytest.approx((0.5, 0), abs=1e-6)  # 2α·E[(1 - w)·s] and 2α·E[1 - w]
    # With χ² and no weight at 0, the critics cancel, and V follows its sampled errors (1.5, -2) alone.
    assert slope(losses.current + losses.auxiliary, objective.value.net.bias_0) == pytest.approx([0.25])
    found = objective.metrics(statistics)["objective"].mean()
    assert found.item() == pytest.approx((1 - 1.5 + 1.25 + 2 - 0.75) / 2)  # V - γV' + y + y²/4


def aimed_shift(objective, batch=BATCH):
    """π and μ are both N(0, 1), so the slope in π's mean is minus the mean aim."""
    return -slope(run(objective, batch)[0].auxiliary, objective.actor.net.bias_0)[0]


def test_a_continuous_policy_climbs_as_far_as_the_critics_are_reliable():
    objective = build(DualV, divergence=CHI2, alpha=1.0, n_critics=1, reach=2.0, climb=3.0)
    objective.reliability.fill_(0.25), objective.evidence.means.copy_(torch.tensor([[1.0, 1, 1, 1, 0]]))
    # The slope of 2 asks for more than the reach, 2·0.25. Each logged action is 0.5 from the other draw, so
    # y = ±1/2 and the weights are 1.25 and 0.75.
    assert aimed_shift(objective) == pytest.approx(0.5 + 0.5 * (1.25 - 0.75) / 2)


def test_a_continuous_policy_doubts_what_comes_through_v():
    objective = build(
        DualV, divergence=CHI2, alpha=1.0, n_critics=1, reach=0.5, usual_doubt=0.2, frontier=1.0
    )
    objective.reliability.fill_(1), objective.evidence.means.copy_(torch.tensor([[1.0, 1, 1, 1, 4]]))
    # The doubt is 0.8·0.75, which leaves a trust of (0.4/0.8)². The second state is better than half of them.
    climb, lean = 0.5 * 0.25 * (1 + (1 - 0.5**2)) / 2, 0.4 * 0.125
    assert aimed_shift(objective, BATCH._replace(discounts=torch.full((1, 2), 0.75))) == pytest.approx(
        climb + lean
    )


@pytest.mark.parametrize("extraction", ["auto", "cloning"])
def test_a_policy_that_copies_a_log_at_its_bound_is_left_there(extraction):
    objective = build(DualV, divergence=CHI2, alpha=1.0, n_critics=1, extraction=extraction)
    with torch.no_grad():
        objective.actor.net.bias_0.fill_(5), objective.behaviour.net.bias_0.fill_(5)
    assert aimed_shift(objective, BATCH._replace(actions=column(1, 1))) == pytest.approx(0, abs=1e-6)


def test_early_ends_lift_the_doubt_from_the_climb_and_not_from_the_lean():
    settings = {"reach": 0.5, "usual_doubt": 0.5, "frontier": 1.0}
    objective = build(DualV, divergence=CHI2, alpha=1.0, n_critics=1, **settings)
    objective.reliability.fill_(1), objective.evidence.means.copy_(torch.tensor([[1.0, 1, 1, 1, 4]]))
    objective.progress.early_ends.fill_(0.625)
    # Of the doubt of 0.6, three quarters are left: under the usual one, and 0.9 of it.
    climb, lean = 0.5 * (1 + (1 - 0.9 * 0.5**2)) / 2, 0.4 * 0.125
    batch = BATCH._replace(discounts=torch.full((1, 2), 0.75))
    assert aimed_shift(objective, batch) == pytest.approx(climb + lean)


def test_dual_q_backs_up_the_logged_action_as_far_as_it_doubts_its_own():
    objective = build(DualQ, divergence=CHI2, n_critics=1)
    objective.evidence.means.copy_(torch.tensor([[1.0, 1, 1, 1, 4]]))
    # A = 2a is 0 for π's action and ±1 for the log's. The doubt is 0.8 times the mean discount of 0.25.
    found = objective.shortfall(BATCH, Reading(torch.tensor([[[1.0, -1.0]]])), torch.ones(1, 1))
    assert found.flatten().tolist() == pytest.approx([0.2, -0.2])


@pytest.mark.parametrize("name", ["chi2", "kl", "hellinger"])
def test_leaning_to_the_better_of_two_draws_moves_the_mean_as_weighting_does(name):
    weighting, gain = Weighting(get("divergence", name)(), 100.0), 0.05
    first, second = torch.randn(2, 200_000, generator=torch.Generator().manual_seed(0))
    weights = weighting(gain * first)
    weighted = (weights * (first - first.mean())).mean() / weights.mean()
    leaning = (contrast(gain * (first - second) / 2, weighting) * (first - second)).mean()
    assert leaning.item() == pytest.approx(weighted.item(), rel=0.05)


@pytest.mark.parametrize(
    ("reliability", "rates", "kept"),
    [
        (1, (0.1, 0.1), math.exp(-0.3)),
        (1, (0, 0.1), 1),
        (0.5, (0, 0.1), math.exp(-0.15)),
        (0, (0.1, 0.1), 0),
        (0, (0.1, 0), 1),
    ],
)
def test_a_continuous_policy_decays_to_the_clone_and_is_it_without_evidence(reliability, rates, kept):
    objective = build(DualV, divergence=CHI2, tether=3.0)
    objective.reliability.fill_(reliability)
    objective.progress.learning_rate.fill_(rates[0]), objective.progress.policy_rate.fill_(rates[1])
    with torch.no_grad():
        objective.actor.net.bias_0.fill_(1)
        objective.extraction.after_step(objective)
    assert objective.actor.net.bias_0.item() == pytest.approx(kept)


def test_prices_do_not_swell_an_automatic_alpha():
    objective = build(DualV, wrap=lambda inner: Budgeted(inner, [0.0], 0.0015, 0.5), divergence=CHI2)
    objective.cost_units.fill_(2), objective.integral.log_value.fill_(math.log(3))
    before = objective.inner.current_alpha().item()
    assert run(objective)[1]["alpha"].item() == pytest.approx(before / 4)


def test_an_advantage_counts_only_beyond_the_members_spread():
    members = torch.tensor([[1.0, -1, -0.5], [2, -2, 0.5], [3, -3, 1.5]])
    assert beyond_spread(members, torch.ones(1)).tolist() == pytest.approx([1, -1, 0])


def test_the_reference_weighs_each_row_in_the_policys_loss():
    objective = build(DualV, divergence=CHI2, alpha=1.0, n_critics=1, extraction="cloning")
    losses, _ = run(objective, BATCH._replace(weights=torch.tensor([[2.0, 0]])))
    assert slope(losses.auxiliary, objective.actor.net.bias_0) == pytest.approx([-0.75])


def test_free_dual_v():
    objective = build(FreeDualV, divergence=CHI2, alpha=1.0, reach=0.5)
    losses, _ = run(objective)
    assert losses.current.item() == pytest.approx((-0.5 * 1 + 0.5 * 2) / 2)  # E[(1 - w)·V]
    assert slope(losses.auxiliary, objective.critics.net.bias_0) == pytest.approx([0.5])
    assert slope(losses.auxiliary, objective.actor.net.bias_0) == pytest.approx([-0.25 - 0.5])


def test_reverse_kl_climbs_towards_the_larger_weights():
    objective = build(DualV, divergence=get("divergence", "kl")(), alpha=4.0, extraction="reverse_kl")
    # log w = (B - V)/α has the slope 2/4 in a, and log μ has none at its mean.
    assert slope(run(objective)[0].auxiliary, objective.actor.net.bias_0) == pytest.approx([-0.5])


@pytest.mark.parametrize("extraction", ["auto", "reverse_kl"])
def test_a_discrete_policy_moves_towards_the_logs_times_the_weights(extraction):
    objective = build(DualV, Discrete(2), divergence=CHI2, alpha=1.0, extraction=extraction, stray_weight=0.0)
    losses, _ = run(objective, BATCH._replace(actions=torch.tensor([[0, 1]])))
    # The advantages are ±s/2, so the second action is wanted with the chance (1 + s/4)/2.
    wanted = torch.tensor([0.625, 0.75])
    pull = float((wanted - 0.5).mean() if extraction == "auto" else wanted.logit().mean() / 4)
    assert slope(losses.auxiliary, objective.actor.net.bias_0) == pytest.approx([pull, -pull], abs=1e-4)


def test_discrete_critics_attend_less_to_states_with_large_advantages():
    objective = build(DualV, Discrete(2), divergence=CHI2, alpha=1.0, n_critics=1, evenness=2.0)
    objective.evidence.means.fill_(1)  # so that half of an outcome is noise
    losses, _ = run(objective, BATCH._replace(actions=torch.tensor([[0, 1]])))
    # A = (4s, 5s), with a mean square of 20.5·s². It misses the outcomes by 2.5 and by 12.
    first, second = 1 / (1 + 20.5), 1 / (1 + 82)
    expected = 2 * (2.5 * first + 12 * second) / (first + second)
    assert slope(losses.auxiliary, objective.critics.net.bias_0)[-1] == pytest.approx(expected)


def test_tied_dual_q():
    objective = build(DualQ, divergence=CHI2, alpha=1.0, n_critics=1, smoothing=0.25)
    losses, _ = run(objective, BATCH._replace(noise=column(2, 1)))
    # V rises by A at π's noisy actions, (1, 0.5), and by what the critics miss, (0.5, -1).
    assert slope(losses.current + losses.auxiliary, objective.value.net.bias_0) == pytest.approx([-0.5])


def test_free_dual_q_and_its_target():
    objective = build(ContinuousSaddle, divergence=CHI2, alpha=1.0, target_rate=0.25)
    losses, statistics = run(objective)
    # V = (1, 2), Q = (2, 1) and w = (1.25, 0.5), in E[V - w·Q]. The actor climbs what Q descends.
    assert losses.current.item() == pytest.approx((1 - 2.5 + 2 - 0.5) / 2)
    assert slope(losses.current, objective.critics.net.bias_0) == pytest.approx([1 - 0.875])
    assert slope(losses.current, objective.actor.net.bias_0) == pytest.approx([-2])
    with torch.no_grad():
        objective.critics.net.bias_0.fill_(4)
        objective.after_step(statistics)
    assert objective.targets.net.bias_0.item() == 1


def test_ilq():
    objective = build(ILQ, divergence=CHI2, entropy=1.0)
    cloning = -(0.125 + NORMALISER)
    weights = [1 + (1.5 - 1 - cloning) / 2, 1 + (0 - 2 - cloning) / 2]  # 1 + (γV' - Q)/2
    losses, statistics = run(objective)
    assert statistics["weights"].flatten().tolist() == pytest.approx(weights)
    assert slope(losses.current, objective.value.net.bias_0) == pytest.approx([1 - sum(weights) / 2])


def test_costs_are_paid_out_of_rewards():
    objective = build(IQL, wrap=lambda inner: Budgeted(inner, [0.0], 0.0015, 0.5))
    objective.cost_units.fill_(2), objective.integral.log_value.fill_(0)
    # At a price of 1 the backups are (2.5 - 1, 0 - 2), for Q = (2, 1).
    assert run(objective)[0].current.item() == pytest.approx(0.5 + 2 * (0.25 + 9) / 2)
