"""Replay, spaces, schedules, Adam and the archive."""

import io
import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from dualrl_plugins import Dataset
from dualrl_plugins.core import archive
from dualrl_plugins.core.schedules import Schedule
from dualrl_plugins.core.spaces import Indexer, space_from_json, space_to_json
from dualrl_plugins.data.replay import Replay, Transitions
from dualrl_plugins.nn.adam import Adam

FINITE = [
    spaces.Discrete(4, start=-2),
    spaces.MultiDiscrete([2, 3], start=[1, -1]),
    spaces.Tuple([spaces.Discrete(3, start=5), spaces.Discrete(2)]),
]
LEAVES = st.none() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4)
ARRAYS = arrays(st.sampled_from(["f4", "f8", "i8", "u1", "?"]), array_shapes(min_dims=0, max_side=3))
KEYS = st.sampled_from(["a", "$array", "$items", 3])
TREES = st.recursive(LEAVES | ARRAYS, lambda tree: st.lists(tree) | st.dictionaries(KEYS, tree), max_leaves=6)


@given(TREES)
def test_the_archive_returns_what_it_was_given(tree):
    archive.write(file := io.BytesIO(), {"tree": tree})
    np.testing.assert_equal(archive.read(file)["tree"], tree)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(1, 12))
def test_replay_keeps_the_dataset_and_the_latest_rows(counts, capacity):
    def rows(numbers):
        flags = np.zeros(len(numbers), bool)
        return Transitions(numbers, numbers, numbers * 1.0, numbers, flags, flags)

    dataset = Dataset(*rows(np.array([100, 101])))
    replay, added = Replay(dataset, capacity, torch.device("cpu")), np.arange(sum(counts))
    for part in np.split(added, np.cumsum(counts)[:-1]):
        replay.add(rows(part))
        assert len(replay) == 2 + min(part[-1] + 1, capacity)
    assert replay.collected().actions.tolist() == added[-capacity:].tolist()
    assert replay.data.actions[:2].tolist() == dataset.actions.tolist() == [100, 101]


@pytest.mark.parametrize("space", FINITE)
def test_elements_are_numbered_alike_alone_and_in_a_batch(space):
    index = Indexer(space)
    elements, rows = index.elements(), list(range(index.size))
    assert index(elements).tolist() == [index(one[None]).item() for one in elements] == rows
    for outside in (elements[:1] - 1, elements[-1:] + 1, elements[:1] + 0.5):
        with pytest.raises(ValueError, match="is not in"):
            index(outside)


@pytest.mark.parametrize(
    "space", [*FINITE, spaces.Dict(b=spaces.MultiBinary(2), a=spaces.Box(-np.inf, np.float32([1, 2])))]
)
def test_spaces_survive_json(space):
    assert space_from_json(json.loads(json.dumps(space_to_json(space)))) == space


def test_a_schedule_follows_its_function():
    schedule = Schedule("rate", lambda left: left**2)
    assert [schedule(left) for left in (1, 0.3333, 0)] == pytest.approx([1, 0.3333**2, 0], abs=1e-6)


def test_adam_matches_torch():
    ours, theirs = (torch.tensor([1.0, -2.0], requires_grad=True) for _ in range(2))
    mine, reference = Adam([ours], weight_decay=0.1), torch.optim.AdamW([theirs], 0.1, weight_decay=0.1)
    for _ in range(5):
        mine.descend((ours**4).sum(), 0.1)
        reference.zero_grad()
        (theirs**4).sum().backward()
        reference.step()
    torch.testing.assert_close(ours, theirs)
