import ast
import csv
import json
import re
import shlex
import sys
from pathlib import Path

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

import dualrl_agents
import dualrl_plugins
from dualrl_agents import CDPO, DualV
from dualrl_plugins import Dataset, evaluate, get, load_model, register_envs, testing
from dualrl_plugins.cli import main
from dualrl_plugins.core import registry

EXAMPLES = Path(__file__).parents[1] / "examples"
SOURCES = sorted(EXAMPLES.glob("src/*/*.py"))
COMMANDS = re.findall(r"^dualrl (.*)", (EXAMPLES / "README.md").read_text(encoding="utf-8"), re.M)
CORRIDOR = "example/Corridor-v0"


@pytest.fixture(scope="module", autouse=True)
def installed(pip_install):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(pip_install(EXAMPLES))
        registry.host.cache_clear()
        register_envs()
        yield
    registry.host.cache_clear()
    del gymnasium.registry[CORRIDOR]
    for name in [name for name in sys.modules if name.startswith("dualrl_example")]:
        del sys.modules[name]


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.name)
def test_each_part_is_short_and_imports_public_names_only(source):
    text = source.read_text(encoding="utf-8")
    assert source.name == "__init__.py" or len(text.splitlines()) < 40
    public = {package.__name__: set(package.__all__) for package in (dualrl_plugins, dualrl_agents)}
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(tuple(public)):
            assert {alias.name for alias in node.names} <= public.get(node.module, set())


def test_the_parts_pass_the_checks():
    testing.check_divergence("le_cam")
    testing.check_model("bootstrap")
    testing.check_solver("residual")
    testing.check_solver("mixture")
    testing.check_objective("filtered")
    testing.check_agent("q-learning")
    check_env(gymnasium.make(CORRIDOR).unwrapped)


@pytest.mark.parametrize(
    "build",
    [
        lambda data: DualV("TabularPolicy", CORRIDOR, dataset=data, divergence="le_cam"),
        lambda data: DualV("TabularPolicy", CORRIDOR, dataset=data, solver=get("solver", "residual")(0.2)),
        lambda data: CDPO("TabularPolicy", CORRIDOR, model="bootstrap", seed=0),
        lambda data: CDPO("TabularPolicy", CORRIDOR, solver="mixture", seed=0),
        lambda data: get("agent", "q-learning")("TabularPolicy", CORRIDOR, dataset=data, seed=0),
    ],
    ids=["divergence", "dual solver", "model", "planner", "agent"],
)
def test_each_part_learns_the_shortest_way_from_python(build, tmp_path):
    env, metrics = gymnasium.make(CORRIDOR), tmp_path / "metrics.csv"
    agent = build(Dataset.collect(env, n_steps=2000)).learn(200, callback=get("logger", "csv")(metrics))
    agent.save(tmp_path / "model")
    assert evaluate(load_model(tmp_path / "model.zip"), env, 1).lengths == [5]
    assert ["200", "time/total_timesteps", "200"] in csv.reader(metrics.read_text().splitlines())


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.split()[1])
def test_each_part_learns_the_shortest_way_from_the_command_line(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="0"):
        main([*shlex.split(command), "--out", "run"])
    assert json.loads(Path("run/result.json").read_text())["eval/mean_ep_length"] == 5
    assert Path("metrics.csv").exists() == ("--logger csv" in command)
