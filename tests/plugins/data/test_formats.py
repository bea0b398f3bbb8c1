"""Files generated in the layouts that other programs write."""

import base64
import json
import pickle

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dualrl_agents import BC, ILQ
from dualrl_plugins import Dataset, hookimpl
from dualrl_plugins.core import registry

pytestmark = pytest.mark.filterwarnings("ignore::dualrl_plugins.data.dataset.DataWarning")
LENGTHS = [3] * 10 + [4]  # so that the order of 10 and 2 matters
EPISODES = [
    (index, np.arange(n + 1.0)[:, None] + [10 * index, 0.5], np.arange(n) % 2)
    for index, n in enumerate(LENGTHS)
]


def last(actions):
    return np.arange(len(actions)) == len(actions) - 1


def lerobot_frames():
    for index, states, actions in EPISODES:
        frame = pd.DataFrame(
            {"observation.state": list(states[:-1]), "action": list(actions[:, None] * [1.0, 2])}
        )
        camera = {
            "observation.images.top": [{"path": "a.png"}] * len(frame),
            "observation.state_is_pad": False,
        }
        yield frame.assign(
            episode_index=index, frame_index=frame.index, timestamp=frame.index / 30, task_index=0, **camera
        )


def lerobot(path, files):
    for name, frame in {**files, "meta/tasks": pd.DataFrame({"task": ["push"]})}.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        frame.to_parquet(path / f"{name}.parquet")
    (path / "meta/info.json").write_text("{}")
    return path


def lerobot_2(path):
    return lerobot(
        path, {f"data/chunk-000/episode_{i:06}": frame for i, frame in enumerate(lerobot_frames())}
    )


def lerobot_3(path):
    return lerobot(path, {"data/chunk-000/file-000": pd.concat(lerobot_frames(), ignore_index=True)})


def hdf5(path, arrays):
    with h5py.File(path / "log.h5", "w") as file:
        for index, states, actions in EPISODES:
            file.update(arrays(index, states, actions))
    return path / "log.h5"


def robosuite(path):
    return hdf5(path, lambda i, s, a: {f"data/demo_{i}/states": s[:-1], f"data/demo_{i}/actions": 1.0 * a})


def robomimic(path):
    def demo(index, states, actions):
        arrays = {"actions": 1.0 * actions, "rewards": actions, "dones": last(actions), "states": actions}
        for group, rows in (("obs", states[:-1]), ("next_obs", states[1:])):
            arrays |= {
                f"{group}/a": rows[:, :1],
                f"{group}/b": rows[:, 1],
                f"{group}/image": np.zeros((len(rows), 2, 2, 3)),
            }
        return {f"data/demo_{index}/{name}": array for name, array in arrays.items()}

    return hdf5(path, demo)


def d3rlpy(path):
    def episode(index, states, actions):
        arrays = {"observations": states[:-1], "actions": actions[:, None], "rewards": actions[:, None]}
        return {f"{name}_{index}": array for name, array in (arrays | {"terminated": index < 10}).items()}

    return hdf5(path, episode)


def rllib_batches(path, pack=np.ndarray.tolist, rows=False):
    with (path / "output.json").open("w") as file:
        for index, states, actions in EPISODES:
            batch = {"obs": pack(states[:-1]), "new_obs": pack(states[1:]), "actions": actions.tolist()}
            batch |= {
                "rewards": actions.tolist(),
                "dones": last(actions).tolist(),
                "t": list(range(len(actions))),
            }
            batch |= {"eps_id": [99 - index] * len(actions), "action_prob": [0.5] * len(actions)}
            for line in pd.DataFrame(batch).to_dict("records") if rows else [batch]:
                print(json.dumps(line | {"type": "SampleBatch"}), file=file)
    return path


def rllib_rows(path):
    return rllib_batches(path, rows=True)


def packed(value, protocol=5):
    return base64.b64encode(pa.compress(pickle.dumps(value, protocol), "lz4", asbytes=True)).decode()


def rllib_packed(path):
    return rllib_batches(path, packed)


def rllib_packed_long_ago(path):
    return rllib_batches(path, lambda states: packed(states, 3))


def coach(path):
    frames = [
        pd.DataFrame(states, columns=["state_feature_0", "state_feature_1"]).assign(
            action=[*actions, 0], reward=[*actions, 0], episode_id=index, episode_name="run",
            transition_number=range(len(states)), all_action_probabilities="[0.5, 0.5]",
        )
        for index, states, actions in EPISODES
    ]  # fmt: skip
    pd.concat(frames).to_csv(path / "log.csv", index=False)
    return path / "log.csv"


