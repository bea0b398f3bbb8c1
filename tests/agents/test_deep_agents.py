import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import KVWriter, Logger

from dualrl_agents import CDPO, HUCRL, PSRL
from dualrl_agents.model_based.visits import Visits
from dualrl_plugins import MPC, Backprop, Dataset, Dyna, Ensemble
from dualrl_plugins.core.checks import DivergenceError

STATES = np.random.default_rng(0).uniform(-1, 1, (6, 3)).astype(np.float32)
CASES = [(CDPO, "dyna"), (CDPO, "backprop"), (CDPO, "mpc"), (PSRL, "mpc"), (HUCRL, "dyna"), (HUCRL, "mpc")]


def build(cls=CDPO, env="Pendulum-v1", solver="auto", **options):
    small = {
        "model": Ensemble(n_members=3, hidden=[16], updates_per_step=0.2, min_first_updates=5),
        "solver": MPC(lookahead=2, candidates=16, iterations=2) if solver == "mpc" else solver,
        "policy_kwargs": {"net_arch": [16]},
        "batch_size": 16,
        "learning_starts": 20,
        "replan_every": 4,
        "seed": 0,
    }
    return cls("MlpPolicy", env, **small | options)


def actions(agent):
    return agent.predict(STATES, deterministic=True)[0]


def logged(agent):
    """What the agent would write to its log now, but for the clock."""
    rows = []

    class Rows(KVWriter):
        def write(self, values, *_):
            rows.append({key: value for key, value in values.items() if not key.startswith("time/")})

    agent.set_logger(Logger(None, [Rows()]))
    agent.dump_logs()
    return rows[0]


def reloaded(agent, folder, include=None, **arguments):
    agent.save(folder / "agent", include=include)
    return type(agent).load(folder / "agent", **arguments)


@pytest.mark.parametrize(("cls", "solver"), CASES)
def test_offline_runs_resume_bit_for_bit(cls, solver, tmp_path):
    data = Dataset.collect(gym.make("Pendulum-v1"), n_steps=60, seed=0)
    whole = build(cls, None, solver, dataset=data).learn(15)
    resumed = reloaded(build(cls, None, solver, dataset=data).learn(6), tmp_path, dataset=data)
    resumed.learn(9, reset_num_timesteps=False)
    np.testing.assert_equal(actions(resumed), actions(whole))
    np.testing.assert_equal(resumed.values(STATES), whole.values(STATES))
    assert logged(resumed) == logged(whole)


@pytest.mark.parametrize(("cls", "solver"), CASES)
def test_a_loaded_agent_acts_and_plans_as_the_saved_one(cls, solver, tmp_path):
    agent = build(cls, solver=solver).learn(27)
    np.testing.assert_equal(actions(reloaded(agent, tmp_path)), actions(agent))
    loaded = reloaded(agent, tmp_path, ["replay_buffer"], env="Pendulum-v1")
    for each in (agent, loaded):
        each.set_random_seed(1)
        each.learn(9)
    np.testing.assert_equal(actions(loaded), actions(agent))


def test_an_agent_loaded_without_its_data_does_not_retrain_on_a_few_rows(tmp_path):
    agent = build().learn(30)
    loaded = reloaded(agent, tmp_path, env="Pendulum-v1").learn(20)
    np.testing.assert_equal(actions(loaded), actions(agent))


def test_metrics_are_logged_and_the_bound_holds_at_each_replanning():
    agent, seen = build(eta=0.01, learning_rate=0.01), []
    agent.learn(36, callback=lambda *_: seen.append(logged(agent)) or True)
    assert all(seen[-1][f"train/{key}"] > 0 for key in ("model_error", "disagreement", "kl", "kl_multiplier"))
    assert max(metrics.get("train/kl", 0) for metrics in seen) <= 2 * 0.01**2


def test_baselines_make_as_many_updates_as_cdpo():
    class Counting(Backprop):
        updates = 0

        def _improve(self, dynamics, count):
            self.updates += count
            super()._improve(dynamics, count)

    cases = [(CDPO, {}), (PSRL, {}), (HUCRL, {}), (CDPO, {"eta": 0, "reference": "least_squares"})]
    counts = [build(cls, solver=Counting(), **options).learn(24).planner.updates for cls, options in cases]
    assert counts == [2 * 4 * 1.5] * 4  # replannings, timesteps in each, and updates for a timestep


