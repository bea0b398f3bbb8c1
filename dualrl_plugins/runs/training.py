"""Trains an agent from its settings, and goes on where an earlier attempt stopped."""

import dataclasses
import sys
import time
import uuid
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import gymnasium as gym
from stable_baselines3.common import logger as sb3
from stable_baselines3.common.utils import configure_logger

from dualrl_plugins.core.environments import discretized, make_env
from dualrl_plugins.core.sharing import WITHHELD
from dualrl_plugins.data.conform import time_limit
from dualrl_plugins.evaluation.episodes import check_fit, exact_model_for, exact_returns
from dualrl_plugins.runs import build
from dualrl_plugins.runs.config import FIELDS, INCIDENTAL, RunConfig, agent_factory, agent_settings
from dualrl_plugins.runs.folder import Row, RunFolder
from dualrl_plugins.runs.settings import Settings, Source, flatten, merge, read_settings
from dualrl_plugins.runs.shared import shared_settings
from dualrl_plugins.runs.sources import fingerprints, with_absolute_paths
from dualrl_plugins.runs.supervisor import Supervisor, can_resume
from dualrl_plugins.tracking.base import MetricsWriter


def train(config: Source, *, resume: bool = False, wait: bool = False, progress_bar: bool = False) -> Row:
    """Run what a mapping or a TOML file describes, and return the last row of metrics.

    Args:
        resume: go on with the run in `out`, or start it if there is none. A finished one is left alone.
        wait: if another process is training in `out`, wait for it rather than refuse.
    """
    with ExitStack() as stack:
        run = claim(config, stack, resume, wait)
        return run.train(progress_bar) if isinstance(run, Run) else run


def claim(config: Source, stack: ExitStack, resume: bool, wait: bool) -> Run | Row:
    """The run, with its folder locked until `stack` closes, or the last row of one that has finished."""
    given = with_absolute_paths(read_settings(config))
    out = given.get("out")
    folder = RunFolder(out) if isinstance(out, str) else None
    if folder is None and resume:
        raise ValueError("To resume a run, give its folder as --out.")
    # Bad settings must leave no folder behind, so a new run is built before it claims one.
    run = None if folder is not None and folder.taken() else Run(given, stack, folder)
    if folder is not None:
        stack.enter_context(folder.locked(wait))
        if folder.taken():
            given = _continued(given, folder, resume)
            folder.unpack()
            if (result := folder.read_result()) is not None:
                folder.check_model()
                if result["step"] >= given["timesteps"]:
                    return result
            return _reopened(given, stack, folder)
        stack.callback(folder.clear_if_empty)
    return run or Run(given, stack, folder)


def _continued(given: Settings, folder: RunFolder, resume: bool) -> Settings:
    """The settings of the run in `folder`, provided that `given` describes the same run."""
    if not resume:
        raise ValueError(
            f"{folder.path} already holds a run. Add --resume to go on, or choose another --out."
        )
    if not folder.config.exists():
        raise ValueError(f"{folder.path} has no {folder.config.name}, so what it holds cannot be resumed.")
    stored, state = folder.read_config(), folder.read_state()
    if not isinstance(stored.get("agent"), str):
        raise ValueError(f"{folder.config} is damaged: it names no agent.")
    known = agent_settings(agent_factory(stored["agent"]))
    if known and folder.model.exists():  # it may be from a release whose agent had other settings
        for key in sorted(stored.keys() - {*known, *FIELDS}):
            warnings.warn(
                f"{stored['agent']} has no setting {key!r}, so the run goes on without it.", stacklevel=1
            )
            del stored[key]
    given = {key: value for key, value in given.items() if (key, value) != ("policy", "auto")}
    settings = merge(
        stored, {key: value for key, value in given.items() if value is not None or key not in FIELDS}
    )
    config = RunConfig.of(settings)
    if config.wandb_group != stored.get("wandb_group"):
        config.check_effects()
    before, prints = flatten(stored), state.get("data", {})
    now = {name: digest for name, digest in fingerprints(settings).items() if name in prints}
    for key, value in flatten(settings).items():
        free = key.split(".")[0] in INCIDENTAL or key in now  # the data may have moved
        longer = key == "timesteps" and value > before.get(key, 0)
        if value != before.get(key) and not (free or longer):
            raise ValueError(f"The run in {folder.path} has {key}={before.get(key)!r}, not {value!r}.")
    for name, digest in now.items():
        if digest != prints[name]:
            raise ValueError(f"{settings[name]} is not the {name} that the run in {folder.path} began with.")
    return {"timesteps": RunConfig.timesteps} | settings


def _reopened(settings: Settings, stack: ExitStack, folder: RunFolder) -> Run:
    """An agent names a setting that has no effect. A run that has begun with one goes on without it."""
    while True:
        try:
            return Run(settings, stack, folder, resumed=True)
        except ValueError as error:
            if (idle := getattr(error, "name", None)) not in settings.keys() & folder.read_config().keys():
                raise
            settings = {key: value for key, value in settings.items() if key != idle}


def _start_again(config: RunConfig, folder: RunFolder) -> None:
    """Make way for an agent that cannot go on from its model file."""
    why = f"{config.agent} cannot go on from its model file, which holds pickles and no collected data"
    if folder.result.exists():
        raise ValueError(f"{why}, so the run in {folder.path} cannot be made longer. Choose another --out.")
    warnings.warn(f"{why}. It starts again, and what it had is in {folder.set_aside()}.", stacklevel=1)


