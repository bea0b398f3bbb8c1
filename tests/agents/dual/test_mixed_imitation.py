import functools
import io
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.vec_env import DummyVecEnv

from dualrl_agents import BC, ILQ, DualV
from dualrl_plugins import Dataset, TabularMDP, estimate_return, solve
from dualrl_plugins.data.replay import Replay
from dualrl_plugins.objectives.lookalikes import discounted_sums, lookalikes
from dualrl_plugins.objectives.recovered import ImitationRule, RecoveredReward, summarise

SMALL = {"policy_kwargs": {"net_arch": [16]}, "batch_size": 64, "learning_rate": 0.01, "seed": 0}
ACTIONS = Box(-1, 1, (1,))


def constant_actions(action, size, rng):
    observations, following = rng.standard_normal((2, 200, size)).astype(np.float32)
    actions = (action + 0.05 * rng.standard_normal((200, 1))).astype(np.float32)
    return Dataset(observations, actions, next_observations=following, action_space=ACTIONS)


@pytest.mark.filterwarnings("ignore:The supplementary rows")
@pytest.mark.parametrize("size", [2, 12])
def test_poor_supplementary_data_does_not_pull_the_policy_from_the_expert(size):
    rng = np.random.default_rng(0)
    expert, poor = (constant_actions(action, size, rng) for action in (0.5, -0.5))
    agent = ILQ("MlpPolicy", dataset=expert, supplementary=poor, **SMALL).learn(400)
    assert agent.predict(poor.observations, deterministic=True)[0].mean() > 0.3


def gait(rng, steps=300, *, shift=0.0, random_actions=False, falls=False):
    """One episode round a noisy loop in eight dimensions."""
    phases = 0.3 * np.arange(steps + 1)[:, None] + rng.uniform(0, 6) + np.arange(8)
    states = (np.sin(phases) + shift + 0.1 * rng.standard_normal(phases.shape)).astype(np.float32)
    actions = rng.uniform(-1, 1, (steps, 1)) if random_actions else np.sin(phases[:-1, :1])
    last = np.arange(steps) == steps - 1
    ends = {"terminations": last & falls, "truncations": last & (not falls)}
    rows = {
        "observations": states[:-1],
        "actions": actions.astype(np.float32),
        "next_observations": states[1:],
    }
    return Dataset(**rows, **ends, action_space=ACTIONS)


def without_actions(data):
    return Dataset(data.observations, None, None, data.next_observations, data.terminations, data.truncations)


def tensors(data):
    return Replay(data, 1, torch.device("cpu")).data


def fitted(expert, others=None, gamma=0.99, **rule):
    reward = RecoveredReward(Box(-9, 9, expert.observations.shape[1:]), ImitationRule(**rule))
    reward.fit(tensors(expert), others and tensors(others), gamma)
    return reward


def test_lookalikes_are_the_stretches_that_go_on_as_the_expert_does():
    rng = np.random.default_rng(0)
    expert = gait(rng)
    unlike = [gait(rng, shift=1.0), gait(rng, random_actions=True), gait(rng, 40, falls=True), gait(rng, 5)]
    others = Dataset.concatenate([gait(rng), *unlike])

    def found(shown, gamma):
        flags = lookalikes(tensors(shown), tensors(others), fitted(shown, others), ACTIONS, 0.8, gamma)
        return set(flags.nonzero()[:, 0].tolist())

    assert set(range(150)) <= found(expert, 0.99) <= set(range(300))
    assert len(found(expert, 0.9)) > 150
    assert set(range(600, 750)) <= found(without_actions(expert), 0.99)  # whose actions have no effect


def test_short_episodes_can_be_lookalikes_and_shuffled_rows_are_reported():
    rng = np.random.default_rng(0)
    expert, others = (Dataset.concatenate([gait(rng, 16) for _ in range(20)]) for _ in range(2))
    agent = ILQ("MlpPolicy", dataset=expert, supplementary=others, min_likeness=0.7).learn(1)
    assert len(agent.learner.batches.favoured.slots) > 350
    order = rng.permutation(len(others))
    rows = {name: getattr(others, name)[order] for name in ("observations", "actions", "next_observations")}
    with pytest.warns(UserWarning, match="in the order"):
        ILQ("MlpPolicy", dataset=gait(rng), supplementary=Dataset(**rows, action_space=ACTIONS))


def test_demonstrations_are_drawn_more_often_and_carry_their_share_of_the_weight():
    rng = np.random.default_rng(0)
    data = {"dataset": gait(rng, 50), "supplementary": gait(rng, 950, shift=9.0, random_actions=True)}
    agent = ILQ("MlpPolicy", **data, oversampling=5.0, alike_weight=0.9, **SMALL).learn(1)
    block = agent.learner.batches.block(0, 50)
    shown = block.rewards > block.rewards.mean()
    assert shown.float().mean() == pytest.approx(0.25 + 0.75 * 0.05, abs=0.02)
    assert (block.weights * shown).mean() == pytest.approx(0.9 + 0.1 * 0.05, abs=0.01)
    assert block.weights.mean() == pytest.approx(1)


