import numpy as np
import pandas as pd
import pytest

from dualrl_agents import BC
from dualrl_plugins import Dataset
from dualrl_plugins.data import answers


def visits(continuous=False, customers=4, days=5):
    rng, count = np.random.default_rng(0), customers * days
    table = {
        "customer_id": np.repeat([f"C{number}" for number in range(customers)], days),
        "date": np.tile(pd.date_range("2026-01-03", periods=days).astype(str), customers),
        "obs_plan": rng.choice(["basic", "pro"], count),
        "obs_usage": rng.normal(size=count).round(2),
        "action": rng.normal(size=count).round(2) if continuous else rng.choice(["call", "wait"], count),
        "reward": 1.0,
        "terminated": np.arange(count) % days == days - 1,
    }
    return pd.DataFrame(table)


def trained(log):
    model = BC("MlpPolicy", dataset=Dataset.from_frame(log), history=3, learning_rate=0.03, seed=0).learn(10)
    model.save("model.zip")
    return model


def answer(dualrl, today):
    today.to_csv("today.csv", index=False)
    done = dualrl("predict model.zip today.csv --out out.csv --overwrite")
    return done.err if done.code else pd.read_csv("out.csv")


@pytest.mark.parametrize("continuous", [False, True])
def test_each_row_is_decided_from_the_rows_before_it_in_any_order(dualrl, monkeypatch, continuous):
    monkeypatch.setattr(answers, "BATCH_ROWS", 7)
    log = visits(continuous)
    view, rows = trained(log).stateless(Dataset.from_frame(log))
    if continuous:
        expected = view.predict(rows.observations, deterministic=True)[0][:, 0]
    else:
        expected = view.action_probabilities(rows.observations).max(axis=1)
    today = log.assign(action=log.action.mask(log.terminated)).drop(columns=["reward", "terminated"])
    today = today.sample(frac=1, random_state=0)
    decided = answer(dualrl, today)
    np.testing.assert_allclose(
        decided["action" if continuous else "probability"], expected[today.index], atol=1e-5
    )
    assert decided.logged_action.isna().sum() == 4


def test_a_history_starts_afresh_with_a_customer_a_gap_or_a_flag(dualrl):
    log = visits(days=8)
    fresh = trained(log).action_probabilities(log).max(axis=1)
    newcomers = answer(dualrl, log[::8].assign(action=None))
    np.testing.assert_allclose(newcomers.probability, fresh[::8], atol=1e-5)
    today = log.assign(terminated=log.index == 10).drop(index=3)
    starts = np.isclose(answer(dualrl, today).probability, fresh[today.index], atol=1e-6, rtol=0)
    assert today.index[starts].tolist() == [0, 4, 8, 11, 16, 24]


def test_a_table_that_leaves_the_past_open_is_refused(dualrl):
    trained(log := visits())
    for column in ("customer_id", "date", "action"):
        error = answer(dualrl, log.drop(columns=column))
        assert column in error and "earlier rows" in error
    assert "Row 6 has no action" in answer(dualrl, log.assign(action=log.action.mask(log.index == 6)))
