"""What a model file keeps to itself, and what `load` compares and replaces."""

import io
import zipfile
from dataclasses import dataclass
from typing import Literal

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv

from dualrl_agents import CDPO, PSRL, Agent, Options
from dualrl_plugins import Dataset, Dirichlet, Ensemble, evaluate, hookimpl, register
from dualrl_plugins.core import archive, registry
from dualrl_plugins.runs.saved import home_env, load_model

SECRET = "made-up-secret"


@dataclass(frozen=True, kw_only=True)
class IdleOptions(Options):
    dsn: str = "default-" + SECRET
    headers: dict | None = None
    mode: Literal["slow", "fast"] = "slow"
    side: str = "left"
    flag: bool | None = None
    steps: OnlyForTypeChecking = 3  # noqa: F821

    def __post_init__(self):
        super().__post_init__()
        self.check_choice("side", "left", "right")


class Idle(Agent):
    options_class = IdleOptions

    def _setup_model(self):
        pass

    def _train(self):
        pass


class Remote(Dirichlet):
    def __init__(self, url="", retries: OnlyForTypeChecking = 1):  # noqa: F821
        super().__init__()
        self.url, self.retries = url, retries


@pytest.fixture
def plugin(monkeypatch):
    class Plugin:
        @hookimpl
        def dualrl_models(self):
            return {"remote": Remote}

    host = registry.Host()
    monkeypatch.setattr(registry, "host", lambda: host)
    register(Plugin())


def saved(agent, **how):
    agent.save(file := io.BytesIO(), **how)
    return file


def edited(agent, edit):
    edit(contents := archive.read(saved(agent)))
    archive.write(file := io.BytesIO(), contents)
    return file


def shared_text(agent):
    return zipfile.ZipFile(saved(agent)).read("agent.json").decode() + repr(agent.config)


@pytest.mark.parametrize("value", [SECRET, [1, SECRET], {"Authorization": SECRET}, {SECRET: 1}])
def test_an_envs_text_stays_out_and_is_asked_for_by_name(value, tmp_path, monkeypatch):
    spec = gym.envs.registration.EnvSpec(
        "Remote-v0", lambda **_: CartPoleEnv(), kwargs={"token": "registered-" + SECRET}
    )
    monkeypatch.setitem(gym.registry, spec.id, spec)
    agent = CDPO("MlpPolicy", gym.make(spec.id, access=value, size=3))
    assert SECRET not in shared_text(agent)
    agent.save(path := tmp_path / "model.zip")
    with pytest.raises(ValueError, match="took access,"):
        home_env(path, load_model(path))
    made = home_env(path, load_model(path), {"access": value})
    assert made.spec.kwargs == spec.kwargs | {"access": value, "size": 3}


def test_text_that_an_older_file_holds_is_used_but_not_passed_on():
    def make_old(contents):
        del contents["inferred_spaces"]
        contents["env_kwargs"] = {"key": SECRET, "map_name": "4x4"}

    agent = CDPO.load(edited(CDPO("TabularPolicy", "FrozenLake-v1"), make_old))
    assert agent.env_kwargs["key"] == SECRET and SECRET not in shared_text(agent)
    assert CDPO.load(saved(agent)).unstored_env_kwargs == ["key"]


def test_a_parts_text_stays_out_and_is_asked_for_by_name(plugin):
    agent = CDPO("TabularPolicy", "FrozenLake-v1", model=Remote(SECRET))
    assert SECRET not in shared_text(agent)
    with pytest.raises(ValueError, match=r"'url'.*load\(path, model=...\)"):
        CDPO.load(saved(agent))
    assert CDPO.load(saved(agent), model=Remote(SECRET)).model.url == SECRET
    assert (
        CDPO.load(saved(CDPO("TabularPolicy", "FrozenLake-v1", model=Remote(retries=5)))).model.retries == 5
    )


