import copy
import io

import numpy as np
import pytest
import torch

from dualrl_agents import CDPO, HUCRL
from dualrl_plugins import MPC, Backprop, Dataset, Ensemble
from dualrl_plugins.models import ensemble, members
from dualrl_plugins.nn.replays import Replays, Snapshot
from dualrl_plugins.solvers import actor_critic


class Line(Snapshot):
    def __init__(self, slope, squares=False):
        self.slope, self.squares = torch.tensor(slope), squares

    def __call__(self, x):
        return self.slope * (x * x if self.squares else x)


def switched_on(*generators):
    replays = Replays(*generators)
    replays.is_on = True
    return replays


def test_new_tensors_share_a_tape_and_a_new_constant_or_shape_gets_its_own():
    replays, calls = switched_on(), []

    def work(line, x):
        calls.append(1)
        return line(x)

    for line, size in (Line(2.0), 3), (Line(5.0), 3), (Line(5.0, True), 3), (Line(7.0), 4), (Line(9.0), 3):
        x = torch.arange(size) + line.slope
        torch.testing.assert_close(replays(work, line, x), line(x))
    assert len(calls) == 3


def test_recording_changes_neither_the_state_nor_the_draws():
    def totals(is_on):
        generator, total = torch.Generator().manual_seed(0), torch.zeros(3)
        replays = Replays(generator)
        replays.is_on = is_on

        def work(scale):
            total.add_(scale * torch.randn(3, generator=generator))

        for scale in range(3):
            replays(work, torch.tensor(scale + 1.0))
        assert len(replays.recorded) == is_on
        return total

    torch.testing.assert_close(totals(True), totals(False))


def test_work_that_reads_a_tensor_back_is_done_once_by_torch():
    replays, total = switched_on(), torch.zeros(())

    def work(x):
        return float(total.add_(x))

    assert [replays(work, torch.tensor(x)) for x in (1.0, 2.0)] == [1, 3]
    assert "reads a tensor back" in replays.obstacle


@pytest.fixture
def record_from(monkeypatch):
    def change(count):
        for module in ensemble, actor_critic:
            monkeypatch.setattr(module, "WORTH_RECORDING", count)

    return change


def build(cls, env, **settings):
    small = {
        "model": Ensemble(3, [16, 16], 0.5, min_first_updates=5),
        "policy_kwargs": {"net_arch": [16, 16]},
        "batch_size": 16,
        "learning_starts": 30,
        "replan_every": 2,
    }
    return cls("MlpPolicy", env, seed=0, **small | settings)


def outcome(agent):
    observations = agent.replay.data.observations.numpy()
    return agent.values(observations), agent.predict(observations[:3], deterministic=True)[0]


@pytest.mark.parametrize(
    ("cls", "env", "settings"),
    [
        (CDPO, "InvertedPendulum-v5", {"eta": lambda remaining: 0.002 + 0.02 * remaining}),
        (CDPO, "CartPole-v1", {"solver": MPC(2, 16, 2, horizon=2, updates_per_step=1)}),
        (HUCRL, "Pendulum-v1", {"solver": Backprop(horizon=2)}),
    ],
)
def test_replayed_planning_is_torchs(cls, env, settings, record_from, monkeypatch):
    monkeypatch.setattr(members, "has_fast_bfloat16", lambda device: False)  # whose rounding would grow
    eager = build(cls, env, **settings).learn(37)
    expected = outcome(eager)
    record_from(0)
    replayed = build(cls, env, **settings).learn(37)
    assert not eager.planner.replays.recorded and 0 < len(replayed.planner.replays.recorded) <= 8
    assert replayed.planner.replays.obstacle is None
    for ours, theirs in zip(outcome(replayed), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("bfloat16", [False, True])
def test_a_replayed_run_resumes_bit_for_bit_and_can_be_copied(bfloat16, record_from, monkeypatch):
    monkeypatch.setattr(members, "has_fast_bfloat16", lambda device: bfloat16)
    record_from(5)
    data = Dataset.collect("Pendulum-v1", n_steps=40, seed=0)
    agent = build(CDPO, None, dataset=data, solver=Backprop(horizon=2)).learn(5)
    agent.save(file := io.BytesIO())
    file.seek(0)
    assert agent.planner.replays.recorded and not copy.deepcopy(agent.planner.replays).recorded
    resumed = CDPO.load(file, dataset=data)
    np.testing.assert_equal(*(outcome(one.learn(4, reset_num_timesteps=False)) for one in (agent, resumed)))


def test_a_subclass_is_not_replayed(record_from):
    class Own(Backprop):
        pass

    record_from(0)
    assert not build(CDPO, "Pendulum-v1", solver=Own(horizon=1)).learn(31).planner.replays.recorded


def test_a_reward_function_of_the_users_is_called_in_every_update(record_from):
    calls = []

    def reward(observations, actions, following):
        calls.append(1)
        return following[:, 0]

    record_from(0)
    model = Ensemble(3, [16], 0.5, min_first_updates=5, reward=reward)
    agent = build(CDPO, "Pendulum-v1", model=model, solver=Backprop(horizon=1)).learn(36)
    assert not agent.planner.replays.recorded and len(calls) >= 4 * 4  # replannings, and updates in each
