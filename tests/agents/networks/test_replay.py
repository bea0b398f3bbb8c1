"""On a processor, updates are recorded once and replayed. They must teach what torch's own would."""

import copy
import random

import pytest
import torch

from dualrl_agents import BC, ILQ, IQL, DualQ, DualV, ReBRAC, agent_for
from dualrl_agents.networks.stacking import Stack
from dualrl_plugins import Dataset
from dualrl_plugins.nn import mlp
from dualrl_plugins.solvers import batches, tapes
from dualrl_plugins.testing.problems import Slider

UPDATES = 6


@pytest.fixture(autouse=True)
def replay_early(monkeypatch):
    monkeypatch.setattr(tapes, "FIRST_REPLAYED", 1)


def agent(cls, discrete=False, net_arch=(16, 16), activation_fn=None, **settings):
    rows = Dataset.collect(Slider(discrete), n_steps=60, seed=0)
    fields = rows.observations, rows.actions, rows.rewards, rows.next_observations, rows.terminations
    log = Dataset(*fields, rows.truncations, costs=-rows.rewards, action_space=rows.action_space)
    networks = {"net_arch": list(net_arch)} | ({"activation_fn": activation_fn} if activation_fn else {})
    return cls(
        "MlpPolicy", **{"dataset": log, "batch_size": 32, "seed": 0} | settings, policy_kwargs=networks
    )


def compare(make, between=lambda agent: None, tolerance=1e-3):
    """Learn with and without tapes, and return the former's."""
    replayed, plain = make(), make()
    plain.learner.problem.tapes = None
    for each in (replayed, plain):
        random.seed(0)
        between(each.learn(UPDATES))
        each.learn(UPDATES)
    ours, theirs = replayed.learner.problem, plain.learner.problem
    for name in ("means", "squares", "flat"):
        one, other = getattr(ours.optimiser, name), getattr(theirs.optimiser, name)
        assert (one - other).norm() < tolerance * other.norm()
    assert ours.metrics() == pytest.approx(theirs.metrics(), rel=10 * tolerance, abs=tolerance)
    return ours.tapes


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        *((cls, {}) for cls in (BC, IQL, ReBRAC, DualV, DualQ, ILQ)),
        (DualV, {"budget": 0.1, "solver": "orthogonal", "activation_fn": torch.nn.Tanh}),
    ],
)
def test_every_agent_is_replayed_and_learns_the_same(cls, settings, discrete):
    used = compare(lambda: agent(cls, discrete, **settings))
    assert used.obstacle is None
    assert used.recorded


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize(("cls", "settings"), [(ReBRAC, {}), (DualV, {"n_steps": 3})])
def test_batches_from_a_tape_are_torchs_and_follow_a_new_scaling(cls, settings, discrete, monkeypatch):
    learner = agent(cls, discrete, **settings).learn(1).learner
    for _ in range(2):
        played = [learner.batches.block(number, 3) for number in (1, 2)]
        assert learner.batches._taped["tape"]
        with monkeypatch.context() as patch:
            patch.setattr(batches.Batches, "_tape", lambda *_: None)
            torch.testing.assert_close(played, [learner.batches.block(number, 3) for number in (1, 2)])
        learner.scales.load_state_dict(learner.scales.state_dict() | {"unit": 7.0})


def test_a_replayed_run_resumes_bit_for_bit(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "BLOCK_NUMBERS", {"cpu": 1000})
    whole = agent(IQL).learn(UPDATES)
    whole.save(tmp_path / "agent")
    resumed = IQL.load(tmp_path / "agent", dataset=whole.dataset)
    one, other = (each.learn(UPDATES, reset_num_timesteps=False).learner.problem for each in (whole, resumed))
    assert other.tapes.recorded and one.optimiser.flat.equal(other.optimiser.flat)


def test_stacked_runs_are_replayed_and_learn_what_they_do_alone():
    def agents():
        return [agent(IQL, seed=seed, learning_rate=10.0 ** -(seed + 2)) for seed in range(2)]

    stack = Stack([each.learn(0) for each in agents()], UPDATES)
    stack.learn_until(UPDATES)
    assert stack._problem.tapes.recorded
    for pair in zip(stack.agents, (each.learn(UPDATES) for each in agents()), strict=True):
        torch.testing.assert_close(*(each.learner.problem.optimiser.means for each in pair))


def test_online_updates_are_replayed():
    assert compare(lambda: agent(IQL, dataset=None, env=Slider(False), learning_starts=2)).recorded


def test_layers_in_bfloat16_are_replayed(monkeypatch):
    monkeypatch.setattr(mlp, "has_fast_bfloat16", lambda _: True)
    monkeypatch.setattr(mlp, "BFLOAT16_WORTHWHILE", 1)
    assert compare(lambda: agent(IQL), tolerance=0.02).recorded


class Scaled(BC.objective_class):
    factor = 1.0

    def scale(self, batch):
        return self.factor

    def losses(self, batch, **how):
        losses, statistics = super().losses(batch, **how)
        factor = self.scale(batch)
        return type(losses)(*(factor * loss for loss in losses)), statistics


class Counting(Scaled):
    def after_step(self, statistics):
        self.factor += 1


class Branching(Scaled):
    def scale(self, batch):
        return 5.0 if batch.features[0, 0, 0] > 0 else 1.0


class Drawing(Scaled):
    def scale(self, batch):
        return random.random()


@pytest.mark.parametrize(("objective", "cause"), [(Counting, "assigns"), (Branching, "reads")])
def test_an_objective_that_breaks_the_rules_learns_in_plain_torch(objective, cause):
    assert cause in compare(lambda: agent(agent_for(objective))).obstacle


def test_an_objective_that_draws_from_python_is_not_replayed():
    problem = agent(agent_for(Drawing)).learn(UPDATES).learner.problem
    assert "same each time" in problem.tapes.obstacle
    assert problem.updates == problem.objective.progress.updates == UPDATES


def test_an_attribute_that_is_changed_between_runs_takes_effect():
    assert compare(
        lambda: agent(agent_for(Scaled)), lambda one: setattr(one.learner.objective, "factor", 9)
    ).recorded


def test_a_copy_does_not_replay_into_the_original():
    problem = agent(IQL).learn(2).learner.problem
    problem.statistics = problem._fresh = {}
    problem.feed = None
    assert not copy.deepcopy(problem).tapes.recorded