def plain_frame():
    frames = [
        pd.DataFrame({"obs": s[:-1].tolist(), "action": a, "episode": i, "terminated": last(a)})
        for i, s, a in EPISODES
    ]
    return pd.concat(frames, ignore_index=True)


def partitioned_parquet(path):
    plain_frame().to_parquet(path, partition_cols=["episode"])
    (path / "_SUCCESS").touch()
    return path


def json_lines(path):
    plain_frame().to_json(path / "log.jsonl", orient="records", lines=True)
    return path / "log.jsonl"


@pytest.mark.parametrize(
    ("write", "n_steps", "n_terminations"),
    [
        *((write, 23, 0) for write in (lerobot_2, lerobot_3, robosuite)),
        *(
            (write, 34, 10)
            for write in (robomimic, coach, rllib_batches, rllib_rows, rllib_packed, rllib_packed_long_ago)
        ),
        (d3rlpy, 33, 10),
        (partitioned_parquet, 34, 11),
        (json_lines, 34, 11),
    ],
)
def test_each_format_gives_the_true_steps_and_needs_no_env(write, n_steps, n_terminations, tmp_path):
    data = Dataset.load(write(tmp_path))
    assert (len(data), data.n_episodes, data.terminations.sum()) == (n_steps, 11, n_terminations)
    np.testing.assert_array_equal(data.start_observations(), [states[0] for _, states, _ in EPISODES])
    going_on = ~data.terminations
    np.testing.assert_array_equal(data.next_observations[going_on], data.observations[going_on] + 1)
    np.testing.assert_array_equal(data.actions.reshape(n_steps, -1)[:, 0], data.observations[:, 0] % 2)
    for agent in (BC, ILQ):
        model = agent("MlpPolicy", dataset=data, policy_kwargs={"net_arch": [4]}).learn(1)
        assert model.action_space.contains(model.predict(data.observations[0])[0])


def test_logged_probabilities_become_propensities(tmp_path):
    for write in (coach, rllib_rows):
        assert set(Dataset.load(write(tmp_path)).propensities) == {0.5}


def test_a_packed_column_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    with pytest.raises(ValueError, match="never run"):
        Dataset.load(rllib_batches(tmp_path, lambda _: packed(Trap())))
    assert not (tmp_path / "sprung").exists()


def test_open_bandit(tmp_path):
    columns = {"timestamp": "2019-11-24 00:01:03.9+00:00", "item_id": [7, 2, 7], "position": [1, 2, 3]}
    columns |= {"click": [0, 1, 0], "propensity_score": 0.25, "user_feature_0": ["c3f", "a1e", "c3f"]}
    pd.DataFrame(columns | {"user-item_affinity_0": 0.5}).to_csv(tmp_path / "men.csv")
    data = Dataset.load(tmp_path / "men.csv")
    assert data.observations.tolist() == [[1, 0, 1, 0.5], [2, 1, 0, 0.5], [3, 0, 1, 0.5]]
    assert (data.actions.tolist(), data.schema.actions.labels) == ([1, 0, 1], [[2, 7]])
    assert (data.episode_returns().tolist(), data.propensities.tolist()) == ([0, 1, 0], [0.25] * 3)


def test_a_terminal_flag_that_stays_on_starts_no_episodes(tmp_path):
    step = np.tile(np.arange(10), 3)
    np.savez(
        tmp_path / "maze.npz", obs=step.clip(max=7), actions=step, terminals=step >= 7, timeouts=step == 9
    )
    data = Dataset.load(tmp_path / "maze.npz")
    assert (data.start_observations().tolist(), data.dropped_rows) == ([0, 0, 0], 6)


def test_a_plugin_adds_a_format(tmp_path, monkeypatch):
    class Plugin:
        @hookimpl
        def dualrl_formats(self):
            return {
                "words": lambda path: (
                    {"obs": [0.5, 1.5], "action": path.read_text().split()}
                    if path.suffix == ".words"
                    else None
                )
            }

    monkeypatch.setattr(registry, "host", lambda host=registry.Host(): host)  # noqa: B008
    registry.register(Plugin())
    (tmp_path / "log.words").write_text("stay go")
    assert Dataset.load(tmp_path / "log.words", one_step=True).actions.tolist() == [1, 0]
