import os
import signal
from pathlib import Path

import numpy as np
import pytest

from dualrl_agents import BC
from dualrl_agents.networks.stacking import Stack
from dualrl_plugins import Dataset, load_model, sweep
from dualrl_plugins.runs.folder import RunFolder
from dualrl_plugins.sweeps.grid import expand
from dualrl_plugins.sweeps.stacks import plan_stacks

RUNS = {"agent": "iql", "env": "CartPole-v1", "dataset": "random:200", "timesteps": 12, "seeds": 2}
RUNS |= {"log_every": 3, "eval_every": 6, "eval_episodes": 1, "batch_size": 8, "policy_kwargs.net_arch": [8]}
STATES = np.random.default_rng(0).normal(0, 0.05, (5, 4)).astype(np.float32)


@pytest.fixture
def stretches(monkeypatch):
    """The size of the stack, and the timestep that it reached, for each stretch."""
    seen, learn_until = [], Stack.learn_until

    def record(self, timestep):
        learn_until(self, timestep)
        seen.append((len(self.agents), timestep))

    monkeypatch.setattr(Stack, "learn_until", record)
    return seen


def run(config, out, **options):
    return sweep(RUNS | config, out, workers=0, report=False, **options)


def assert_same(results, others):
    for one, other in zip(results.runs, others.runs, strict=True):
        assert one.folder.read_config() == other.folder.read_config()
        for row, other_row in zip(one.folder.read_metrics(), other.folder.read_metrics(), strict=True):
            learned = {name: value for name, value in row.items() if not name.startswith("time/")}
            assert row.keys() == other_row.keys() and "train/objective" in row
            assert {name: other_row[name] for name in learned} == pytest.approx(learned, rel=2e-3, abs=1e-4)
        chances = [load_model(each.folder.path).action_probabilities(STATES) for each in (one, other)]
        np.testing.assert_allclose(*chances, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        ({"grid": {"expectile": [0.6, 0.9]}}, {4}),
        ({"agent": "dual-v", "grid": {"gamma": [0.9, 0.99]}, "log_every": 4, "eval_every": 8}, {2}),
    ],
)
def test_stacked_runs_leave_what_they_would_alone(tmp_path, stretches, config, sizes):
    alone = run(config, tmp_path / "alone", stack=False)
    assert not stretches
    assert_same(run(config, tmp_path / "stacked"), alone)
    assert {size for size, _ in stretches} == sizes


def test_a_signal_saves_every_run_and_the_stack_goes_on(tmp_path, stretches, monkeypatch):
    whole, learn_until = run({}, tmp_path / "whole"), Stack.learn_until

    def signal_at_6(self, timestep):
        learn_until(self, timestep)
        if timestep == 6:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Stack, "learn_until", signal_at_6)
    with pytest.raises(KeyboardInterrupt):
        run({}, tmp_path / "stopped")
    assert [load_model(file).num_timesteps for file in tmp_path.glob("stopped/*/*/model.zip")] == [6, 6]
    stretches.clear()
    assert_same(run({}, tmp_path / "stopped"), whole)
    assert stretches == [(2, 9), (2, 12)]


def test_a_run_that_diverges_costs_no_other_of_its_stack(tmp_path):
    with pytest.warns(UserWarning, match="go on alone"):
        results = run({"seeds": 1, "grid": {"learning_rate": [0.001, 1e30]}}, tmp_path)
    sound, diverged = results.runs
    assert "diverged" in diverged.error and sound.curve("step")[0].tolist() == [3, 6, 9, 12]


def test_each_run_is_charged_its_share_of_the_time(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("time.process_time", lambda: clock[0])
    monkeypatch.setattr(RunFolder, "flush", lambda _: clock.__setitem__(0, clock[0] + 100))
    learn_until = Stack.learn_until
    monkeypatch.setattr(
        Stack, "learn_until", lambda *given: learn_until(*given) or clock.__setitem__(0, clock[0] + 1)
    )
    assert [each.result["time/learning_cpu_seconds"] for each in run({}, tmp_path).runs] == [2, 2]


@pytest.mark.parametrize(
    "config",
    [
        {"agent": "dual-v", "solver": "orthogonal"},
        {"policy_kwargs.net_arch": [1024, 1024], "batch_size": 256, "agent": "bc", "timesteps": 1},
    ],
)
def test_runs_that_gain_nothing_take_turns(tmp_path, stretches, config, recwarn):
    assert not run(config, tmp_path).failures and not stretches
    assert not [warning for warning in recwarn if "alone" in str(warning.message)]


def test_an_agent_with_a_step_of_its_own_is_not_stacked():
    own = type("Own", (BC,), {"_train": lambda self: BC._train(self)})
    log = Dataset.collect("CartPole-v1", n_steps=20)
    usual, custom = (cls("MlpPolicy", dataset=log, batch_size=8).max_stacked for cls in (BC, own))
    assert usual > custom == 1


@pytest.mark.parametrize(
    ("config", "workers", "sizes"),
    [
        ({"seeds": 8}, 1, [8]),
        ({"seeds": 8}, 3, [2, 3, 3]),
        ({"seeds": 20}, 1, [10, 10]),
        ({"grid": {"temperature": [1, 0.5]}}, 1, [4]),
        ({"grid": {"batch_size": [8, 16]}}, 1, [2, 2]),
        ({"wandb": "project"}, 1, [1, 1]),
        ({"online": True}, 1, [1, 1]),
    ],
)
def test_the_plan_stacks_like_runs_and_leaves_no_worker_idle(config, workers, sizes):
    runs = [job.settings for job in expand(RUNS | config, Path("runs"))]
    assert sorted(map(len, plan_stacks(runs, workers))) == sizes