class Run:
    """An agent that is ready to learn, and its config with every default filled in."""

    def __init__(
        self, settings: Settings, stack: ExitStack, folder: RunFolder | None, resumed: bool = False
    ) -> None:
        config, self.folder, self._finished = RunConfig.of(settings), folder, False
        if not resumed:
            config.check_effects()

        def make(env_id: str | None, arguments: Settings) -> gym.Env | None:
            return None if env_id is None else stack.enter_context(make_env(env_id, arguments))

        env, self.eval_env = make(config.env, config.env_args), make(config.env, config.env_args)
        if (other := make(config.eval_env, {})) is not None:
            self.eval_env = discretized(other, env)
        arguments = build.agent_arguments(config)
        self.agent, policy = build.make_agent(config, env, arguments)
        self.loggers = [build.make_part("logger", described) for described in config.loggers]
        if resumed and folder is not None and folder.model.exists():
            if can_resume(self.agent):
                self.agent = type(self.agent).load(folder.model, env, **arguments)
            else:
                _start_again(config, folder)
        if self.eval_env is not None:
            check_fit(self.agent, self.eval_env)
        known = agent_settings(agent_factory(config.agent)) - {*FIELDS}
        defaults = {
            key: value
            for key, value in getattr(self.agent, "config", {}).items()
            if key in known and WITHHELD not in repr(value)
        }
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

    def train(self, progress_bar: bool = False) -> Row:
        with self.supervised() as supervisor, supervisor.catching_signals():
            if (remaining := self.config.timesteps - self.agent.num_timesteps) > 0:
                self.agent.learn(
                    remaining,
                    supervisor,
                    log_interval=None,
                    reset_num_timesteps=not self.agent.num_timesteps,
                    progress_bar=progress_bar,
                )
            self.conclude(supervisor)
        return supervisor.row

    @contextmanager
    def supervised(self) -> Iterator[Supervisor]:
        """Sends what the agent logs to the folder and the trackers."""
        agent, config, folder = self.agent, self.config, self.folder
        settings = {key: value for key, value in config.flat().items() if key != "out"}
        state: Row = {"id": uuid.uuid4().hex[:12], "logged_until": -1}
        last = {} if folder is None else self._rewind(folder, settings, state)
        supervisor = Supervisor(config, self.eval_env, folder, last)
        agent.set_logger(self._outputs(MetricsWriter(supervisor.record)))
        supervisor.init_callback(agent)  # `learn` may have nothing left to do
        with ExitStack() as stack:
            stack.callback(agent.logger.close)
            for logger in self.loggers + build.wandb_loggers(config, state["id"]):
                logger.attach(agent, self._tracked(settings), state["logged_until"])
                stack.push(lambda _, error, __, logger=logger: logger.detach(self._finished, error))
            agent.start_time = time.time_ns()  # the last row needs it in any case
            yield supervisor

    def conclude(self, supervisor: Supervisor) -> None:
        """The last row goes before the last model, as what an agent logs is not in its file."""
        folder = self.folder
        try:
            if folder is not None and not can_resume(self.agent):  # it has no checkpoint to fall back on
                supervisor.checkpoint(folder)
            if supervisor.resumed_at < self.config.timesteps:
                self._record_exact_returns()
                supervisor.dump(self.config.final_episodes or 0)
            self._finished = True
        finally:
            if folder is not None:
                supervisor.save(folder, supervisor.row if self._finished else None)

    def _tracked(self, settings: Settings) -> Settings:
        """What trackers are told. The agent knows best which of its settings are choices, and not text."""
        own = {key: value for key, value in getattr(self.agent, "config", {}).items() if key not in FIELDS}
        told = {key: value for key, value in settings.items() if key not in INCIDENTAL}
        return shared_settings(told, lambda _: WITHHELD) | own

    def _rewind(self, folder: RunFolder, settings: Settings, state: Row) -> Row:
        """Bring the folder back to the agent's timestep. Updates `state`, and returns the last row kept."""
        rows = folder.read_metrics()
        state |= folder.read_state() if folder.taken() else {}
        # Trackers have seen the rows that are now dropped, and must not get them twice.
        state["logged_until"] = max([state["logged_until"], *(row["step"] for row in rows)])
        folder.write_config(settings)  # first, while it is plain whose config.toml is there
        folder.write_state(state | {"data": fingerprints(settings)})
        folder.rewind(kept := [row for row in rows if row["step"] <= self.agent.num_timesteps])
        return kept[-1] if kept else {}

    def _outputs(self, writer: MetricsWriter) -> sb3.Logger:
        agent = self.agent
        if agent.tensorboard_log:
            outputs = configure_logger(agent.verbose, agent.tensorboard_log, "run", not agent.num_timesteps)
        else:
            outputs = sb3.Logger(None, [sb3.HumanOutputFormat(sys.stdout)] if agent.verbose else [])
        outputs.output_formats.append(writer)
        return outputs

    def _record_exact_returns(self) -> None:
        mdp = None if self.eval_env is None else exact_model_for(self.agent, self.eval_env)
        if mdp and self.agent.gamma < 1:
            value, optimum = exact_returns(self.agent, mdp)
            self.agent.logger.record("eval/exact_return", value)
            self.agent.logger.record("eval/optimal_return", optimum)
