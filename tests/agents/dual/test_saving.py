import io
import json
import os
import pickle
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import BaseCallback

from dualrl_agents import ILQ, Agent, DualQ, DualV
from dualrl_plugins import Dataset, DualSolver, get
from dualrl_plugins.core import archive
from dualrl_plugins.data.replay import map_leaves
from dualrl_plugins.runs.saved import home_env, load_model


def saved(agent, **how):
    agent.save(file := io.BytesIO(), **how)
    return file


def edited(agent, edit):
    edit(contents := archive.read(saved(agent)))
    archive.write(file := io.BytesIO(), contents)
    return file


def assert_same_state(one, other):
    members = [zipfile.ZipFile(saved(agent)) for agent in (one, other)]
    for name in (archive.DESCRIPTION, archive.TENSORS):
        assert members[0].read(name) == members[1].read(name)


@pytest.mark.parametrize("cls", [DualV, DualQ, ILQ])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("table", {}),
        ("table", {"solver": "semi_gradient"}),
        ("tuple table", {"solver": "full_gradient"}),
        ("discrete", {"divergence": "kl"}),
        ("continuous", {"learning_rate": lambda left: 0.01 * left**2}),
        ("dict", {"solver": get("solver", "orthogonal")(eta=0.7)}),
    ],
)
def test_saving_between_two_learn_calls_changes_nothing(tiny_agent, cls, kind, settings):
    straight, paused = (tiny_agent(cls, kind, **settings).learn(5) for _ in range(2))
    resumed = cls.load(saved(paused), dataset=paused.dataset)
    for agent in (straight, paused, resumed):
        agent.learn(6, reset_num_timesteps=False)
    assert_same_state(straight, paused)
    assert_same_state(straight, resumed)


class Heavy(DualSolver):
    velocity = None

    def step(self, problem):
        losses = problem.losses(through_successors=False)
        slopes = problem.gradients(losses.current + losses.auxiliary)
        self.velocity = [0.9 * v + g for v, g in zip(self.velocity or slopes, slopes, strict=True)]
        problem.apply([v.clone() for v in self.velocity])

    def state_dict(self):
        return {"velocity": self.velocity}

    def load_state_dict(self, state):
        self.velocity = state["velocity"]


def test_a_solver_goes_on_with_its_own_state(tiny_agent):
    straight = tiny_agent(DualV, "continuous", solver=Heavy()).learn(5)
    resumed = DualV.load(saved(straight), dataset=straight.dataset, solver=Heavy())
    assert_same_state(*(agent.learn(6, reset_num_timesteps=False) for agent in (straight, resumed)))


def test_start_states_drawn_from_the_env_are_kept(tiny_agent, noise_env):
    rows = np.random.default_rng(0).uniform(size=(2, 30, 3)).astype(np.float32)
    data = Dataset(rows[0], np.zeros(30, int), np.ones(30), rows[1])
    settings = {"dataset": data, "seed": None, "solver": "full_gradient", "telescope": False}
    agent = tiny_agent(DualV, "discrete", **settings).learn(3)
    resumed = DualV.load(saved(agent), noise_env("discrete")[1], data)
    assert_same_state(resumed.learn(3), agent.learn(3))


@pytest.mark.parametrize("solver", ["exact", "semi_gradient"])
@pytest.mark.parametrize("change", [{"alpha": 3.0}, {"divergence": "kl"}, {"gamma": 0.3}])
def test_a_finished_table_learns_again_under_new_settings(tiny_agent, solver, change):
    settings = {"solver": solver, "alpha": 0.5, "gamma": 0.7}
    agent = tiny_agent(DualV, "table", **settings).learn(500)
    changed = DualV.load(saved(agent), dataset=agent.dataset, **change).learn(500)
    expected = tiny_agent(DualV, "table", **settings | change).learn(500).policy.table
    np.testing.assert_allclose(changed.policy.table, expected, atol=1e-3)
    assert not np.allclose(agent.policy.table, expected, atol=1e-3)


def test_networks_take_up_a_new_alpha(tiny_agent, same_policy):
    agent = tiny_agent(DualV, "continuous", alpha=0.5).learn(3)
    same, changed = (DualV.load(saved(agent), dataset=agent.dataset, alpha=a).learn(3) for a in (0.5, 50))
    assert same_policy(same, agent.learn(3)) and not same_policy(changed, agent)


def test_an_interrupted_run_keeps_its_planned_schedule(tiny_agent):
    class Stop(BaseCallback):
        def _on_step(self):
            return self.num_timesteps < 7

    stopped = tiny_agent(DualV, "continuous").learn(20, Stop())
    resumed = DualV.load(saved(stopped, include=["replay_buffer"])).learn(13, reset_num_timesteps=False)
    assert_same_state(resumed, tiny_agent(DualV, "continuous").learn(20))


