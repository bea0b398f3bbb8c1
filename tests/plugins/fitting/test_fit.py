import html.parser
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import dualrl_plugins
from dualrl_agents import BC, IQL
from dualrl_plugins import (
    Dataset,
    EstimatorSettings,
    FitSettings,
    GainEstimate,
    Logger,
    ReturnEstimate,
    fit,
    load_model,
)
from dualrl_plugins.evaluation.interval import Evidence
from dualrl_plugins.fitting.candidates import Candidate, carried_over, choose
from dualrl_plugins.fitting.departures import find_departures

SMALL = {"policy_kwargs": {"net_arch": [16]}, "learning_rate": 0.02, "batch_size": 64}
SETTINGS = FitSettings(
    estimator=EstimatorSettings(width=16, batch_size=64, max_updates=60, rounds=3, learning_rate=0.03)
)
QUICK = {"candidates": [("iql", SMALL)], "updates": 100, "settings": SETTINGS, "refit": False}


def offers(effect=1.0, size=2000):
    """An offer pays where the second column is positive, and loses elsewhere. The log seldom makes one."""
    rng = np.random.default_rng(0)
    seen, actions = rng.normal(size=(size, 3)), (rng.random(size) < 0.25).astype(int)
    rewards = effect * actions * np.sign(seen[:, 1]) + rng.normal(0, 0.3, size)
    return Dataset(seen, actions, rewards, terminations=np.ones(size, bool), costs=actions)


def test_a_better_policy_is_found_saved_and_reported(tmp_path):
    class Rows(Logger):
        def log(self, metrics, step):
            rows.append(metrics)

    rows, probes = [], np.random.default_rng(1).normal(size=(2000, 3))
    result = fit(offers(), **QUICK | {"refit": True}, logger=Rows())
    result.save(tmp_path)
    truth = np.mean(load_model(tmp_path).predict(probes, deterministic=True)[0] * np.sign(probes[:, 1]))
    assert result.gain.verdict == "better" and result.gain.low < truth < result.gain.high and truth > 0.35
    assert np.mean(result.chosen.model.predict(probes, deterministic=True)[0] * np.sign(probes[:, 1])) > 0.4
    assert [one.name for one in result.candidates] == ["bc", "iql"] and rows[-1][
        "fit/gain"
    ] == result.gain.value
    assert not np.isin(result.held_out.rewards, result.chosen.model.dataset.rewards).any()
    assert len(result.model.dataset) == 2000 and result.gain.value <= result.chosen.gain.value
    doubtful = replace(result, gain=replace(result.gain, low=-1))
    assert "clone of the log looks worse" in doubtful.summary and "clone" not in result.summary
    page = (tmp_path / "report.html").read_text()
    assert (
        result.summary in page and "<caption>observation 1</caption>" in page and "Nothing unlogged" in page
    )

    found = find_departures(result.model, result.training, result.held_out, True)
    assert found.departs.mean() == pytest.approx(0.5, abs=0.06) and found.columns[0].name == "observation 1"
    offering = found.departs & (found.chosen == 1)
    assert np.median(found.backing[offering]) == pytest.approx(0.25 * found.neighbours, rel=0.25)


def test_the_report_speaks_in_the_tables_own_words(tmp_path):
    log = offers()
    table = {
        "<b>tier": np.where(log.observations[:, 1] > 0, "<i>gold", "plain"),
        "age": log.observations[:, 0],
    }
    table |= {"action": np.where(log.actions, "<u>offer", "wait"), "reward": log.rewards}
    fit(Dataset.from_frame(table, columns={"observations": ["<b>tier", "age"]}, one_step=True), **QUICK).save(
        tmp_path
    )
    page = (tmp_path / "report.html").read_text()
    for text in ("<b>tier", "<i>gold", "<u>offer"):
        assert text not in page and html.escape(text) in page


def test_without_evidence_the_clone_is_returned():
    result = fit(offers(effect=0), **QUICK)
    assert type(result.model) is BC and result.gain.verdict == "unclear" and "no evidence" in result.summary


