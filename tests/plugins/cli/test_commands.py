import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from dualrl_plugins import Dataset, fit, load_model
from dualrl_plugins.cli import demo, demo_log
from dualrl_plugins.runs.folder import RunFolder

LAKE = "--env FrozenLake-v1 --env-arg is_slippery=false"
QUICK = "--timesteps 4 --eval-episodes 1"


def facts(output):
    return {line.split("  ")[0]: line.split("  ")[-1].strip() for line in output.splitlines()}


def test_help_loads_nothing_heavy():
    script = "import sys, dualrl_plugins.cli\ntry: dualrl_plugins.cli.main()\nfinally: print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", script, "--help"], text=True).split()
    assert {"demo", "train", "collect", "evaluate", "plot", "sweep", "plugins"} <= set(words)
    assert not {"torch", "numpy", "gymnasium", "wandb", "matplotlib", "mujoco"} & set(words)


def test_from_data_to_an_exported_policy(dualrl):
    assert dualrl("collect --uniform --steps 3000 --out data.npz", LAKE).code == 0
    assert "16 of 16 states" in dualrl("inspect data.npz").out
    assert (
        facts(dualrl("train dual-v --dataset data.npz --gamma 0.9 --out run", LAKE, QUICK).out)[
            "eval/mean_reward"
        ]
        == "1"
    )

    measured = facts(dualrl("evaluate run --episodes 3").out)
    assert "is_slippery=False" in measured["Env"] and measured["Mean length"] == "6"
    assert float(measured["Exact return"].split()[0]) == float(measured["Optimum"]) == pytest.approx(0.9**5)
    assert facts(dualrl("evaluate run/model.zip --env-arg is_slippery=true").out)["Mean length"] != "6"

    dualrl("collect --model run --deterministic --steps 12 --out expert.npz")
    assert Dataset.load("expert.npz").episode_returns().tolist() == [1, 1]
    assert (
        "exists" in dualrl("collect --model run --out expert.npz").err
        and len(Dataset.load("expert.npz")) == 12
    )

    assert dualrl("plot run").out.split() == ["run/eval-mean_reward.png", "run/values.png"]
    assert dualrl("export run policy.pt2").code == 0
    actions = torch.export.load("policy.pt2").module()(torch.arange(16))
    assert actions.tolist() == load_model("run").predict(np.arange(16), deterministic=True)[0].tolist()


def test_flags_override_the_config_and_reach_the_agent(dualrl):
    Path("run.toml").write_text(
        'agent = "dual-q"\nenv = "Pendulum-v1"\ngamma = 0.5\nbatch_size = 4\nout = "run"'
    )
    network = "--policy_kwargs.net_arch=[5] --policy_kwargs.activation_fn Tanh --solver.name orthogonal"
    assert dualrl("train --config run.toml --gamma=0.7 --seed 3", network, QUICK).code == 0
    agent = load_model("run")
    assert (type(agent).__name__, agent.gamma, agent.batch_size, agent.seed) == ("DualQ", 0.7, 4, 3)
    assert agent.policy_kwargs == {"net_arch": [5], "activation_fn": torch.nn.Tanh}
    assert type(agent.solver).__name__.startswith("Orthogonal")


def test_a_binned_policy_runs_on_the_continuous_env(dualrl):
    car = "--env dualrl/DiscreteMountainCar-v0 --env-arg bins=30 --dataset uniform:100000"
    trained = dualrl("train dual-v --eval-env MountainCar-v0 --out run", car, QUICK)
    assert float(facts(trained.out)["eval/mean_reward"]) > -200
    measured = facts(dualrl("evaluate run --env MountainCar-v0 --episodes 3").out)
    assert float(measured["Mean length"]) < 200 and "Optimum" not in measured


def test_a_table_with_odd_columns_trains_without_an_env(dualrl):
    Path("log.csv").write_text("x,push,pay,then,terminated\n" + "0.5,0,1,0.1,0\n0.2,1,0,0.3,1\n" * 5)
    columns = [
        f"--column={pair}"
        for pair in ("observations=x", "actions=push", "rewards=pay", "next_observations=then")
    ]
    assert facts(dualrl("inspect log.csv", columns).out)["Steps"].startswith("10")
    assert dualrl("train dual-v --dataset log.csv --timesteps 2 --out run", columns).code == 0
    assert RunFolder("run").read_config()["policy"] == "MlpPolicy"
    assert "--env" in dualrl("evaluate run").err


