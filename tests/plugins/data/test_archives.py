import io
import json
import pickle
import zipfile
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from stable_baselines3.common.vec_env import DummyVecEnv

from dualrl_plugins import Dataset

pytestmark = pytest.mark.filterwarnings("ignore::dualrl_plugins.data.dataset.DataWarning")


class Trap:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture(autouse=True)
def private_minari_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def write_hdf5(path, **fields):
    with h5py.File(path, "w") as file:
        for name, array in fields.items():
            file[name] = array
    return path


def assert_implied(data, log):
    """`data` is `log` read without next observations."""
    kept = ~log.truncations
    assert data.dropped_rows == log.truncations.sum() > 0
    np.testing.assert_array_equal(data.observations, log.observations[kept])
    np.testing.assert_array_equal(data.terminations, log.terminations[kept])
    going_on = ~data.terminations
    np.testing.assert_array_equal(data.next_observations[going_on], log.next_observations[kept][going_on])
    np.testing.assert_array_equal(data.episode_returns(), log.episode_returns())


@given(st.data(), st.integers(1, 6), st.text(st.characters(codec="utf-8"), min_size=1, max_size=5))
def test_npz_round_trip(tmp_path_factory, assert_same, source, size, key):
    def draw(dtype, *shape):
        return source.draw(
            arrays(dtype, (size, *shape), elements={"allow_nan": False, "allow_infinity": False})
        )

    def observations():
        return {key: draw(np.float32, 2), "a/b": {"image": draw(np.uint8, 2, 2, 3)}}

    flags = draw(bool), draw(bool)
    data = Dataset(
        observations(), draw(np.int8), draw(float), observations(), *flags, draw(float, 2), observations()
    )
    data, path = data.for_env(), tmp_path_factory.mktemp("npz") / "data.npz"
    data.save(path)
    loaded = Dataset.load(path)
    assert_same(loaded, data)
    assert_same(loaded, data, ["initial_observations"])
    assert (loaded.observation_space, loaded.action_space) == (data.observation_space, data.action_space)


def test_format_version_1_still_loads():
    data = Dataset.load(Path(__file__).parent / "fixtures" / "version_1.npz")
    assert data.observations["cell"].tolist() == [0, 1, 2]
    assert data.next_observations["speed"].tolist() == [[0.5], [0.5], [0.75]]
    assert (data.terminations.tolist(), data.truncations.tolist()) == ([0, 1, 0], [0, 0, 1])
    assert (data.episode_returns().tolist(), data.costs.tolist()) == ([3, 7], [0, 1, 0])
    assert (data.dropped_rows, data.action_space) == (1, spaces.Discrete(2))


def test_a_newer_format_is_refused(tmp_path):
    np.savez(tmp_path / "new.npz", dualrl=json.dumps({"version": 99}))
    with pytest.raises(ValueError, match="format version 99"):
        Dataset.load(tmp_path / "new.npz")


def test_a_failed_save_keeps_the_old_file(tmp_path, log, monkeypatch):
    def fill_the_disk(file, **_):
        file.write(b"half")
        raise OSError("No space left on device")

    log.save(tmp_path / "data.npz")
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        log.episodes(0).save(tmp_path / "data.npz")
    assert len(Dataset.load(tmp_path / "data.npz")) == len(log)


@pytest.fixture
def demonstrations(tmp_path, log):
    """In the layout of the imitation library."""
    ends = log.episode_ends
    np.savez(
        tmp_path / "final.npz",
        obs=np.insert(log.observations, ends + 1, log.next_observations[ends], axis=0),
        acts=log.actions,
        rews=log.rewards,
        indices=ends[:-1] + 1,
        terminal=np.ones(len(ends), bool),
        infos=np.array([Trap(tmp_path / "sprung")]),
    )
    return tmp_path / "final.npz"


def test_imitation_layout(demonstrations, log, cartpole, assert_same):
    assert_same(Dataset.load(demonstrations, cartpole), log)
    assert not demonstrations.with_name("sprung").exists()