@pytest.mark.parametrize("solver", ["dyna", "mpc"])
def test_discrete_actions_and_several_envs(solver):
    env = make_vec_env("CartPole-v1", 3)
    agent = build(env=env, solver=solver, learning_starts=0).learn(30)
    assert logged(agent)["train/n_updates"] > 1 and set(agent.predict(env.reset())[0]) <= {0, 1}


def test_export_gives_what_predict_gives_or_refuses(tmp_path):
    agent = build().learn(24)
    agent.export(tmp_path / "policy.pt2")
    exported = torch.export.load(tmp_path / "policy.pt2").module()(torch.tensor(STATES))
    np.testing.assert_allclose(exported, actions(agent), atol=1e-6)
    with pytest.raises(ValueError, match="searches the model for each action"):
        build(solver="mpc").export(tmp_path / "plan.pt2")


class Breaks(gym.Wrapper):
    def __init__(self, fault):
        super().__init__(gym.make("Pendulum-v1"))
        self.fault, self.steps = fault, 0

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.steps += 1
        if self.steps > 25:
            if self.fault == "raises":
                raise ValueError("The motor fell off.")
            observation, reward = (
                (observation, np.nan) if self.fault == "reward" else (np.nan * observation, 0)
            )
        return observation, reward, *rest


@pytest.mark.parametrize(("fault", "message"), [("raises", "motor"), ("reward", "reward"), ("state", "NaN")])
def test_a_broken_env_loses_nothing(fault, message, tmp_path):
    agent = build(env=Breaks(fault))
    with pytest.raises(ValueError, match=message):
        agent.learn(40)
    loaded = reloaded(agent, tmp_path, ["replay_buffer"])
    assert len(loaded.replay) == 25
    np.testing.assert_equal(actions(loaded), actions(agent))


@pytest.mark.parametrize("solver", ["dyna", "mpc"])
def test_a_model_that_blows_up_loses_nothing(solver, tmp_path):
    agent = build(solver=solver).learn(24)
    before = actions(agent)
    agent = reloaded(agent, tmp_path, ["replay_buffer"], env="Pendulum-v1", learning_rate=1e6)
    with pytest.raises(DivergenceError, match="ensemble blew up"):
        agent.learn(20)
    loaded = reloaded(agent, tmp_path, ["replay_buffer"], env="Pendulum-v1", learning_rate=None)
    assert len(loaded.replay) == 28
    np.testing.assert_equal(actions(loaded), before)
    assert np.isfinite(actions(loaded.learn(8))).all()


@pytest.mark.parametrize(("env", "solver"), [("Pendulum-v1", "backprop"), ("CartPole-v1", "dyna")])
def test_rollouts_that_blow_up_leave_the_policy_as_it_was(env, solver):
    agent = build(
        env=env,
        solver=solver,
        model=Ensemble(hidden=[4], min_first_updates=5, reward=lambda s, a, t: t[:, 0] * np.nan),
    )
    before = agent.policy.actor.net.layers[0].clone()
    with pytest.raises(DivergenceError, match="Planning blew up"):
        agent.learn(30)
    assert torch.equal(agent.policy.actor.net.layers[0], before)


def test_what_shapes_learning_is_saved_even_by_default(tmp_path):
    agent = CDPO("MlpPolicy", "Pendulum-v1", solver=MPC(3, 32, passes=3), anneal_share=0.5)
    config = reloaded(agent, tmp_path).config
    assert config == agent.config and config["anneal_share"] == 0.5
    assert config["model"]["sparse_reward_bonus"] == 40
    assert [config["solver"][name] for name in ("lookahead", "candidates", "passes")] == [3, 32, 3]
    with pytest.raises(ValueError, match="anneal_share has no effect"):
        CDPO("TabularPolicy", "FrozenLake-v1", anneal_share=0.5)