@pytest.mark.parametrize("kind", ["table", "discrete"])
def test_supplementary_data_is_saved_on_request(tiny_agent, noise_env, kind):
    others = Dataset.collect(noise_env(kind)[1], n_steps=50, seed=1)
    agent = tiny_agent(ILQ, kind, supplementary=others).learn(4)
    resumed = ILQ.load(saved(agent, include=["replay_buffer"]))
    np.testing.assert_equal(resumed.supplementary.actions, others.actions)
    assert_same_state(resumed.learn(4), agent.learn(4))
    if kind == "discrete":
        with pytest.raises(ValueError, match="supplementary="):
            ILQ.load(saved(agent), dataset=agent.dataset).learn(1)


def test_unrelated_demonstrations_are_not_chained_by_saving(tiny_agent):
    pairs = Dataset(np.float32([[0, 1, 2], [3, 4, 5]]), [0, 1])
    loaded = ILQ.load(saved(tiny_agent(ILQ, "discrete", dataset=pairs), include=["replay_buffer"]))
    assert len(loaded.dataset) == 2 and loaded.dataset.next_observations is None


@pytest.mark.parametrize("kind", ["table", "dict"])
def test_an_online_run_goes_on_with_what_it_collected(tiny_agent, noise_env, kind):
    agent = tiny_agent(DualQ, kind, dataset=None).learn(20)
    assert len(DualQ.load(saved(agent)).replay) == 0
    resumed = DualQ.load(saved(agent, include=["replay_buffer"]), noise_env(kind)[1])
    np.testing.assert_equal(resumed.replay.collected(), agent.replay.collected())
    assert len(resumed.learn(5, reset_num_timesteps=False).replay) == resumed.num_timesteps == 25


def test_a_setting_that_is_code_must_be_passed_again(tiny_agent, same_policy):
    class Mine(get("divergence", "kl")):
        pass

    agent = tiny_agent(DualV, "discrete", divergence=Mine()).learn(2)
    with pytest.raises(ValueError, match=r"load\(path, divergence=...\)"):
        DualV.load(saved(agent))
    assert same_policy(DualV.load(saved(agent), divergence=Mine()), agent)


def test_a_moved_model_remembers_its_env(tmp_path):
    env = gym.make("FrozenLake8x8-v1", is_slippery=False, max_episode_steps=7)
    DualV("TabularPolicy", env).save(path := tmp_path / "moved.zip")
    load_model(path).save(path)
    home = home_env(path, load_model(path))
    assert (home.spec.kwargs, home.spec.max_episode_steps) == (env.spec.kwargs, 7)

    DualV("TabularPolicy", gym.make("FrozenLake-v1", is_slippery=object())).save(path)
    with pytest.raises(ValueError, match="is_slippery"):
        home_env(path, load_model(path))

    archive.write(path, archive.read(path) | {"env_id": "this:Zen-v0", "unstored_env_kwargs": []})
    with pytest.raises(ValueError, match="module 'this'"):
        home_env(path, load_model(path))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda file: file.update(format_version=99), "Upgrade"),
        (lambda file: file["settings"]["divergence"].update({"name": "x", "from": "far"}), "Install far"),
        (lambda file: file["settings"].update(colour=1), "colour"),
        (lambda file: file["settings"].update(policy_kwargs={"class": "system"}), "damaged"),
        (lambda file: file.pop("spaces"), "damaged"),
        (lambda file: file.update(state=3), "damaged"),
        (lambda file: file["state"].update(problem=None), "damaged"),
        (lambda file: file["policy"].popitem(), "damaged"),
        (lambda file: file["generators"].update(numpy=[]), "damaged"),
    ],
)
@pytest.mark.parametrize("kind", ["table", "discrete"])
def test_a_file_that_cannot_be_used_says_why(tiny_agent, kind, edit, cause):
    with pytest.raises(ValueError, match=cause):
        DualV.load(edited(tiny_agent(DualV, kind).learn(1), edit))


def test_damaged_bytes_never_load_as_another_model(tiny_agent, same_policy):
    agent, rng = tiny_agent(DualV, "table").learn(1), np.random.default_rng(0)
    content = saved(agent).getvalue()
    for place in [*rng.integers(len(content), size=20), *range(len(content) - 150, len(content), 3)]:
        with pytest.raises(ValueError, match="damaged"):
            DualV.load(io.BytesIO(content[:place]))
        flipped = bytearray(content)
        flipped[place] ^= 0xFF
        try:
            assert same_policy(DualV.load(io.BytesIO(flipped)), agent)
        except ValueError as error:
            assert "damaged" in str(error)


