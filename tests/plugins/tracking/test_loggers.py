import csv
import http.server
import threading
import time

import gymnasium as gym
import pytest
import wandb
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import configure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dualrl_agents import CDPO, DualV
from dualrl_plugins import Dataset, Logger, TrackingWarning, WandbLogger, load_model, train


class Memory(Logger):
    def start(self, config):
        self.config, self.rows, self.closed = config, {}, False

    def log(self, metrics, step):
        self.rows[step] = metrics

    def close(self):
        self.closed = True


def chain_agent(**settings):
    return CDPO("TabularPolicy", "dualrl/NChain-v0", seed=0, **settings)


def test_a_small_logger_gets_the_config_and_every_row():
    agent = chain_agent(eta=0.1).learn(30, callback=(logger := Memory()), log_interval=10)
    assert logger.config["eta"] == 0.1 and list(logger.rows) == [10, 20, 30] and logger.closed
    assert logger.rows[30]["rollout/regret"] == agent.regret
    agent.learn(10)
    assert list(logger.rows) == [10, 20, 30]


def test_stable_baselines_algorithms_are_logged_too():
    model = A2C("MlpPolicy", "CartPole-v1", n_steps=4)
    model.set_logger(configure(None, []))
    model.learn(12, callback=(logger := Memory()), log_interval=1)
    assert logger.config["n_steps"] == 4
    assert type(logger.rows[12]["train/value_loss"]) is float


@pytest.mark.parametrize("method", ["start", "log", "log_model", "close"])
def test_a_failing_logger_warns_once_and_changes_no_learning(method):
    failing = type("Failing", (Memory,), {method: lambda *_: 1 / 0})()
    with pytest.warns(TrackingWarning, match=f"Failing.{method} failed") as caught:
        agent = chain_agent().learn(50, callback=failing, log_interval=10)
    assert len(caught) == 1
    assert agent.regret == chain_agent().learn(50).regret


def test_stable_baselines_outputs_work_beside_a_logger(tmp_path, capsys):
    agent = chain_agent()
    agent.set_logger(configure(str(tmp_path), ["stdout", "csv", "tensorboard"]))
    agent.learn(20, callback=(logger := Memory()), log_interval=10)
    regrets = pytest.approx([row["rollout/regret"] for row in logger.rows.values()])
    rows = csv.DictReader((tmp_path / "progress.csv").read_text().splitlines())
    assert [float(row["rollout/regret"]) for row in rows] == regrets
    assert [
        event.value for event in EventAccumulator(str(tmp_path)).Reload().Scalars("rollout/regret")
    ] == regrets
    assert "regret" in capsys.readouterr().out


def test_an_offline_run_holds_config_metrics_value_maps_and_model(tmp_path, read_wandb):
    env = gym.make("dualrl_envs:dualrl/DiscreteMountainCar-v0", bins=10)
    agent = DualV("TabularPolicy", env, dataset=Dataset.uniform(env, 5000), divergence="kl", seed=0)
    agent.learn(20, callback=WandbLogger(project="cars", dir=tmp_path), log_interval=10)
    (run,) = read_wandb(tmp_path)
    assert wandb.run is None and run.project == "cars" and run.config["divergence"] == "kl"
    assert [(row["global_step"], row["train/alpha"]) for row in run.rows[:2]] == [
        (10, agent.alpha),
        (20, agent.alpha),
    ]
    assert (run.files / run.rows[2]["figures/values/path"]).read_bytes().startswith(b"\x89PNG")
    (artifact,) = run.artifacts
    copy = load_model(artifact.manifest.contents[0].local_path)
    assert artifact.type == "model" and (copy.policy.table == agent.policy.table).all()


def test_a_users_run_is_reused_and_left_open(tmp_path, read_wandb):
    with wandb.init(project="mine", dir=tmp_path, config={"eta": "mine"}) as active:
        agent, logger = CDPO("MlpPolicy", "Pendulum-v1", seed=0), WandbLogger(project="other")
        agent.learn(4, callback=logger).learn(2, callback=logger)
        assert wandb.run is active
    (run,) = read_wandb(tmp_path)
    assert run.project == "mine" and run.config["eta"] == "mine" and run.config["gamma"] == 0.99
    assert [row["global_step"] for row in run.rows] == [4, 2]


