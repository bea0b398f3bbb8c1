"""RL Zoo patches Gymnasium and seeds the global generators, so it gets a process of its own."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from dualrl_agents import Agent, zoo

PAGE = (Path(__file__).parents[1] / "docs/rl-zoo.md").read_text(encoding="utf-8")
COMMANDS = [shlex.split(line) for line in re.findall(r"^(?:python -m|dualrl) .*", PAGE, re.M)]
ZOO = "python -m dualrl_agents.zoo"
SMALL = "--env Pendulum-v1 --conf-file small.yml --seed 0"
MORE = [
    f"{ZOO} train --algo psrl --env dualrl/NChain-v0 --conf-file plain.yml --save-freq 50 -params "
    "n_envs:2 --log-interval -2",
    f"{ZOO} enjoy --algo psrl --env dualrl/NChain-v0 -f logs --no-render -n 10 --load-checkpoint 50",
    f"{ZOO} train --algo il-q --env FrozenLake-v1 --conf-file agents.yml",
    f"{ZOO} enjoy --algo il-q --env FrozenLake-v1 -f logs --no-render -n 10",
    f"{ZOO} train --algo psrl --env FrozenLake-v1 --conf-file tracked.yml",
    f"{ZOO} enjoy --algo psrl --env FrozenLake-v1 -f logs --no-render -n 10",
    f"{ZOO} train --algo dual-v --env Pictures-v0 --conf-file pictures.yml",
    f"{ZOO} enjoy --algo dual-v --env Pictures-v0 -f logs --no-render -n 3",
    f"{ZOO} train --algo hucrl {SMALL}",
    f"{ZOO} train --algo hucrl {SMALL} -n 30 --trained-agent logs/hucrl/Pendulum-v1_1/Pendulum-v1.zip",
    f"{ZOO} enjoy --algo hucrl --env Pendulum-v1 -f logs --no-render -n 10",
]
DRIVER = """
import json, runpy, sys, gymnasium as gym
pictures = gym.spaces.Box(0, 255, (36, 40, 3), "uint8")
gym.register("Pictures-v0", lambda **_: gym.wrappers.TransformObservation(
    gym.make("CartPole-v1"), lambda _: pictures.sample(), pictures
))
for words in json.loads(sys.argv[1]):
    module, *sys.argv[1:] = words[2:] if words[0] == "python" else ["dualrl_plugins.cli", *words[1:]]
    print("COMMAND", *words)
    try:
        runpy.run_module(module, run_name="__main__")
    except SystemExit as stop:
        assert not stop.code, words
"""


def test_every_agent_trains_and_replays(tmp_path):
    settings = re.search(r"```yaml\n(.*?)```", PAGE, re.S)[1]
    (tmp_path / "agents.yml").write_text(settings)
    (tmp_path / "plain.yml").write_text("default: {policy: TabularPolicy, n_timesteps: 100}")
    (tmp_path / "small.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 20, learning_starts: 19}")
    (tmp_path / "pictures.yml").write_text("default: {policy: CnnPolicy, n_timesteps: 3}")
    (tmp_path / "tracked.yml").write_text(
        "default: {policy: TabularPolicy, n_timesteps: 5, callback: dualrl_plugins.WandbLogger}"
    )
    commands = json.dumps(COMMANDS + [command.split() for command in MORE])
    run = subprocess.run(
        [sys.executable, "-c", DRIVER, commands], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr

    outputs = dict(part.split("\n", 1) for part in run.stdout.split("COMMAND ")[1:])
    chain, lake, cartpole = (
        float(re.search(r"Mean reward: (\S+)", outputs[" ".join(words)])[1])
        for words in COMMANDS
        if "enjoy" in words
    )
    assert chain > 50 and lake > 0.5 and cartpole > 5
    assert Agent.load(tmp_path / "logs/cdpo/dualrl-NChain-v0_1/dualrl-NChain-v0.zip").options.eta == 0.1
    assert Agent.load(tmp_path / "logs/hucrl/Pendulum-v1_2/Pendulum-v1.zip").context.n_observed == 50


def test_saving_a_buffer_that_the_zoo_would_skip_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["zoo", "train", "--algo=dual-v", "--save-replay-buffer"])
    with pytest.raises(SystemExit, match="no effect"):
        zoo.main()


def test_an_unknown_script_gets_the_usage(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["zoo", "play"])
    with pytest.raises(SystemExit, match=r"train\|enjoy"):
        zoo.main()