def test_the_class_and_the_spaces_are_checked(tiny_agent, tmp_path):
    file = saved(tiny_agent(DualV, "table"))
    assert type(Agent.load(file)) is DualV
    with pytest.raises(ValueError, match=r"Use DualV\.load"):
        DualQ.load(file)
    with pytest.raises(ValueError, match="observation_space"):
        DualV.load(file, "Taxi-v4")
    with pytest.raises(FileNotFoundError, match="no model"):
        DualV.load(tmp_path / "absent")


def test_a_file_holds_no_pickle(tiny_agent, monkeypatch):
    file = saved(tiny_agent(DualQ, "continuous").learn(2), include=["replay_buffer"])
    for module, name in ((pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")):
        monkeypatch.delattr(module, name)
    assert zipfile.ZipFile(file).namelist() == ["agent.json", "tensors.safetensors"]
    assert json.loads(zipfile.ZipFile(file).read("agent.json"))["format_version"] == archive.FORMAT_VERSION
    assert DualQ.load(file).num_timesteps == 2


def test_a_failed_save_leaves_the_old_file(tiny_agent, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    agent = tiny_agent(DualV, "discrete")
    agent.learn(1).save(tmp_path / "agent")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        agent.learn(3).save(tmp_path / "agent")
    assert [path.name for path in tmp_path.iterdir()] == ["agent.zip"]
    assert DualV.load(tmp_path / "agent").num_timesteps == 1


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
@pytest.mark.parametrize("kind", ["tuple table", "continuous", "image", "dict"])
def test_an_exported_policy_acts_as_predict_does(tiny_agent, tmp_path, kind, suffix):
    agent, path = tiny_agent(DualV, kind).learn(20), tmp_path / f"policy{suffix}"
    agent.export(path)
    if suffix == ".onnx":
        session = pytest.importorskip("onnxruntime").InferenceSession(path)

        def run(batch):
            return session.run(["actions"], batch if kind == "dict" else {"observations": batch})[0]
    else:
        module = torch.export.load(path).module()

        def run(batch):
            return module(map_leaves(torch.tensor, batch)).numpy()

    for count in (1, 30):
        batch = map_leaves(lambda leaf, count=count: leaf[:count], agent.dataset.observations)
        np.testing.assert_allclose(run(batch), agent.predict(batch, deterministic=True)[0], atol=1e-5)


def bandit(reward, rows, cost=1.0):
    states = np.random.default_rng(0).uniform(size=(rows, 3)).astype(np.float32)
    return Dataset(
        states,
        np.arange(rows) % 2,
        np.full(rows, reward),
        states,
        costs=np.full(rows, cost),
        initial_observations=states,
    )


@pytest.mark.parametrize(("reward", "rows"), [(9.0, 50), (1.5, 50), (-1e-3, 50), (-1e-3, 300)])
def test_values_follow_the_rewards_of_a_dataset_given_on_loading(reward, rows):
    settings = {"gamma": 0.5, "policy_kwargs": {"net_arch": [8]}, "batch_size": 16, "learning_rate": 0.01}
    agent, other = (
        DualQ("MlpPolicy", dataset=bandit(1.0, 200), seed=0, **settings).learn(5),
        bandit(reward, rows),
    )
    loaded = DualQ.load(saved(agent), dataset=other).learn(400)
    assert loaded.values(other.observations).mean() == pytest.approx(reward / (1 - 0.5), rel=0.1)


def test_expected_costs_follow_a_dataset_in_other_units():
    settings = {"gamma": 0.5, "policy_kwargs": {"net_arch": [8]}, "batch_size": 16, "learning_rate": 0.01}
    agent = DualV("MlpPolicy", dataset=bandit(1.0, 50), budget=3, seed=0, **settings).learn(5)
    loaded = DualV.load(saved(agent), dataset=bandit(1.0, 50, cost=1e-6), budget=3e-6).learn(500)
    assert loaded.expected_costs[0] == pytest.approx(2e-6, rel=0.1)


def test_a_loaded_agent_takes_another_batch_size(tiny_agent, noise_env):
    agent = tiny_agent(DualQ, "discrete", dataset=None).learn(15)
    loaded = DualQ.load(saved(agent), noise_env("discrete")[1], batch_size=4).learn(13)
    assert 0 < loaded._metrics()["train/effective_sample_size"] <= 1


def test_agents_do_not_share_a_solver(tiny_agent, same_policy):
    solver = Heavy()
    assert same_policy(*(tiny_agent(DualV, "continuous", solver=solver).learn(3) for _ in range(2)))