def test_ambiguity_lasts_until_an_env_settles_it(demonstrations, log, cartpole, assert_same, tmp_path):
    Dataset.load(demonstrations).episodes(slice(None)).save(tmp_path / "copy.npz")
    data = Dataset.load(tmp_path / "copy.npz")
    for ask in (data.for_env, lambda: data.terminations, lambda: Dataset.concatenate([data, log])):
        with pytest.raises(ValueError, match="Pass the env"):
            ask()
    for env in (
        DummyVecEnv([lambda: cartpole]),
        gym.make_vec("CartPole-v1", max_episode_steps=15),
        gym.vector.SyncVectorEnv([lambda: cartpole]),
    ):
        assert_same(data.for_env(env), log)
    with pytest.raises(ValueError, match="time limit is 10"):
        data.for_env(gym.make("CartPole-v1", max_episode_steps=10))


@pytest.mark.parametrize(("length", "terminations"), [(100, 0), (101, 1)])
def test_a_lifted_time_limit_still_explains_episodes_of_its_length(tmp_path, length, terminations):
    zeros = np.zeros(length, int)
    np.savez(tmp_path / "log.npz", obs=zeros, actions=zeros, dones=np.arange(length) == length - 1)
    data = Dataset.load(tmp_path / "log.npz", gym.make("FrozenLake-v1", max_episode_steps=-1))
    assert data.terminations.sum() == terminations


def test_stable_baselines_layout(tmp_path, log, cartpole):
    starts = np.append(True, (log.terminations | log.truncations)[:-1])
    fields = {"obs": log.observations, "actions": log.actions[:, None], "rewards": log.rewards}
    np.savez(tmp_path / "expert.npz", **fields, episode_starts=starts, episode_returns=log.episode_returns())
    assert_implied(Dataset.load(tmp_path / "expert.npz", cartpole), log)


def test_d4rl_layouts(tmp_path, log, cartpole, assert_same):
    fields = {"observations": log.observations, "actions": log.actions, "rewards": log.rewards}
    fields |= {"terminals": log.terminations.astype(float), "infos/qpos": [0], "metadata/algorithm": "SAC"}
    path = write_hdf5(
        tmp_path / "a.hdf5", **fields, timeouts=log.truncations, next_observations=log.next_observations
    )
    assert_same(Dataset.load(path), log)
    assert_implied(Dataset.load(write_hdf5(path, **fields, timeouts=log.truncations)), log)
    assert Dataset.load(write_hdf5(path, **fields)).ambiguous
    assert_implied(Dataset.load(path, cartpole), log)


def test_no_pickle_is_loaded(tmp_path):
    trap = Trap(tmp_path / "sprung")
    np.savez(tmp_path / "objects.npz", observations=np.array([trap]), actions=[0])
    with pytest.raises(ValueError, match=r"observations .* is pickled"):
        Dataset.load(tmp_path / "objects.npz")
    for name in ("disguised.npz", "buffer.pkl"):
        (tmp_path / name).write_bytes(pickle.dumps(trap))
        with pytest.raises(ValueError, match=name):
            Dataset.load(tmp_path / name)
    assert not trap.path.exists()


@pytest.mark.parametrize(
    ("rows", "message"), [(10**15, "GiB"), (10, "observations .* cut short at row 4 of 10")]
)
def test_npz_header_that_claims_too_much(tmp_path, rows, message):
    member = io.BytesIO()
    np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": (rows,)})
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
        archive.writestr("observations.npy", member.getvalue() + bytes(32))
    with pytest.raises(ValueError, match=message):
        Dataset.load(tmp_path / "data.npz")


