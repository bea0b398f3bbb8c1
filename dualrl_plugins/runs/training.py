"""Trains an agent from its settings, and goes on where an earlier attempt stopped."""

import dataclasses
import sys
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

import gymnasium as gym
from stable_baselines3.common import logger as sb3
from stable_baselines3.common.utils import configure_logger

from dualrl_plugins.core.environments import discretized, make_env
from dualrl_plugins.data.conform import time_limit
from dualrl_plugins.evaluation.episodes import check_fit, exact_model, exact_returns
from dualrl_plugins.runs import build
from dualrl_plugins.runs.config import FIELDS, INCIDENTAL, RunConfig, agent_factory, agent_settings
from dualrl_plugins.runs.folder import Row, RunFolder
from dualrl_plugins.runs.settings import Settings, Source, flatten, merge, read_settings
from dualrl_plugins.runs.sources import DATA, fingerprints, with_absolute_paths
from dualrl_plugins.runs.supervisor import Supervisor, can_resume
from dualrl_plugins.tracking.base import MetricsWriter


def train(config: Source, *, resume: bool = False, wait: bool = False, progress_bar: bool = False) -> Row:
    """Run what a mapping or a TOML file describes, and return the last row of metrics.

    Args:
        resume: go on with the run in `out`, or start it if there is none. A finished one is left alone.
        wait: if another process is training in `out`, wait for it rather than refuse.
    """
    given = with_absolute_paths(read_settings(config))
    out = given.get("out")
    folder = RunFolder(Path(out).expanduser()) if isinstance(out, str) else None
    if folder is None and resume:
        raise ValueError("To resume a run, give its folder as --out.")
    with ExitStack() as stack:
        # Bad settings must leave no folder behind, so a new run is built before it claims one.
        run = None if folder is not None and folder.taken() else _Run(given, stack)
        if folder is not None:
            stack.enter_context(folder.locked(wait))
            if folder.taken():
                given = _continued(given, folder, resume)
                result = folder.read_result()
                if result is not None and result["step"] >= given["timesteps"]:
                    return result
                run = _Run(given, stack, folder.model)
            else:
                stack.callback(folder.clear_if_empty)
        return (run or _Run(given, stack)).finish(folder, progress_bar)


def _continued(given: Settings, folder: RunFolder, resume: bool) -> Settings:
    """The settings of the run in `folder`, provided that `given` describes the same run."""
    if not resume:
        raise ValueError(
            f"{folder.path} already holds a run. Add --resume to go on, or choose another --out."
        )
    if not folder.config.exists():
        raise ValueError(f"{folder.path} has no {folder.config.name}, so what it holds cannot be resumed.")
    stored, state = folder.read_config(), folder.read_state()
    given = {key: value for key, value in given.items() if (key, value) != ("policy", "auto")}
    settings = merge(
        stored, {key: value for key, value in given.items() if value is not None or key not in FIELDS}
    )
    RunConfig.of(settings)
    before, prints = flatten(stored), fingerprints(settings)
    for key, value in flatten(settings).items():
        free = key.split(".")[0] in INCIDENTAL or key in prints  # a data file may have moved
        longer = key == "timesteps" and value > before.get(key, 0)
        if value != before.get(key) and not (free or longer):
            raise ValueError(f"The run in {folder.path} has {key}={before.get(key)!r}, not {value!r}.")
    for name in DATA:
        if name in prints and state and state["data"].get(name) != prints[name]:
            raise ValueError(f"{settings[name]} is not the {name} that the run in {folder.path} began with.")
    return {"timesteps": RunConfig.timesteps} | settings