@pytest.mark.filterwarnings("default")
def test_thin_data_gets_a_coverage_report(dualrl):
    done = dualrl("train dual-v --env Taxi-v4 --dataset uniform:50", QUICK)
    assert done.code == 0 and 0 < float(facts(done.out)["coverage/states"]) <= 0.1
    assert done.err.startswith("Warning: The data has steps from")


def test_a_plugins_agent_and_logger_work_and_a_missing_one_is_named(dualrl, install_plugin, monkeypatch):
    source = """
        from dualrl_agents import PSRL
        from dualrl_plugins import Logger
        class Mine(PSRL): pass
        class Printer(Logger):
            def log(self, metrics, step): print("row", step)
        @hookimpl
        def dualrl_agents(): return {"mine": Mine}
        @hookimpl
        def dualrl_loggers(): return {"printer": Printer}
        """
    install_plugin("cli-guest", source)
    assert "row 4" in dualrl("train mine --logger printer --out run", LAKE, QUICK).out
    assert dualrl("evaluate run --episodes 1").code == 0
    monkeypatch.setattr(sys, "path", sys.path[1:])
    install_plugin("cli-bystander", "")
    assert "Install cli-guest" in dualrl("evaluate run").err


def test_a_run_folder_never_chooses_what_is_imported(dualrl):
    dualrl("train psrl --out run", LAKE, QUICK)
    config = RunFolder("run").config
    config.write_text(config.read_text().replace("FrozenLake-v1", "this:Zen-v0"))
    assert "--env this:Zen-v0" in dualrl("evaluate run").err and "this" not in sys.modules


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train --env Taxi-v4", "Name an agent"),
        ("train dual-w --env Taxi-v4", "Known: bc, cdpo"),
        ("train dual-v dual-q --env Taxi-v4", "one agent"),
        ("train dual-v --env Taxy-v4", "Did you mean"),
        ("train dual-v --env Taxi-v4 --out run --alhpa 1", "Did you mean 'alpha'"),
        ("train dual-v --env Taxi-v4 --out run --alpha -1", "not -1"),
        ("train dual-v --env Taxi-v4 --out run --logger nope", "Unknown logger"),
        ("train dual-v --env Taxi-v4 --out run --env-arg colour=1", "colour"),
        ("train dual-v --env Taxi-v4 --out run --dataset [red]a[/b].npz", "[red]a[/b].npz"),
        ("train dual-v --env Taxi-v4 --resume", "--out"),
        ("train dual-v --env CartPole-v1 --policy TabularPolicy --out run", "Use MlpPolicy"),
        ("train sb3:sac --env Taxi-v4 --out run", "only supports"),
        ("train sb3:dqn --env Taxi-v4 --dataset random:5", "takes no dataset"),
        ("train --config none.toml", "none.toml"),
        ("collect --env Taxi-v4 --out data.csv", ".npz"),
        ("collect --out data.npz", "--env"),
        ("evaluate nothing", "no model"),
        ("inspect nothing.npz", "nothing.npz"),
        ("plot .", "no run"),
        ("sweep none.toml", "none.toml"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(dualrl, command, cause):
    done = dualrl(command)
    assert (
        done.code == 1 and done.err.startswith("Error: ") and done.err.count("\n") == 1 and cause in done.err
    )
    assert not list(Path().iterdir())


def test_the_demo_prints_returns_near_the_optimum_and_draws_five_figures(dualrl, monkeypatch):
    for name, value in {"N_SEEDS": 1, "N_EPISODES": 3, "N_POINTS": 4, "CHAIN_STEPS": {8: 600}}.items():
        monkeypatch.setattr(demo, name, value)
    monkeypatch.setattr(demo_log, "N_FIELDS", 10)
    monkeypatch.setattr(demo_log, "N_TRUE_FIELDS", 10)
    monkeypatch.setattr(demo_log, "fit", lambda log, *_, **__: fit(log, candidates=[], updates=5))
    done = dualrl("demo --out figures")
    assert "The true gain is" in done.out and "3 mm" in Path("figures/report.html").read_text()
    rows = [line.split()[-3:] for line in done.out.splitlines() if "*" in line]
    assert len(rows) == 3 and all(1.03 * float(best) < float(exact) <= float(best) for exact, best, _ in rows)
    drawn = {path.stem for path in Path("figures").glob("*.png")}
    assert drawn == {"dual-q", "dual-v", "il-q", "chain-posterior", "chain-regret"}