def test_hdf5_header_that_claims_too_much(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("observations", (10**13, 4), "f4", chunks=(10, 4))
    with pytest.raises(ValueError, match=r"GiB.*observations"):
        Dataset.load(tmp_path / "data.h5")


@pytest.mark.parametrize("share", [0, 0.3, 0.99])
def test_truncated_files_are_named(tmp_path, log, share):
    log.save(tmp_path / "data.npz")
    write_hdf5(tmp_path / "data.hdf5", observations=log.observations, actions=log.actions)
    for path in tmp_path.glob("data.*"):
        path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
        with pytest.raises(ValueError, match=f"{path.name} is damaged or cut short"):
            Dataset.load(path)


def test_missing_things_are_named(tmp_path):
    np.savez(tmp_path / "other.npz", x=[0], actions=[0])
    with pytest.raises(ValueError, match=r"no observations.*x, actions"):
        Dataset.load(tmp_path / "other.npz")
    with pytest.raises(FileNotFoundError, match=r"nothing\.npz"):
        Dataset.load(tmp_path / "nothing.npz")
    with pytest.raises(FileNotFoundError, match="minari download absent/data-v0"):
        Dataset.load("absent/data-v0")


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Blackjack-v1", None])
def test_minari_round_trip(env_id, make_counter, assert_same):
    data = Dataset.collect(env_id or make_counter(), n_steps=40).episodes(slice(-1))
    folder = data.save_minari("tests/random-v0")
    assert minari.load_dataset("tests/random-v0").total_steps == len(data)
    assert list(minari.list_local_datasets()) == ["tests/random-v0"]
    for source in ("tests/random-v0", folder, folder / "data"):
        assert_same(Dataset.load(source), data)
    with pytest.raises(FileExistsError):
        data.save_minari("tests/random-v0")


def write_minari(observations):
    episode = EpisodeBuffer(
        observations=observations,
        actions=[0, 1],
        rewards=[0, 1],
        terminations=[False, True],
        truncations=[False] * 2,
    )
    return minari.create_dataset_from_buffers("lake-v0", [episode], env="FrozenLake-v1").storage.data_path


@pytest.mark.filterwarnings("ignore:.*is set to None")
class TestWrittenByMinari:
    def test_is_read(self):
        write_minari([0, 4, 5])
        data = Dataset.load("lake-v0")
        assert (data.observations.tolist(), data.next_observations.tolist()) == ([0, 4], [4, 5])
        assert data.observation_space == spaces.Discrete(16)

    def test_a_missing_final_observation_is_refused(self):
        with pytest.raises(ValueError, match="episode 0's observations has 2 rows"):
            Dataset.load(write_minari([0, 4]))

    def test_the_env_that_it_names_is_never_built(self):
        path = write_minari([0, 4, 5]) / "metadata.json"
        metadata = json.loads(path.read_text())
        del metadata["action_space"]
        path.write_text(json.dumps(metadata))
        with pytest.raises(ValueError, match="never run"):
            Dataset.load("lake-v0")


@pytest.mark.parametrize("name", ["a/random-v0", "random", "../up-v0"])
def test_an_id_that_minari_cannot_read_is_refused(log, name):
    log.save_minari("pole/random-v0")
    with pytest.raises(ValueError, match="cannot read the id"):
        log.save_minari(name)
    assert list(minari.list_local_datasets()) == ["pole/random-v0"]
    assert minari.namespace.list_local_namespaces() == ["pole"]


def test_text_in_minari_observations_is_left_out(tmp_path):
    space = spaces.Dict(cell=spaces.Discrete(4), mission=spaces.Text(5))
    episode = EpisodeBuffer(
        observations={"cell": [0, 3], "mission": ["go", "go"]},
        actions=[1],
        rewards=[1.0],
        terminations=[True],
        truncations=[False],
    )
    MinariStorage.new(tmp_path / "data", space, spaces.Discrete(2)).update_episodes([episode])
    with pytest.warns(UserWarning, match="text .*: mission"):
        assert Dataset.load(tmp_path).next_observations == {"cell": [3]}


def test_version_1_keeps_its_ambiguity_and_its_inferred_bounds_give_way():
    folder = Path(__file__).parent / "fixtures"
    data = Dataset.load(folder / "version_1_ambiguous.npz")
    assert data.ambiguous
    assert data.for_env("FrozenLake-v1").terminations.tolist() == [False, True, False]
    assert Dataset.load(folder / "version_1_inferred.npz", "Pendulum-v1").action_space.high == 2
