import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st

from dualrl_agents import ILQ
from dualrl_plugins import Dataset
from dualrl_plugins.data.replay import Replay
from dualrl_plugins.nn.policies import MlpPolicy
from dualrl_plugins.objectives.lookalikes import LookalikeRule, discounted_sums, lookalikes

SMALL = {"policy_kwargs": {"net_arch": [16]}, "batch_size": 64, "learning_rate": 0.01, "seed": 0}
ALIKE = {"mixing": "lookalikes"}
ACTIONS = Box(-1, 1, (1,))


def constant_actions(action, size, rng):
    observations, following = rng.standard_normal((2, 200, size)).astype(np.float32)
    actions = (action + 0.05 * rng.standard_normal((200, 1))).astype(np.float32)
    return Dataset(observations, actions, next_observations=following, action_space=ACTIONS)


@pytest.mark.filterwarnings("ignore:No stretch")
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


def test_lookalikes_are_the_stretches_that_go_on_as_the_expert_does():
    rng = np.random.default_rng(0)
    expert = gait(rng)
    unlike = [gait(rng, shift=1.0), gait(rng, random_actions=True), gait(rng, 40, falls=True), gait(rng, 5)]
    others = Dataset.concatenate([gait(rng), *unlike])
    rows = [Replay(data, 1, torch.device("cpu")).data for data in (expert, others)]
    found = lookalikes(*rows, MlpPolicy(Box(-9, 9, (8,)), ACTIONS), LookalikeRule(), 0.99)
    assert set(range(200)) <= set(found.tolist()) <= set(range(300))
    assert len(lookalikes(*rows, MlpPolicy(Box(-9, 9, (8,)), ACTIONS), LookalikeRule(), 0.9)) > 200


def test_short_episodes_can_be_lookalikes_and_shuffled_rows_are_reported():
    rng = np.random.default_rng(0)
    expert, others = (Dataset.concatenate([gait(rng, 16) for _ in range(20)]) for _ in range(2))
    assert len(ILQ("MlpPolicy", dataset=expert, supplementary=others, **ALIKE).learner.batches.replay) > 400
    order = rng.permutation(len(others))
    rows = {name: getattr(others, name)[order] for name in ("observations", "actions", "next_observations")}
    with pytest.warns(UserWarning, match="in the order"):
        ILQ("MlpPolicy", dataset=gait(rng), supplementary=Dataset(**rows, action_space=ACTIONS), **ALIKE)


def test_lookalikes_join_the_demonstrations_again_after_loading(tmp_path):
    rng = np.random.default_rng(0)
    expert, path = gait(rng), tmp_path / "others.npz"
    gait(rng).save(path)
    agent = ILQ("MlpPolicy", dataset=expert, supplementary=path, **ALIKE, **SMALL).learn(5)
    agent.save(tmp_path / "agent")
    loaded = ILQ.load(tmp_path / "agent", dataset=expert, supplementary=path)
    assert len(loaded.learner.batches.replay) > 500
    ours, theirs = (
        one.learn(5).predict(expert.observations, deterministic=True)[0] for one in (agent, loaded)
    )
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(("expert_falls", "pays"), [(0.2, True), (0.01, False)])
def test_ending_pays_only_if_the_expert_ends_sooner_than_the_rest(expert_falls, pays):
    def steps(chance):
        states = np.random.default_rng(0).standard_normal((400, 2)).astype(np.float32)
        ended = np.arange(400) < 400 * chance
        return Dataset(states, np.zeros(400, int), next_observations=states, terminations=ended)

    data = {"dataset": steps(expert_falls), "supplementary": steps(0.05), "mixing": "mixture"}
    agent = ILQ("MlpPolicy", gamma=0.8, **data, **SMALL).learn(300)
    # Half of the rows pay 1. An expert who goes on being paid after ending makes up for what endings lose.
    lost = 0.2 + 0.8 * (expert_falls + 0.05) / 2
    expected = (0.5 + pays * 0.5 * expert_falls * 4) / lost
    assert agent.values(agent.dataset.observations).mean() == pytest.approx(expected, rel=0.15)


@given(st.integers(0, 999), st.integers(1, 40))
def test_discounted_sums_match_the_recursion(seed, length):
    rng = np.random.default_rng(seed)
    terms, discounts = rng.random((length, 2)), rng.random(length) * (rng.random(length) < 0.8)
    expected = np.linalg.solve(np.eye(length) - np.diag(discounts[:-1], 1), terms)
    np.testing.assert_allclose(discounted_sums(torch.tensor(terms), torch.tensor(discounts)), expected)