def judged(value, noise=1.0, cost=None):
    gain = GainEstimate(value, value - 1.96 * noise, value + 1.96 * noise, 0.0, 1.0)
    costs = () if cost is None else (ReturnEstimate(cost, cost, cost, 1.0),)
    return Candidate(str(value), evidence=Evidence(None, gain, noise), costs=costs)


def test_the_winners_gain_is_cleared_of_luck():
    """Five equals, each truly worth 10. The best of them looks like 11.16."""
    draws = 10 + np.random.default_rng(0).standard_normal((300, 5))
    gains = [choose([judged(0), *map(judged, row)], (), SETTINGS)[1] for row in draws]
    assert np.mean([gain.value for gain in gains]) < 10 + (draws.max(1).mean() - 10) / 3
    assert np.mean([gain.low < 10 < gain.high for gain in gains]) > 0.95
    assert choose([judged(0), judged(30)], (), SETTINGS)[1].value == pytest.approx(30)


def test_the_clone_is_never_called_better_than_the_log():
    winner, gain = choose([judged(30), judged(31)], (), SETTINGS)
    assert (winner.name, gain.low, gain.verdict) == ("30", 0, "unclear")


@pytest.mark.parametrize(
    ("others", "clone_cost", "winner"),
    [
        ([judged(9, cost=2), judged(5, cost=1)], 1, "5"),
        ([judged(9, noise=5, cost=1), judged(4, cost=1)], 1, "4"),
        ([judged(1, cost=1)], 1, "0"),
        ([judged(-3, cost=1)], 2, "-3"),
        ([judged(9, cost=3)], 2, "0"),
    ],
)
def test_the_choice_weighs_doubt_and_budgets(others, clone_cost, winner):
    assert choose([judged(0, cost=clone_cost), *others], (1.5,), SETTINGS)[0].name == winner


@pytest.mark.parametrize(("low", "winner"), [(-13, "-5"), (-200, "-20")])
def test_a_clone_that_loses_gives_way_unless_the_other_may_lose_far_more(low, winner):
    other = judged(-5)
    other.evidence = other.evidence._replace(gain=replace(other.gain, low=low))
    assert choose([judged(-20), other], (), SETTINGS)[0].name == winner


@pytest.mark.parametrize(
    ("clone", "value", "reliability", "wins"),
    [(0, 0.5, 0.5, True), (0, 0.5, 0.0, False), (0, 0.5, None, False), (5, 4, 0.0, True), (5, 2, 0.9, False)],
)
def test_a_tied_candidate_with_evidence_need_only_not_trail(clone, value, reliability, wins):
    tied = replace(judged(value), model=SimpleNamespace(reliability=reliability))
    assert (choose([judged(clone), tied], (), SETTINGS)[0] is tied) == wins


def test_a_tied_candidate_that_may_lose_far_more_than_the_clone_is_not_excused():
    tied = replace(judged(1), model=SimpleNamespace(reliability=0.9))
    tied.evidence = tied.evidence._replace(gain=replace(tied.gain, low=-1000))
    assert choose([judged(0), tied], (), SETTINGS)[0] is not tied


def test_rows_that_the_refit_has_seen_can_only_make_its_figures_worse():
    winner = judged(10, cost=4)
    higher, lower = (
        carried_over(winner.gain, winner, again, (5,), SETTINGS)
        for again in (judged(15, cost=3), judged(9, cost=5))
    )
    assert (higher.gain.value, higher.gain.low, higher.gain.high) == pytest.approx((10, 8.04, 16.96))
    assert (lower.gain.value, lower.gain.low, lower.gain.high) == pytest.approx((9, 7.04, 11.96))
    assert (higher.costs[0].value, lower.costs[0].value) == (4, 5)