@pytest.mark.parametrize(
    ("part", "name", "value"),
    [
        *(("model", name, 0.0) for name in ("state_margin", "reward_margin")),
        *(
            ("model", name, 1)
            for name in ("widest_range", "folds_per_member", "checked_rows", "averaged_parts")
        ),
        *(("solver", name, 0.9) for name in ("rescale_rate", "first_multiplier", "averaged_share")),
        *(("solver", name, 3) for name in ("refit_growth", "critic_steps")),
        ("solver", "min_multiplier", 0.1),
        ("solver", "max_multiplier", 0.101),
        ("agent", "control_rate", 0.1),
    ],
)
def test_each_number_that_shapes_learning_takes_effect_and_is_saved(part, name, value, tmp_path):
    def learned(**changed):
        given = {"model": {}, "solver": {}, "agent": {}} | {part: changed}
        model = Ensemble(3, [16], 0.2, min_first_updates=30, averaged_updates=10, rate=0.3, **given["model"])
        cls, options = (
            (HUCRL, given["agent"]) if part == "agent" else (CDPO, {"eta": 1e-4 if "max" in name else 0.2})
        )
        return build(cls, solver=Backprop(**given["solver"]), model=model, **options).learn(30)

    agent = learned(**{name: value})
    assert not np.array_equal(actions(agent), actions(learned()))
    config = reloaded(agent, tmp_path).config
    assert (config if part == "agent" else config[part])[name] == value


def test_unsuitable_spaces_are_refused():
    with pytest.raises(ValueError, match="HUCRL needs Box observations"):
        HUCRL("TabularPolicy", "FrozenLake-v1")
    with pytest.raises(ValueError, match="Use TabularPolicy"):
        CDPO("MlpPolicy", "FrozenLake-v1")


def test_an_agent_saved_while_warming_up_goes_on(tmp_path):
    loaded = reloaded(build().learn(15), tmp_path, env="Pendulum-v1").learn(10)
    assert logged(loaded)["train/model_error"] < np.inf


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8])
@pytest.mark.parametrize("solver", ["backprop", "mpc"])
def test_observations_of_any_shape_and_type(dtype, solver):
    space = gym.spaces.Box(0, 200, (3, 1), dtype)
    env = gym.wrappers.TransformObservation(
        gym.make("Pendulum-v1"), lambda state: (10 * state[:, None] + 100).astype(dtype), space
    )
    agent = build(HUCRL, env, solver).learn(24)
    for given in (np.float32, np.float64):
        assert agent.predict(space.sample().astype(given))[0] in agent.action_space


def test_late_rows_keep_more_weight_where_episodes_terminate():
    visits, ages = Visits(0.02, 0.25), np.arange(30)
    visits.restart(1)
    for step in range(30):
        visits.add(np.array([step == 29]), np.array([False]))
    np.testing.assert_allclose(visits.weights(ages, 30, 0.8), np.maximum(0.8 ** ages[::-1], 0.25))


def test_unrest_falls_only_near_the_end_of_each_long_online_run():
    agent, seen = build(solver=Dyna(updates_per_step=0.1), replan_every=20, learning_starts=120), {}
    fit = agent.model.fit
    agent.model.fit = lambda: (seen.update({agent.num_timesteps: agent.context.unrest}), fit())
    agent.learn(240).learn(40, reset_num_timesteps=False)
    for step, unrest in seen.items():
        assert unrest == pytest.approx(np.clip((240 - step) / 72, 0.05, 1) if step <= 240 else 1)
    assert min(seen.values()) < 0.3 and max(seen) > 240


def test_a_resumed_run_settles_as_planned_and_searches_as_before(tmp_path):
    model = Ensemble(3, [16], 0.2, optimism=100, min_first_updates=5, min_signal=0)  # so that its share shows
    agent = build(solver="mpc", model=model, replan_every=20, learning_starts=180)
    agent.learn(240, callback=lambda *_: agent.num_timesteps < 205)
    loaded = reloaded(agent, tmp_path, env="Pendulum-v1")
    np.testing.assert_equal(actions(loaded), actions(agent))
    assert loaded.learn(35, reset_num_timesteps=False).context.unrest == 0.05


@pytest.mark.parametrize(("n_envs", "length"), [(1, 50), (2, 50), (1, 1000)])
def test_rollouts_start_from_the_discounted_occupancy_once_episodes_restart(n_envs, length, tmp_path):
    def clocked():
        return gym.wrappers.TimeAwareObservation(gym.make("Pendulum-v1", max_episode_steps=length))

    agent = build(env=make_vec_env(clocked, n_envs), gamma=0.8, learning_starts=999).learn(600)
    context = reloaded(agent, tmp_path, ["replay_buffer"]).context
    times = context.replay.data.observations[:, -1]
    plain, weighted = (times[draw(20_000)].numpy() for draw in (context.draw_slots, context.draw_start_slots))
    weights = np.maximum(0.8**plain, 0.02) if length < 600 else None
    assert weighted.mean() == pytest.approx(np.average(plain, weights=weights), rel=0.05)