def test_a_resumed_run_stays_one_wandb_run_with_no_row_twice(tmp_path, read_wandb, monkeypatch):
    config = {"agent": "sb3:a2c", "env": "CartPole-v1", "timesteps": 40, "log_every": 10, "eval_episodes": 0}
    config |= {"out": tmp_path, "wandb": "resumed", "wandb_group": "a group"}
    with monkeypatch.context() as patch:
        patch.setattr(A2C, "train", lambda self: self.num_timesteps < 25 or 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(config)
    time.sleep(1)  # wandb names a run's folder after the second in which it starts
    train(config, resume=True)
    first, second = read_wandb(tmp_path)
    assert first.id == second.id and second.group == "a group"
    assert (first.exit_code, second.exit_code) == (1, 0)
    assert [row["global_step"] for row in first.rows + second.rows] == [10, 20, 30, 40]


def test_a_wandb_sweep_agent_chooses_the_run(dualrl, tmp_path, read_wandb, monkeypatch):
    wandb.teardown()  # wandb reads the environment once
    for name, value in {"SWEEP_ID": "sweep", "RUN_ID": "chosen", "PROJECT": "swept", "DIR": tmp_path}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    flags = (
        "--agent=dual-q --timesteps=2 --eval_episodes=1 --learning_rate=1e-05 --telescope=True --budget=None"
    )
    done = dualrl("train --env CartPole-v1", flags, ["--policy_kwargs.net_arch=[8, 8]"])
    wandb.teardown()
    (run,) = read_wandb(tmp_path)
    assert done.code == 0 and (run.id, run.project) == ("chosen", "swept")
    assert run.config["policy_kwargs"] == {"net_arch": [8, 8]} and run.config["learning_rate"] == 1e-5
    assert "eval/mean_reward" in run.rows[-1]


def test_with_its_server_down_wandb_records_offline(tmp_path, read_wandb, monkeypatch):
    class Down(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_error(503)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Down) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        wandb.teardown()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_MODE", "online")
        try:
            with pytest.warns(TrackingWarning, match="recorded offline"):
                agent = chain_agent().learn(20, callback=WandbLogger("down", timeout=0.5, dir=tmp_path))
        finally:
            wandb.teardown()
            server.shutdown()
    (run,) = read_wandb(tmp_path)
    assert run.rows[0]["rollout/regret"] == agent.regret


class Crash(BaseCallback):
    def _on_step(self):
        return self.n_calls < 5 or 1 / 0


def test_a_crash_fails_the_wandb_run_and_keeps_its_model(tmp_path, read_wandb):
    with pytest.raises(ZeroDivisionError):
        chain_agent().learn(20, [WandbLogger(dir=tmp_path, id="lr=0.1"), Crash()])
    (run,) = read_wandb(tmp_path)
    assert run.exit_code == 1 and [artifact.name for artifact in run.artifacts] == ["model-lr_0.1"]


def test_an_earlier_error_does_not_fail_a_run_and_a_second_end_is_harmless():
    try:
        raise ValueError
    except ValueError:
        chain_agent().learn(5, logger := Memory())
    assert logger.closed and logger.error is None
    logger.closed = False
    logger.on_training_end()  # as RL Zoo does
    assert not logger.closed


@pytest.mark.filterwarnings("ignore:WandbLogger.log_model")  # the run has ended with its owner
def test_a_crashed_baselines_run_is_failed_and_not_adopted(tmp_path, read_wandb):
    model = A2C("MlpPolicy", "CartPole-v1")
    model.set_logger(configure(str(tmp_path), []))
    with pytest.raises(ZeroDivisionError):
        model.learn(20, [WandbLogger("one", dir=tmp_path), Crash()])
    model.gamma = 0.5
    model.learn(5, [WandbLogger("two", dir=tmp_path), WandbLogger()])  # the last joins a live run
    runs = {run.project: (run.exit_code, run.config["gamma"]) for run in read_wandb(tmp_path)}
    assert runs == {"one": (1, 0.99), "two": (0, 0.5)}
    assert wandb.run is None and not model.logger.output_formats


@pytest.mark.parametrize("kind", [dict, wandb.Settings])
def test_a_users_wandb_settings_join_the_private_ones(tmp_path, kind):
    logger = WandbLogger(dir=tmp_path, settings=kind(host="mine"))
    chain_agent().learn(2, logger)
    assert (logger.run.settings.host, logger.run.settings.console) == ("mine", "off")
