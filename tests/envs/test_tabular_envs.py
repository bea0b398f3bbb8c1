import subprocess
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_checker import check_env as check_env_for_sb3

import dualrl_envs
from dualrl_plugins import TabularMDP

CAR, CHAIN, RIVER = "dualrl/DiscreteMountainCar-v0", "dualrl/NChain-v0", "dualrl/RiverSwim-v0"
EVERY = [(CAR, {}), (CAR, {"physics": True}), (CHAIN, {}), (RIVER, {})]


def dense(mdp):
    return mdp.transitions.toarray().reshape(mdp.n_states, mdp.n_actions, -1)


@pytest.mark.parametrize(("env_id", "arguments"), EVERY)
def test_passes_both_checkers(env_id, arguments):
    env = gym.make(env_id, render_mode="rgb_array", **arguments).unwrapped
    with warnings.catch_warnings(action="error"):
        check_env(env)
        check_env_for_sb3(env, skip_render_check=False)


def test_needs_no_import_and_loads_nothing_heavy():
    code = (
        "import sys, gymnasium; gymnasium.make('dualrl_envs:dualrl/NChain-v0').reset();"
        "print(sorted({'torch', 'mujoco', 'wandb'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_registering_again_is_silent():
    with warnings.catch_warnings(action="error"):
        dualrl_envs.dualrl_envs()
    assert [gym.spec(env_id).max_episode_steps for env_id in (CAR, CHAIN, RIVER)] == [200, 1000, 1000]


def test_chain_model():
    mdp, delta = TabularMDP.from_env(gym.make(CHAIN, n=4)), 0.1 * np.exp(-1)
    left = [[1, 0, 0, 0], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]]
    right = [[0.25, 0.75, 0, 0], [0.25, 0, 0.75, 0], [0, 0.25, 0, 0.75], [0.75, 0, 0.25, 0]]
    np.testing.assert_allclose(dense(mdp), np.stack([left, right], axis=1))
    np.testing.assert_allclose(mdp.rewards, [[0, -delta], [0, -delta], [0, -delta], [0, 1]])
    assert mdp.initial.tolist() == [1, 0, 0, 0]


def test_river_model():
    mdp = gym.make(RIVER, n=3).unwrapped.mdp
    np.testing.assert_allclose(dense(mdp)[:, 1], [[0.65, 0.35, 0], [0.05, 0.6, 0.35], [0, 0.05, 0.95]])
    np.testing.assert_allclose(mdp.rewards, [[0.005, 0], [0, 0], [0, 1]])


def test_mountain_car_model_counts_gymnasiums_own_steps():
    env, real = gym.make(CAR, bins=6).unwrapped, gym.make("MountainCar-v0").unwrapped
    counts, endings = np.zeros((36, 3, 36)), np.zeros((36, 3))
    grid = (np.arange(48) + 0.5) / 48
    for position in -1.2 + 1.8 * grid:
        for velocity in -0.07 + 0.14 * grid:
            state = env.discretize((position, velocity))
            for action in range(3):
                real.state = position, velocity
                terminated = real.step(action)[2]
                endings[state, action] += terminated
                counts[state, action, env.discretize(real.state)] += not terminated
    np.testing.assert_allclose(dense(env.mdp), counts / 64)
    np.testing.assert_allclose(env.mdp.terminations, endings / 64)


@pytest.mark.parametrize("bins", [20, 21])
def test_mountain_car_starts_where_gymnasiums_does(bins):
    env, real = gym.make(CAR, bins=bins).unwrapped, gym.make("MountainCar-v0")
    real.reset(seed=0)
    seen = np.bincount(env.discretize([real.reset()[0] for _ in range(2000)]), minlength=bins**2) / 2000
    np.testing.assert_allclose(seen, env.mdp.initial, atol=0.04)


def test_physics_follows_gymnasiums_car_to_the_goal():
    env, real = gym.make(CAR, physics=True).unwrapped, gym.make("MountainCar-v0").unwrapped
    env.reset(seed=0)
    real.state, terminated = env.state, False
    while not terminated:
        action = 2 * int(real.state[1] >= 0)
        terminated = real.step(action)[2]
        assert env.step(action)[:3] == (env.discretize(real.state), -1, terminated)