@pytest.mark.parametrize("given", [{"dsn": SECRET}, {"headers": {"key": SECRET}}, {"headers": {SECRET: 1}}])
def test_an_agents_own_text_stays_out_and_its_choices_stay_in(given):
    agent = Idle("MlpPolicy", "CartPole-v1", mode="fast", side="right", **given)
    assert SECRET not in shared_text(agent)
    with pytest.raises(ValueError, match=f"load\\(path, {next(iter(given))}="):
        Idle.load(saved(agent))
    assert Idle.load(saved(agent), **given).options == agent.options


def test_custom_objects_may_be_zero_or_none():
    file = saved(Idle("MlpPolicy", "CartPole-v1", flag=True, learning_rate=0.1))
    zoo = {"learning_rate": 0.0, "clip_range": lambda _: 0.0}
    options = Idle.load(file, custom_objects={"gamma": 0.0, "steps": 0, "flag": None} | zoo).options
    assert (options.gamma, options.steps, options.flag, options.learning_rate) == (0, 0, None, 0.1)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Idle("MlpPolicy", "CartPole-v1", steps=7).save("~/model")
    assert (tmp_path / "model.zip").exists() and Idle.load("~/model").options.steps == 7


@pytest.mark.parametrize(
    ("settings", "idle"),
    [
        ({}, {"policy_kwargs": {"net_arch": [8]}}),
        ({}, {"batch_size": 8}),
        ({}, {"learning_rate": 0.1}),
        ({"conservative": False}, {"eta": 0.5}),
        ({"eta": 0}, {"n_models": 3}),
    ],
)
def test_a_setting_with_no_effect_is_refused_unless_a_file_holds_it(settings, idle):
    agent, (name,) = CDPO("TabularPolicy", "FrozenLake-v1", **settings), idle
    with pytest.raises(ValueError, match=f"{name} has no effect"):
        CDPO("TabularPolicy", "FrozenLake-v1", **settings | idle)
    with pytest.raises(ValueError, match=f"{name} has no effect"):
        CDPO.load(saved(agent), **idle)
    loaded = CDPO.load(edited(agent, lambda file: file["settings"].update(idle)))
    assert repr(loaded.options) == repr(agent.options)  # parts are equal only to themselves


def test_stated_bounds_are_compared():
    narrow = gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(-1), np.float32(1))
    agent = Idle("MlpPolicy", narrow)
    for use in (agent.set_env, lambda env: evaluate(agent, env), lambda env: Idle.load(saved(agent), env)):
        with pytest.raises(ValueError, match="action_space"):
            use("Pendulum-v1")


def bare_log(env):
    log = Dataset.collect(env, n_steps=300)
    return Dataset(log.observations, log.actions, log.rewards, log.next_observations, log.terminations)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "FrozenLake8x8-v1", "Blackjack-v1"])
@pytest.mark.filterwarnings("ignore:.*beyond the states")
def test_inferred_bounds_give_way_to_the_logs_own_env(env):
    agent = Idle("MlpPolicy", dataset=bare_log(env))
    loaded = Idle.load(saved(Idle.load(saved(agent, include=["replay_buffer"]), env)), env)
    assert (
        loaded.action_space == agent.action_space and loaded.observation_space != loaded.env.observation_space
    )
    np.testing.assert_equal(*(evaluate(each, env, 1).returns for each in (agent, loaded)))


def test_inferred_spaces_still_refuse_what_cannot_work():
    narrow = gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(-1), np.float32(1))
    with pytest.raises(ValueError, match="action_space"):
        Idle("MlpPolicy", dataset=bare_log("Pendulum-v1")).set_env(narrow)
    file = saved(Idle("MlpPolicy", dataset=Dataset([0, 1], [0, 1])))
    with pytest.raises(ValueError, match="only its log's states"):
        Idle.load(file, "FrozenLake-v1").learn(1)
    with pytest.raises(ValueError, match="actions that are not in"):
        Idle.load(file, dataset=Dataset([0, 1], [0, 2]))