class _Run:
    """An agent that is ready to learn, and its config with every default filled in."""

    def __init__(self, settings: Settings, stack: ExitStack, checkpoint: Path | None = None) -> None:
        config = RunConfig.of(settings)

        def make(env_id: str | None, arguments: Settings) -> gym.Env | None:
            return None if env_id is None else stack.enter_context(make_env(env_id, arguments))

        env, self.eval_env = make(config.env, config.env_args), make(config.env, config.env_args)
        if (other := make(config.eval_env, {})) is not None:
            self.eval_env = discretized(other, env)
        arguments = build.agent_arguments(config)
        self.agent, policy = build.make_agent(config, env, arguments)
        if checkpoint is not None and checkpoint.exists() and can_resume(self.agent):
            self.agent = type(self.agent).load(checkpoint, env, **arguments)
        if self.eval_env is not None:
            check_fit(self.agent, self.eval_env)
        elif config.eval_every:
            raise ValueError("eval_every needs an env to evaluate in.")
        self.loggers = [build.make_part("logger", described) for described in config.loggers]
        known = agent_settings(agent_factory(config.agent)) - {*FIELDS}
        defaults = {key: value for key, value in getattr(self.agent, "config", {}).items() if key in known}
        limited = self.eval_env is not None and time_limit(self.eval_env) and config.eval_episodes
        usual_gap = max(config.timesteps // 10, 1) if limited else 0
        self.config = dataclasses.replace(
            config,
            policy=policy,
            log_every=config.log_every or max(config.timesteps // 100, 1),
            eval_every=usual_gap if config.eval_every is None else config.eval_every,
            final_episodes=config.eval_episodes if config.final_episodes is None else config.final_episodes,
            settings=defaults | config.settings,
        )

    def finish(self, folder: RunFolder | None, progress_bar: bool) -> Row:
        agent, config = self.agent, self.config
        settings = {key: value for key, value in config.flat().items() if key != "out"}
        state: Row = {"id": uuid.uuid4().hex[:12], "logged_until": -1}
        last = {} if folder is None else self._rewind(folder, settings, state)
        supervisor = Supervisor(config, self.eval_env, folder, last)
        agent.set_logger(self._outputs(MetricsWriter(supervisor.record)))
        supervisor.init_callback(agent)  # `learn` may have nothing left to do
        finished = False
        with ExitStack() as stack:
            stack.callback(agent.logger.close)
            for logger in self.loggers + build.wandb_loggers(config, state["id"]):
                logger.attach(agent, settings, state["logged_until"])
                stack.callback(lambda logger=logger: logger.detach(results=finished))  # type: ignore[misc]
            with supervisor.catching_signals():
                self._learn(supervisor, progress_bar)
                if folder is not None:
                    supervisor.save(folder)
            self._record_exact_returns()
            supervisor.dump(config.final_episodes or 0)
            finished = True
            if folder is not None:
                folder.flush()
        if folder is not None:
            folder.write_result(supervisor.row)
        return supervisor.row

    def _rewind(self, folder: RunFolder, settings: Settings, state: Row) -> Row:
        """Bring the folder back to the agent's timestep. Updates `state`, and returns the last row kept."""
        rows = folder.read_metrics()
        state |= folder.read_state() if folder.taken() else {}
        # Trackers have seen the rows that are now dropped, and must not get them twice.
        state["logged_until"] = max([state["logged_until"], *(row["step"] for row in rows)])
        folder.write_state(state | {"data": fingerprints(settings)})
        folder.write_config(settings)
        until = min(self.agent.num_timesteps, self.config.timesteps - 1)
        folder.rewind(kept := [row for row in rows if row["step"] <= until])
        return kept[-1] if kept else {}

    def _outputs(self, writer: MetricsWriter) -> sb3.Logger:
        agent = self.agent
        if agent.tensorboard_log:
            outputs = configure_logger(agent.verbose, agent.tensorboard_log, "run", not agent.num_timesteps)
        else:
            outputs = sb3.Logger(None, [sb3.HumanOutputFormat(sys.stdout)] if agent.verbose else [])
        outputs.output_formats.append(writer)
        return outputs

    def _learn(self, supervisor: Supervisor, progress_bar: bool) -> None:
        agent, remaining = self.agent, self.config.timesteps - self.agent.num_timesteps
        agent.start_time = time.time_ns()  # the last row needs it in any case
        if remaining > 0:
            fresh = not agent.num_timesteps
            agent.learn(
                remaining, supervisor, log_interval=None, reset_num_timesteps=fresh, progress_bar=progress_bar
            )

    def _record_exact_returns(self) -> None:
        if self.eval_env is not None and (mdp := exact_model(self.eval_env)) and self.agent.gamma < 1:
            value, optimum = exact_returns(self.agent, mdp)
            self.agent.logger.record("eval/exact_return", value)
            self.agent.logger.record("eval/optimal_return", optimum)
