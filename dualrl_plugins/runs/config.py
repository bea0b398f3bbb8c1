"""All that describes a run."""

import dataclasses
import inspect
import os
from annotationlib import Format
from dataclasses import dataclass, field
from typing import Any, Self

from dualrl_plugins.core import registry
from dualrl_plugins.core.checks import check_count, check_number
from dualrl_plugins.core.hookspecs import Factory
from dualrl_plugins.runs.settings import Settings, check_keys
from dualrl_plugins.runs.sources import DRAWN

BASELINES = {f"sb3:{name.lower()}": name for name in ("A2C", "DDPG", "DQN", "PPO", "SAC", "TD3")}
# These say where a run goes and how it is watched. They do not change what it learns.
INCIDENTAL = (
    *("out", "checkpoint_seconds", "wandb", "wandb_group", "loggers"),
    *("device", "verbose", "tensorboard_log"),
)
TASK = ("env", "env_args", "dataset", "supplementary", "columns", "one_step", "ends", "eval_env")


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    agent: str
    """A registered name, or one of Stable-Baselines3's own algorithms, such as `sb3:sac`."""
    env: str | None = None
    env_args: Settings = field(default_factory=dict)
    dataset: str | None = None
    """A path, a Minari id, or `uniform:N` or `random:N` for N transitions drawn from the env."""
    supplementary: str | None = None
    """More data, for an agent that takes it."""
    columns: Settings = field(default_factory=dict)
    """The columns of a table, where their names are not the conventional ones."""
    one_step: bool | None = None
    """Whether each row of the data is a whole episode."""
    ends: str | None = None
    """How the data's episodes end, where the file and the env leave it open."""
    policy: str = "auto"
    timesteps: int = 20_000
    seed: int = 0
    log_every: int | None = None
    """Timesteps between rows of metrics. None is a hundredth of the run."""
    eval_every: int | None = None
    """Timesteps between evaluations. None is a tenth of the run if episodes have a time limit, else 0."""
    eval_episodes: int = 10
    final_episodes: int | None = None
    """Episodes in the last evaluation. None is `eval_episodes`."""
    eval_env: str | None = None
    """Where to evaluate, if not in `env`."""
    out: str | None = None
    checkpoint_seconds: float = 60.0
    wandb: str | None = None
    """The wandb project."""
    wandb_group: str | None = None
    loggers: list[Any] = field(default_factory=list)
    settings: Settings = field(default_factory=dict)
    """The agent's keyword arguments. In a file and on the command line they stand beside the rest."""

    def __post_init__(self) -> None:
        for item in dataclasses.fields(self):
            value, kind = getattr(self, item.name), item.type
            if kind in (int, int | None) and (value is not None or kind is int):
                least = 1 if item.name in ("timesteps", "log_every") else 0
                object.__setattr__(self, item.name, check_count(item.name, value, least))
            expected = _TYPES.get(kind)
            if expected and not isinstance(value, expected[0]):
                raise ValueError(f"{item.name} must be {expected[1]}, not {value!r}.")
        check_number("checkpoint_seconds", self.checkpoint_seconds)
        if self.env is None and self.dataset is None:
            raise ValueError("There is nothing to learn from. Give an env, a dataset or both.")

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """A run's own fields, with everything else taken for the agent's."""
        if "agent" not in settings:
            check_keys([key for key in settings if key.lower() == "agent"], FIELDS, "a run")
            raise ValueError(f"Name an agent: {', '.join([*registry.available('agent'), *BASELINES])}.")
        own = {key: value for key, value in settings.items() if key in FIELDS}
        others = {key: value for key, value in settings.items() if key not in FIELDS}
        if isinstance(own["agent"], str) and (known := agent_settings(agent_factory(own["agent"]))):
            check_keys(others, {*known, *FIELDS}, own["agent"])
        return cls(**own, settings=others)

    @classmethod
    def check_fields(cls, settings: Settings) -> None:
        """Check a run's own fields. While they are sound, its agent is not imported."""
        try:
            cls(**{key: value for key, value in settings.items() if key in FIELDS})
        except TypeError, ValueError:
            cls.of(settings)  # the cause may be a misspelt key, which this names

    def check_effects(self) -> None:
        """Refuse a field that differs from its default, and would change nothing."""
        evaluated = self.env or self.eval_env
        read = any(source and not DRAWN.fullmatch(source) for source in (self.dataset, self.supplementary))
        needs = [
            ("env_args", self.env_args, self.env, "an env"),
            ("columns", self.columns, read, "a table as the dataset"),
            ("one_step", self.one_step, read, "a dataset to read"),
            ("ends", self.ends, read, "a dataset to read"),
            ("eval_every", self.eval_every, evaluated, "an env to evaluate in"),
            ("eval_every", self.eval_every, self.eval_episodes, "eval_episodes above 0"),
            ("eval_episodes", self.eval_episodes not in (0, RunConfig.eval_episodes), evaluated, "an env"),
            ("final_episodes", self.final_episodes not in (None, 0, self.eval_episodes), evaluated, "an env"),
            ("checkpoint_seconds", self.checkpoint_seconds != RunConfig.checkpoint_seconds, self.out, "out"),
            ("wandb_group", self.wandb_group, self.wandb or under_wandb_sweep(), "a wandb project"),
        ]
        for name, given, met, need in needs:
            if given and not met:
                raise ValueError(f"{name} has no effect without {need}.")

    def flat(self) -> Settings:
        """The inverse of `of`, without the fields that are unset."""
        own = {name: getattr(self, name) for name in FIELDS}
        return {name: value for name, value in own.items() if value not in (None, {}, [])} | self.settings


FIELDS = [item.name for item in dataclasses.fields(RunConfig) if item.name != "settings"]
_TYPES: dict[Any, tuple[Any, str]] = {
    str: (str, "text"),
    str | None: (str | None, "text"),
    bool | None: (bool | None, "true or false"),
    Settings: (dict, "a table"),
    list[Any]: (list, "a list"),
}


def under_wandb_sweep() -> bool:
    return "WANDB_SWEEP_ID" in os.environ


def agent_factory(name: str) -> Factory:
    if not name.startswith("sb3:"):
        return registry.get("agent", name)
    if name.lower() not in BASELINES:
        raise ValueError(f"Unknown baseline {name!r}. Known: {', '.join(BASELINES)}.")
    import stable_baselines3

    return getattr(stable_baselines3, BASELINES[name.lower()])


def agent_settings(factory: Factory) -> set[str]:
    """The keyword arguments that `factory` takes, or none if that cannot be told."""
    options = getattr(factory, "options_class", None)
    names = {item.name for item in dataclasses.fields(options)} if options else set()
    functions = (
        [vars(cls).get("__init__") for cls in factory.__mro__] if isinstance(factory, type) else [factory]
    )
    for function in filter(inspect.isfunction, functions):
        parameters = inspect.signature(function, annotation_format=Format.FORWARDREF).parameters.values()
        names |= {item.name for item in parameters if item.kind is not item.VAR_KEYWORD}
        passes_on = any(item.kind is item.VAR_KEYWORD for item in parameters)
        # In `Agent.__init__`, known by these two names, the remaining keywords are the options.
        if not passes_on or (options and {"dataset", "observation_space"} <= names):
            return {name for name in names if name != "self" and not name.startswith("_")}
    return set()