def test_the_recovered_reward_by_hand():
    # Standardised, the demonstrated steps are (-1, -1) and (1, 1). They make one group, of variance 2.
    states = np.array([[0.0], [2.0]], np.float32)
    reward = fitted(Dataset(states, np.zeros(2, int), None, states), reward_width=0.5)
    asked = Dataset(np.array([[4.0]], np.float32), np.zeros(1, int), None, np.array([[5.0]], np.float32))
    assert reward(tensors(asked)).item() == pytest.approx(
        np.exp(-np.sqrt(25 + 2) / (0.5 * np.sqrt(2))), rel=1e-4
    )


@given(st.integers(0, 999), st.sampled_from([1, 16, 64, 256]))
def test_groups_keep_the_mean_and_the_variance_of_their_points(seed, count):
    points = torch.tensor(np.random.default_rng(seed).standard_normal((count, 3)))
    means, variances = summarise(points)
    assert len(means) == max(count // 8, 1)
    torch.testing.assert_close(means.mean(0), points.mean(0))
    torch.testing.assert_close(
        variances.mean() + means.var(0, correction=0).sum(), points.var(0, correction=0).sum()
    )


def test_groups_part_what_lies_apart():
    points = (
        torch.randn(32, 2, generator=torch.Generator().manual_seed(0)) + 100 * (torch.arange(32) % 4)[:, None]
    )
    assert summarise(points)[1].max() < 5


def test_a_model_file_keeps_the_reward_and_none_of_the_steps():
    rng = np.random.default_rng(0)
    expert, strange = gait(rng), gait(rng, shift=1.0)
    agent = ILQ("MlpPolicy", dataset=expert, supplementary=strange, **SMALL).learn(5)
    agent.save(file := io.BytesIO())
    own, other = (
        [one.reward(data.observations, None, data.next_observations) for one in (agent, ILQ.load(file))]
        for data in (expert, strange)
    )
    np.testing.assert_array_equal(*own)
    assert own[0].min() > other[1].max()
    reward = agent.learner.reward
    assert torch.cdist(reward.points(tensors(expert)), reward.learned["steps"][0]).min() > 0.05
    assert expert.observations[7].tobytes() not in b"".join(
        map(zipfile.ZipFile(file).read, zipfile.ZipFile(file).namelist())
    )


def test_the_reward_outlasts_the_supplementary_data_and_parameters_load(tmp_path):
    rng = np.random.default_rng(0)
    expert = gait(rng, falls=True)
    agent = ILQ("MlpPolicy", dataset=expert, supplementary=gait(rng, shift=2.0), **SMALL).learn(2)
    agent.save(path := tmp_path / "agent.zip")
    loaded, asked = ILQ.load(path, dataset=expert), (expert.observations, None, expert.next_observations)
    np.testing.assert_array_equal(loaded.reward(*asked), agent.reward(*asked))
    np.testing.assert_allclose(loaded.learner.batches.replay.data.rewards[:-1], agent.reward(*asked)[:-1])
    ending = loaded.learner.reward.learned["endings"][0]
    assert torch.cdist(loaded.learner.reward.points(tensors(expert)), ending).min() > 0.05
    agent.learn(2).set_parameters(path)
    np.testing.assert_array_equal(agent.values(expert.observations), loaded.values(expert.observations))


def test_lookalikes_are_found_again_after_loading(tmp_path):
    rng = np.random.default_rng(0)
    expert, path = gait(rng), tmp_path / "others.npz"
    Dataset.concatenate([gait(rng), gait(rng, shift=1.0)]).save(path)
    agent = ILQ("MlpPolicy", dataset=expert, supplementary=path, **SMALL).learn(5)
    agent.save(tmp_path / "agent")
    loaded = ILQ.load(tmp_path / "agent", dataset=expert, supplementary=path)
    ours, theirs = (
        one.learn(5).predict(expert.observations, deterministic=True)[0] for one in (agent, loaded)
    )
    assert len(loaded.learner.batches.favoured.slots) > 450
    np.testing.assert_array_equal(ours, theirs)


def test_only_an_end_like_the_experts_pays_and_in_full_only_if_the_expert_hurries():
    def runs(steps, end):
        states = np.tile(np.linspace(0, end, steps + 1, dtype=np.float32), (8, 1))[..., None]
        ended = np.arange(8 * steps) % steps == steps - 1
        return Dataset(states[:, :-1].reshape(-1, 1), 0 * ended, None, states[:, 1:].reshape(-1, 1), ended)

    expert, slow, quick = runs(10, 1), runs(40, -3), runs(5, -3)
    hurried, idle = (fitted(expert, others, gamma=0.9) for others in (slow, quick))
    assert 9 < hurried(tensors(expert))[9] <= 10
    assert 1 < idle(tensors(expert))[9] < hurried(tensors(expert))[9] - 0.1
    assert hurried(tensors(slow)).max() <= 1
    assert hurried(tensors(expert))[:9].max() <= 1


def test_from_demonstrations_alone_the_policy_is_their_clone():
    agent = ILQ("MlpPolicy", dataset=gait(np.random.default_rng(0)), **SMALL).learn(301)
    objective = agent.learner.objective
    torch.testing.assert_close(objective.actor.net.layers, objective.behaviour.net.layers)


class Replayed(gym.Env):
    """Goes through the states of a log's episode, whatever is done."""

    observation_space, action_space = Box(-9, 9, (8,)), ACTIONS

    def __init__(self, log):
        self.log = log

    def reset(self, **_):
        self.row = -1
        return self.log.observations[0], {}

    def step(self, action):
        self.row += 1
        return self.log.next_observations[self.row], 0.0, False, self.row == len(self.log) - 1, {}


def test_online_its_own_stretches_that_keep_to_the_experts_way_are_cloned_too():
    rng = np.random.default_rng(0)
    envs = DummyVecEnv([functools.partial(Replayed, gait(rng, shift=shift)) for shift in (1.0, 0.0)])
    shown = without_actions(gait(rng))
    agent = ILQ("MlpPolicy", envs, dataset=shown, online=True, learning_starts=510, **SMALL).learn(512)
    slots = agent.learner.batches.favoured.slots
    assert len(slots) > 100 and (slots % 2 == 1).all()


def slide(rng, policy, episodes):
    """A point on a line, which each action moves."""
    states, rows = rng.uniform(-3, 3, (episodes, 1)).astype(np.float32), []
    for step in range(20):
        actions = np.clip(policy(states), -1, 1).astype(np.float32)
        rows.append((states, actions, states := states + 0.5 * actions, np.full(episodes, step == 19)))
    before, actions, after, last = (
        np.stack(part, 1).reshape(20 * episodes, -1) for part in zip(*rows, strict=True)
    )
    return Dataset(before, actions, None, after, 0 * last, last, action_space=ACTIONS)


def test_the_reward_alone_teaches_what_an_expert_without_actions_does(tmp_path):
    rng = np.random.default_rng(0)
    without_actions(slide(rng, lambda states: 1 - states, 3)).save(tmp_path / "seen.npz")
    random = slide(rng, lambda states: rng.uniform(-1, 1, states.shape), 200)
    settings = SMALL | {"policy_kwargs": {"net_arch": [32, 32]}, "gamma": 0.8, "min_likeness": 9.0}
    agent = ILQ("MlpPolicy", dataset=tmp_path / "seen.npz", supplementary=random, **settings).learn(1000)
    agent.save(file := io.BytesIO(), include=["replay_buffer"])
    left, right = ILQ.load(file).learn(1).predict(np.array([[-1.0], [2.5]]), deterministic=True)[0]
    assert left > 0.25 > -0.25 > right


def test_a_table_takes_the_actions_that_make_the_experts_steps():
    env = gym.make("CliffWalking-v1")
    best = solve(mdp := TabularMDP.from_env(env))
    seen = without_actions(Dataset.collect(env, lambda state: best.policy[state].argmax(), 13))
    agent = ILQ("TabularPolicy", env, dataset=seen, supplementary=Dataset.uniform(env, 3000)).learn(1)
    assert mdp.expected_return(np.eye(4)[agent.policy.table.argmax(1)]) == pytest.approx(
        mdp.expected_return(best.policy)
    )


def test_what_needs_actions_says_so():
    seen = without_actions(gait(np.random.default_rng(0)))
    for cls in BC, DualV:
        with pytest.raises(ValueError, match="has no actions"):
            cls("MlpPolicy", dataset=seen, action_space=ACTIONS)
    with pytest.raises(ValueError, match="supplementary="):
        ILQ("MlpPolicy", dataset=seen, action_space=ACTIONS).learn(1)
    with pytest.raises(ValueError, match="needs actions"):
        ILQ("MlpPolicy", dataset=seen, supplementary=seen, action_space=ACTIONS)
    paid = Dataset(seen.observations, None, np.ones(len(seen)), seen.next_observations)
    with pytest.raises(ValueError, match="needs actions"):
        estimate_return(lambda states: states[:, :1], paid)


@given(st.integers(0, 999), st.integers(1, 40))
def test_discounted_sums_match_the_recursion(seed, length):
    rng = np.random.default_rng(seed)
    terms, discounts = rng.random((length, 2)), rng.random(length) * (rng.random(length) < 0.8)
    expected = np.linalg.solve(np.eye(length) - np.diag(discounts[:-1], 1), terms)
    np.testing.assert_allclose(discounted_sums(torch.tensor(terms), torch.tensor(discounts)), expected)