@given(st.floats(-1.2, 0.6), st.floats(-0.07, 0.07), st.integers(2, 9))
def test_states_are_row_major_over_the_grid(position, velocity, bins):
    env = gym.make(CAR, bins=bins).unwrapped
    places = divmod(env.discretize([position, velocity]), bins)
    for value, place, edges in zip((position, velocity), places, env.state_grid.values(), strict=True):
        assert edges[place] - 1e-12 <= value <= edges[place + 1] + 1e-12


@pytest.mark.parametrize(("env_id", "arguments"), [(CAR, {"bins": 4}), (CHAIN, {"n": 3}), (RIVER, {"n": 3})])
def test_single_and_batched_steps_follow_the_model(env_id, arguments):
    env = gym.make(env_id, **arguments).unwrapped
    env.reset(seed=0)
    mdp, state, action, draws = env.mdp, env.mdp.n_states - 1, 1, 4000

    def step():
        env.state = state
        return env.step(action)[:3]

    single = map(np.array, zip(*(step() for _ in range(draws)), strict=True))
    batched = env.advance(np.full(draws, state), np.full(draws, action), env.np_random)
    for arrivals, rewards, ended in (single, batched):
        seen = np.bincount(arrivals[~ended], minlength=mdp.n_states) / draws
        np.testing.assert_allclose(seen, dense(mdp)[state, action], atol=0.03)
        assert ended.mean() == pytest.approx(mdp.terminations[state, action], abs=0.03)
        assert rewards.mean() == pytest.approx(mdp.rewards[state, action], abs=0.005)
        assert rewards.std() == pytest.approx(getattr(env, "delta", 0), rel=0.05)


@pytest.mark.parametrize(("env_id", "arguments"), EVERY)
def test_vector_env_truncates_and_resets_on_the_next_step(env_id, arguments):
    envs = gym.make_vec(env_id, 5, max_episode_steps=3, render_mode="rgb_array", **arguments)
    envs.reset(seed=0)
    steps = [envs.step(np.ones(5, int)) for _ in range(8)]
    assert [step[3].all() for step in steps] == [False, False, True, False] * 2
    assert all(step[0] in envs.observation_space for step in steps)
    assert not steps[3][1].any()
    assert envs.single_env.initial[steps[3][0]].all()
    assert len(envs.render()) == 5


@pytest.mark.parametrize("physics", [False, True])
def test_vector_car_terminates_and_can_run_without_a_limit(physics):
    envs = gym.make_vec(CAR, 8, physics=physics, max_episode_steps=-1)
    states, arrivals = envs.reset(seed=0)[0], np.zeros(8, int)
    for _ in range(400):
        states, _, terminated, truncated, _ = envs.step(2 * (states % 50 >= 25))
        arrivals += terminated
        assert not truncated.any()
    assert ((arrivals >= 1) & (arrivals <= 5)).all()


@pytest.mark.parametrize(("env_id", "arguments"), EVERY)
def test_frames_show_the_state(env_id, arguments):
    env = gym.make(env_id, render_mode="rgb_array", **arguments)
    env.reset(seed=1)
    frames = set()
    for _ in range(20):
        env.step(env.action_space.n - 1)
        frames.add(env.render().tobytes())
    assert len(frames) > 1


def test_bad_input_is_named():
    env, envs = gym.make(CHAIN).unwrapped, gym.make_vec(CHAIN, 2)
    env.reset()
    envs.reset()
    for action in (-1, 2):
        with pytest.raises(ValueError, match="action"):
            env.step(action)
        with pytest.raises(ValueError, match="actions"):
            envs.step([0, action])
    with pytest.raises(ValueError, match="bins"):
        gym.make(CAR, bins=0)
    with pytest.raises(ValueError, match="finite"):
        gym.make(CAR).unwrapped.discretize([np.nan, 0])


def test_a_vector_env_takes_a_whole_float_for_its_size():
    assert gym.make_vec(CHAIN, num_envs=4.0).action_space.shape == (4,)