@pytest.mark.parametrize(
    ("winner", "again"),
    [
        (judged(10, cost=4), judged(7, cost=4)),
        (judged(10, cost=4), judged(10, noise=4.5, cost=4)),
        (judged(2.5, cost=4), judged(1.5, cost=4)),
        (judged(10, cost=4), judged(10, cost=6)),
        (judged(10, cost=6), judged(10, cost=4)),
    ],
)
def test_a_refit_that_is_worse_more_doubtful_or_over_budget_is_dropped(winner, again):
    assert carried_over(winner.gain, winner, again, (5,), SETTINGS) is None


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
@pytest.mark.filterwarnings("ignore:The refit of bc")
def test_a_refit_that_does_not_finish_leaves_the_winner(monkeypatch, failure):
    train = BC._train

    def failing(self):
        if len(self.dataset) == 300:
            raise failure
        return train(self)

    monkeypatch.setattr(BC, "_train", failing)
    result = fit(offers(size=300), candidates=[], updates=5, settings=SETTINGS)
    assert result.refitted is None and result.model is result.chosen.model
    assert result.interrupted == (failure is KeyboardInterrupt)


def test_costs_are_estimated_and_a_failed_candidate_stays_text(tmp_path):
    class Tags(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)

    tags = set()
    with pytest.warns(UserWarning, match="left out"):
        result = fit(
            offers(),
            budget=0.1,
            updates=100,
            candidates=[("dual-v", {"divergence": "<script>"})],
            settings=SETTINGS,
        )
    assert result.chosen.costs[0].value == pytest.approx(0.25, abs=0.05) and not result.deterministic
    result.save(tmp_path)
    Tags().feed(page := (tmp_path / "report.html").read_text())
    assert "Over budget" in page and "&lt;script&gt;" in page and "svg" in tags
    assert not tags & {"script", "link", "img"}


@pytest.mark.parametrize("agent", [BC, IQL])
def test_ctrl_c_gives_the_best_so_far(monkeypatch, agent):
    train = agent._train

    def interrupted(self):
        if self.num_timesteps >= 5:
            raise KeyboardInterrupt
        return train(self)

    monkeypatch.setattr(agent, "_train", interrupted)
    result = fit(offers(size=300), **QUICK | {"updates": 10})
    assert result.interrupted and result.is_clone and "interrupted" in result.candidates[1].problem


def test_a_time_limit_cuts_the_updates():
    began = time.monotonic()
    result = fit(offers(size=300), candidates=["iql"], updates=10**7, time_limit=1, settings=SETTINGS)
    assert 0 < result.model.num_timesteps < 10**5 and time.monotonic() - began < 20


def test_tables_get_the_exact_solver():
    result = fit(Dataset.collect("FrozenLake-v1", n_steps=20_000), candidates=["dual-v"], updates=20)
    assert isinstance(result.model.policy, dualrl_plugins.TabularPolicy) and result.gain.verdict == "better"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"candidates": ["iqq"]}, "iqq"),
        ({"budget": [1, 2]}, "2 budgets for the log's 1"),
        ({"held_out": 0}, "held_out"),
        ({"time_limit": -1}, "time_limit"),
        ({"dataset": offers(size=3)}, "at least"),
        ({"dataset": "log.csv"}, "Dataset.load"),
    ],
)
def test_bad_input_is_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        fit(**{"dataset": offers(size=50)} | options)


def test_the_command(dualrl, tmp_path, read_wandb, monkeypatch):
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    Dataset.collect("FrozenLake-v1", n_steps=500).save("log.npz")
    printed = dualrl("fit log.npz --out fitted --updates 5 --candidate dual-v --device cpu --wandb lakes").out
    assert "dual-v" in printed and "95% interval" in printed and load_model("fitted").num_timesteps == 5
    (run,) = read_wandb(tmp_path)
    assert run.project == "lakes" and run.config["candidates"] == ["bc", "dual-v"]
    assert run.rows[2]["fit/low"] <= run.rows[2]["fit/gain"] and "candidate/gain" in run.rows[0]
    assert "--overwrite" in dualrl("fit log.npz --out fitted").err
    assert "Verdict" in dualrl("evaluate fitted --dataset log.npz").out