def test_keys_keep_the_order_that_the_model_learned_with():
    def env(order):
        space = spaces.Dict([(key, spaces.Box(-9, 9, (2,))) for key in order])
        return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda _: space.sample(), space)

    agent, rng = Idle("MultiInputPolicy", env("za")), np.random.default_rng(0)
    batch = {key: rng.normal(size=(9, 2)).astype(np.float32) for key in "az"}
    loaded = Idle.load(saved(agent), env("az")).learn(3)
    np.testing.assert_equal(*(each.predict(batch, deterministic=True)[0] for each in (loaded, agent)))
    with pytest.raises(ValueError, match="observation_space"):
        Idle("MultiInputPolicy", env("az")).set_parameters(saved(agent))


@pytest.mark.parametrize(
    "space", [spaces.MultiDiscrete([4, 4], np.int32), spaces.Discrete(4, dtype=np.int32)]
)
def test_narrow_integers_load_as_they_were(space):
    env = gym.wrappers.TransformObservation(gym.make("FrozenLake-v1"), lambda _: space.sample(), space)
    assert Idle.load(saved(Idle("TabularPolicy", env)), env).observation_space == space


LAKE = gym.make("FrozenLake-v1")
GOOD = Dataset.uniform(LAKE, 5000)


def changed(rewards=GOOD.rewards, following=GOOD.next_observations):
    fields = GOOD.observations, GOOD.actions, rewards, following, GOOD.terminations
    return Dataset(*fields, initial_observations=GOOD.initial_observations)


@pytest.mark.parametrize("cls", [CDPO, PSRL])
@pytest.mark.parametrize(
    ("first", "second", "settings"),
    [
        (changed(following=GOOD.observations), GOOD, {}),
        (GOOD, changed(10 * GOOD.rewards), {}),
        (GOOD, GOOD, {"gamma": 0.5}),
    ],
)
def test_a_table_loaded_with_other_data_or_settings_learns_as_a_fresh_one(cls, first, second, settings):
    file = saved(cls("TabularPolicy", LAKE, dataset=first, seed=0).learn(5))
    loaded = cls.load(saved(cls.load(file)), LAKE, second, **settings)
    fresh = cls("TabularPolicy", LAKE, dataset=second, **settings)
    for agent in (loaded, fresh):
        agent.set_random_seed(1)
        agent.learn(5)
    np.testing.assert_equal(loaded.model.state_dict(), fresh.model.state_dict())
    np.testing.assert_allclose(
        loaded.values(np.arange(16)), fresh.values(np.arange(16)), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize("first", [None, changed(-GOOD.rewards)])
def test_what_a_table_collected_outlives_each_dataset(first):
    agent = CDPO("TabularPolicy", LAKE, dataset=first, online=True, seed=0).learn(70)
    for dataset in (changed(2 * GOOD.rewards), GOOD):
        agent = CDPO.load(saved(agent), dataset=dataset, online=False).learn(1)
        assert agent.model.counts.visits.sum() == agent.context.n_observed == len(GOOD) + 70
    assert (agent.model.counts.lowest, agent.model.counts.highest) == (0, 1)


def test_an_ensemble_loaded_with_other_data_learns_its_units():
    def paying(reward):
        states = np.random.default_rng(0).normal(size=(60, 2)).astype(np.float32)
        return Dataset(states, np.arange(60) % 2, np.full(60, reward), states)

    small = {
        "model": Ensemble(2, [4], pessimism=0),
        "policy_kwargs": {"net_arch": [4]},
        "batch_size": 8,
        "gamma": 0.5,
    }
    agent = CDPO("MlpPolicy", dataset=paying(1.0), seed=0, **small).learn(1)
    loaded = CDPO.load(saved(agent), dataset=paying(50.0))
    assert loaded.values([0, 0]) == agent.values([0, 0])
    assert loaded.learn(1).values([0, 0]) == pytest.approx(100, rel=0.1)
    assert (
        loaded.planner.tie.clone.net.weight_0 == agent.policy.actor.net.weight_0
    ).all()  # no clone replaced it
