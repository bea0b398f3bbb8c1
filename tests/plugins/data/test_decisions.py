import numpy as np
import onnxruntime
import pandas as pd
import pytest

from dualrl_agents import BC, DualV, acting
from dualrl_plugins import Dataset, load_model
from dualrl_plugins.cli import main
from dualrl_plugins.data import answers

pytestmark = pytest.mark.filterwarnings("ignore::dualrl_plugins.data.dataset.DataWarning")
OBSERVED = {"observations": ["plan", "spend", "day"]}


def make_log(seed, size=300):
    """Pro customers are called, and the others get a gift if they spend much, where that is allowed."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {"plan": rng.choice(["basic", "pro"], size), "spend": rng.choice([1.5, 9.5, np.nan], size)}
    )
    frame["day"] = pd.to_datetime(rng.integers(30, size=size), unit="D")
    frame["allowed_=gift"] = rng.random(size) < 0.8
    wanted = np.where((frame.spend > 5) & frame["allowed_=gift"], "=gift", "none")
    return frame.assign(action=np.where(frame.plan == "pro", "call", wanted), reward=1.0)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    data = Dataset.from_frame(make_log(0), columns=OBSERVED, one_step=True)
    path = tmp_path_factory.mktemp("model") / "model.zip"
    BC("MlpPolicy", dataset=data, seed=0, learning_rate=0.01, policy_kwargs={"net_arch": [16]}).learn(
        150
    ).save(path)
    return path


def predict(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["predict", *map(str, arguments)])
    return stop.value.code


def test_a_frame_is_read_by_name_and_answered_in_labels(model_path, monkeypatch):
    monkeypatch.setattr(acting, "TABLE_ROWS", 64)
    model, rows = load_model(model_path), make_log(1)
    assert model.predict(rows[rows.columns[::-1]], deterministic=True)[0].tolist() == rows.action.tolist()
    assert "=gift" not in model.predict(rows.assign(**{"allowed_=gift": False}))[0]
    assert model.action_probabilities(rows).shape == (300, 3)
    with pytest.raises(ValueError, match="needs: 'spend'"):
        model.predict(rows.drop(columns="spend"))
    rows.loc[200, "plan"] = "gold"
    with pytest.raises(ValueError, match="plan, row 200: 'gold' is an unknown category"):
        model.predict(rows)


@pytest.mark.parametrize("saved_as", [{}, {"sep": ";", "decimal": ","}])
def test_the_command_writes_each_row_with_its_decision(model_path, tmp_path, monkeypatch, saved_as):
    monkeypatch.setattr(answers, "BATCH_ROWS", 64)
    rows = make_log(1).assign(**{"@note": "=1+1", "change": "-5"})
    rows.loc[7, "spend"] = 500
    rows.to_csv(tmp_path / "rows.csv", index=False, **saved_as)
    assert not predict(model_path, tmp_path / "rows.csv", "--out", tmp_path / "out.csv")
    out = pd.read_csv(tmp_path / "out.csv", **saved_as)
    assert out.action.drop(7).tolist() == rows.action.drop(7).replace("=gift", "'=gift").tolist()
    assert (out["'@note"][0], out.change[0], "logged_action" in out) == ("'=1+1", -5, True)
    assert out.probability.between(1 / 3, 1).all()
    assert out.unfamiliar[7]
    assert out.unfamiliar.mean() < 0.05


def test_a_failed_or_repeated_command_changes_no_file(model_path, tmp_path, capsys):
    make_log(1).to_parquet(tmp_path / "rows.parquet")
    command = model_path, tmp_path / "rows.parquet", "--out", tmp_path / "out.parquet"
    assert not predict(*command)
    assert predict(*command)
    make_log(1).assign(plan="gold").to_parquet(tmp_path / "rows.parquet")
    assert predict(*command, "--overwrite")
    assert "'gold' is an unknown category" in capsys.readouterr().err
    assert pd.read_parquet(tmp_path / "out.parquet").action.tolist() == make_log(1).action.tolist()


def test_a_model_from_arrays_takes_conventional_columns(tmp_path):
    data = Dataset(np.linspace(0, 1, 20).reshape(10, 2), np.linspace(-1, 1, 10))
    model = BC("MlpPolicy", dataset=data, seed=0)
    model.save(tmp_path / "model")
    pd.DataFrame(data.observations[:, ::-1], columns=["obs_1", "obs_0"]).to_csv(tmp_path / "rows.csv")
    assert not predict(tmp_path / "model.zip", tmp_path / "rows.csv", "--out", tmp_path / "out.csv")
    expected = model.predict(data.observations, deterministic=True)[0][:, 0]
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv").action, expected, atol=1e-6)


def test_a_saved_model_learns_on_from_a_log_with_fewer_labels(model_path, tmp_path):
    later = make_log(2).query("plan == 'pro'").assign(action="none")
    later[later.columns[::-1]].to_csv(tmp_path / "later.csv")
    for log in (tmp_path / "later.csv", Dataset.from_frame(later, columns=OBSERVED, one_step=True)):
        model = BC.load(model_path, dataset=log)
        assert set(model.predict(later, deterministic=True)[0]) == {"call"}
        assert set(model.learn(100).predict(later, deterministic=True)[0]) == {"none"}


def test_onnx_takes_the_raw_columns_and_masks(model_path, tmp_path):
    model, rows = load_model(model_path), make_log(1)
    model.export(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    masks = np.random.default_rng(0).random((300, 3)) < [0.5, 0.5, 1]
    days = (rows.day - pd.Timestamp(0)).dt.days.to_numpy(float)
    inputs = {
        "plan": rows.plan.to_numpy(object),
        "spend": rows.spend.to_numpy(),
        "day": days,
        "action_masks": masks,
    }
    assert session.run(None, inputs)[0].tolist() == model.predict(rows, None, None, True, masks)[0].tolist()
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, inputs | {"plan": np.full(300, "gold", object)})


def test_a_table_of_categories_is_solved_exactly_and_exported(tmp_path):
    rows = pd.DataFrame(
        {"plan": ["a", "a", "b", "b"] * 50, "action": [0, 12] * 100, "reward": [0, 1, 1, 0] * 50}
    )
    model = DualV("TabularPolicy", dataset=Dataset.from_frame(rows, one_step=True)).learn(50)
    assert model.predict({"plan": ["a", "b"]}, deterministic=True)[0].tolist() == [12, 0]
    assert model.values({"plan": ["a", "a"]}, [12, 0]) == pytest.approx([1, 0], abs=0.1)
    model.export(tmp_path / "policy.onnx", action_masks=True)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    inputs = {
        "plan": np.array(["a", "b", "a"], object),
        "action_masks": np.array([[1, 1], [1, 1], [1, 0]], bool),
    }
    assert session.run(None, inputs)[0].tolist() == [12, 0, 0]
