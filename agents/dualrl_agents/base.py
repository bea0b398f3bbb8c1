"""What all agents share: how they are built, used and saved."""

import copy
import functools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import GymEnv

from dualrl_agents import checkpoints, environments, settings, starting
from dualrl_agents.acting import Acting
from dualrl_agents.history import History
from dualrl_agents.options import Options
from dualrl_plugins.core.archive import Location
from dualrl_plugins.core.checks import check_count
from dualrl_plugins.core.environments import ask
from dualrl_plugins.core.spaces import SPACES, agree, check_spaces, space_to_json
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.data.replay import Replay
from dualrl_plugins.data.schema import Schema
from dualrl_plugins.evaluation.estimate import estimate_return
from dualrl_plugins.evaluation.fingerprints import imprint
from dualrl_plugins.evaluation.interval import ReturnEstimate
from dualrl_plugins.evaluation.question import check_dataset
from dualrl_plugins.nn.policies import POLICIES, NeuralPolicy

DatasetSource = Dataset | str | os.PathLike[str]


def as_dataset(name: str, source: DatasetSource, env: GymEnv | None, like: Schema | None = None) -> Dataset:
    """Paths are taken so that a settings file, as RL Zoo's, can name the data."""
    if isinstance(source, str | os.PathLike):
        return Dataset.load(source, env, like=like)
    if not isinstance(source, Dataset):
        raise ValueError(f"{name} must be a Dataset, a path or a Minari id, not {source!r}.")
    return getattr(source, "source", source).like(like)


class Agent(Acting):
    """An algorithm that learns from a dataset, from an env, or from both.

    With a `dataset`, a timestep is one update and the env is never stepped, unless `online=True`.
    Without one, a timestep is an env step. `start_from` is another agent, or its file, whose policy this one
    begins with. Other keyword arguments are the fields of `options_class`.

    A subclass writes `_setup_model` and `_train`, and overrides the other hooks, here, in `Acting` and
    in `LearningLoop`, as it needs.
    """

    options_class: ClassVar[type[Options]] = Options
    policy_aliases: ClassVar[dict[str, Any]] = POLICIES
    needs_actions: ClassVar[bool] = True
    """False for an agent whose dataset may hold observations alone."""
    options: Any
    inherits = False
    """Whether the policy started as another agent's."""

    def __init__(
        self,
        policy: str,
        env: GymEnv | str | None = None,
        *,
        dataset: DatasetSource | None = None,
        online: bool | None = None,
        start_from: Agent | str | os.PathLike[str] | None = None,
        observation_space: gym.Space | None = None,
        action_space: gym.Space | None = None,
        seed: int | None = None,
        device: torch.device | str = "auto",
        verbose: int = 0,
        tensorboard_log: str | None = None,
        _inferred_spaces: frozenset[str] = frozenset(),
        _schema: Schema | None = None,
        **options: Any,
    ) -> None:
        if policy not in POLICIES:
            raise ValueError(f"Unknown policy {policy!r}. Known: {', '.join(POLICIES)}.")
        earlier = None if start_from is None else starting.as_source(start_from, Agent)
        if earlier is not None:
            if policy == "TabularPolicy":
                raise ValueError("start_from is for networks. A table is worked out afresh from the dataset.")
            options, _schema = starting.inherited(earlier, options), _schema or earlier.schema
        self.options = self.options_class.parse(options)
        if earlier is None:
            self.options.refuse("hold_steps", because="without start_from")
        if policy == "TabularPolicy":
            self.options.refuse("policy_kwargs", because="with TabularPolicy, which has no network")
            if self.options.history:
                raise ValueError("history needs MlpPolicy: a table has no row for each sequence of steps.")
        super().__init__(
            policy,
            None,
            self.options.learning_rate,
            self.options.policy_kwargs,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device="cpu" if policy == "TabularPolicy" else device,  # tables are sparse and sequential
            seed=None if seed is None else check_count("seed", seed, least=0),
        )
        self.gamma, self.batch_size, self._online = self.options.gamma, self.options.batch_size, online
        self.env_id: str | None = None
        self.env_kwargs: dict[str, Any] = {}
        self.unstored_env_kwargs: list[str] = []
        self._env_unchecked = False
        vec_env = None if env is None else environments.as_vec_env(env)
        if dataset is not None:
            dataset = as_dataset("dataset", dataset, vec_env, _schema)
            if dataset.actions is None and (self.needs_actions or self.options.history):
                raise ValueError("This dataset has no actions. Only ILQ learns from that, with no history.")
            dataset = dataset.for_env(vec_env, observation_space, action_space, inferred=_inferred_spaces)
            _inferred_spaces, _schema = dataset.inferred_spaces, _schema or dataset.schema
        self.schema, self.masked = _schema, dataset is not None and dataset.action_masks is not None
        # A given space comes first: its keys may be in another order than the env's, which is equal to it.
        source = vec_env if dataset is None else dataset
        for name, space in zip(SPACES, (observation_space, action_space), strict=True):
            if space is None and source is None:
                raise ValueError("Pass an env to learn online, or a dataset to learn offline.")
            setattr(self, name, getattr(source, name) if space is None else space)
        if self.action_space is None:
            raise ValueError("The dataset has no actions to show their space. Pass an env, or action_space.")
        self.inferred_spaces, self.use_masking = _inferred_spaces, self.options.use_masking
        length = self.options.history
        self.history = History(self.observation_space, self.action_space, length) if length else None
        self.has_env = False
        self.env = environments.as_vec_env(environments.SpacesOnly(self.observation_space, self.action_space))
        self.n_envs = 1
        self.rng = np.random.default_rng(seed)
        if vec_env is not None:
            self.set_env(vec_env)
        self.dataset = None if dataset is None else self._as_seen(dataset)
        if dataset and not agree(dataset.action_space, self.action_space, bounds=False):
            raise ValueError(f"The dataset has actions that are not in the model's {self.action_space}.")
        self.replay = Replay(
            self.dataset if self.needs_actions else None, self.options.buffer_size, self.device
        )
        self.generator = torch.Generator(self.device)
        self._logger = Logger(None, [])
        self._build(policy)
        if earlier is not None:
            starting.copy_policy(earlier, self)
            self.imprints, self.masked = [*earlier.imprints, *self.imprints], self.masked or earlier.masked
            self.inherits = True
            self._start_from(earlier)

    @contextmanager
    def _seeding_layers(self) -> Iterator[None]:
        """Layers draw their first weights from torch's global generator, which is the user's."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(self.rng.integers(2**62)))
            yield

    def _build(self, policy: str) -> None:
        """While the parts are built, `observation_space` is the one that they will see, history included."""
        self.set_random_seed(self.seed)
        shown = self.observation_space
        if self.history:
            self.observation_space = self.history.space
            policy = "MlpPolicy" if policy == "MultiInputPolicy" else policy
        with self._seeding_layers():
            arguments = {} if policy == "TabularPolicy" else self._policy_defaults() | self.policy_kwargs
            self.policy = POLICIES[policy](self.observation_space, self.action_space, **arguments)
            self.policy.rng = np.random.default_rng(self.rng.integers(2**62))
            if isinstance(self.policy, NeuralPolicy):
                self.policy.place(self.device)
            self._setup_model()
        self.observation_space = shown

    # Hooks for subclasses

    def _policy_defaults(self) -> dict[str, Any]:
        """Defaults for `policy_kwargs`."""
        return {}

    def _setup_model(self) -> None:
        """Build what learning needs. `policy`, `replay` and the generators exist by now."""
        raise NotImplementedError

    def _start_from(self, source: Agent) -> None:
        """The policy has just become that of `source`. See that learning goes on from it."""

    def _datasets(self) -> dict[str, Dataset | None]:
        """The constructor's arguments that are datasets, which `save` includes on request."""
        return {"dataset": self.dataset}

    def _state(self) -> dict[str, Any]:
        """What to save beside the policy: a tree of dicts, lists, scalars, arrays and tensors."""
        return {}

    def _restore(self, state: dict[str, Any]) -> None:
        """The inverse of `_state`."""

    def _settings_changed(self) -> None:
        """Called after `_restore` if `load` replaced a setting, so that results may be out of date."""

    # The env

    def start_observations(self) -> Any:
        """Start states as the policy sees them: the dataset's, else the env's. None with neither."""
        starts = None if self.dataset is None else self.dataset.start_observations()
        if starts is None and self.has_env:
            starts, self._last_obs = environments.draw_starts(self.env), None
            return self.history.widen(starts) if self.history else starts
        return starts

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        env = environments.as_vec_env(env)
        check_spaces(self, env)
        self.env = environments.in_layout(env, self.observation_space)
        self.n_envs, self.has_env, self._env_unchecked = env.num_envs, True, False
        self.env_id, self.env_kwargs, self.unstored_env_kwargs = ask(env, environments.recipe) or (
            None,
            {},
            [],
        )
        if force_reset:
            self._last_obs = None

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed learning, `predict` and the env. Global generators are left alone."""
        if seed is not None:
            self.rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state
            self.env.seed(seed)
            if hasattr(self, "policy"):
                self.policy.rng = np.random.default_rng([seed, 1])
        self.generator.manual_seed(int(self.rng.integers(2**62)))

    # Using the result

    def estimate_return(self, dataset: Dataset | None = None, **options: Any) -> ReturnEstimate:
        """The policy's discounted return, estimated from `dataset` or the agent's own. No env is stepped.

        `options` are those of `dualrl_plugins.estimate_return`, such as `deterministic=False`.
        """
        data = check_dataset(self.dataset if dataset is None else dataset)
        data = getattr(data, "source", data).for_model(self, self.env if self.has_env else None)
        if data.start_observations() is None and not self.history:
            options = {"initial_observations": self.start_observations()} | options
        return estimate_return(self, data, **{"gamma": self.gamma} | options)

    def to_sb3[A: BaseAlgorithm](
        self,
        algorithm: type[A],
        env: GymEnv | str,
        *,
        play_steps: int | None = None,
        critic_updates: int = 3000,
        **arguments: Any,
    ) -> A:
        """A Stable-Baselines3 `algorithm`, built with `arguments`, that acts as this agent does.

        Its critic is fitted to the agent's data, and to `play_steps` that the agent plays in `env`. By
        default it plays only if it has no data with rewards.
        """
        from dualrl_agents.handover.convert import to_sb3

        self._check_policy_acts("has no policy to hand over")
        self._publish()
        play_steps = None if play_steps is None else check_count("play_steps", play_steps, least=0)
        return to_sb3(
            self, algorithm, env, play_steps, check_count("critic_updates", critic_updates), arguments
        )

    def retrained(self, dataset: Dataset) -> Self:
        """A new agent with these settings that has learned as long from `dataset`, for cross-fitting."""
        if self.inherits:
            raise ValueError(
                "This policy started as another agent's, so its learning cannot be repeated. Judge it on "
                "episodes that neither has learned from."
            )
        return checkpoints.twin(self, dataset).learn(self.num_timesteps, log_interval=None)

    @functools.cached_property
    def imprints(self) -> list[np.ndarray]:
        """Hashes by which an estimate knows the logs that the agent has learned from."""
        return [] if self.dataset is None else [imprint(getattr(self.dataset, "source", self.dataset))]

    @property
    def config(self) -> dict[str, Any]:
        """The agent's settings as JSON values, for logs."""
        stored = checkpoints.stored_settings(self)
        head = {"agent": type(self).__name__, "policy": type(self.policy).__name__, "env": self.env_id}
        return head | {name: settings.describe(value) for name, value in stored.items()}

    def get_parameters(self) -> dict[str, Any]:
        """A copy of all that has been learned: the policy's weights, and values, models and optimisers."""
        return copy.deepcopy({"learner": self._state(), "policy": self.policy.state_dict()})

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto") -> None:
        """Take over what `get_parameters` gave, or what a model file holds. The settings stay as they are."""
        parameters = load_path_or_dict
        if not isinstance(parameters, dict):
            own = {name: getattr(self.options, name) for name in self.options.__dataclass_fields__}
            source = checkpoints.without_idle(
                functools.partial(self.load, parameters, device=self.device), own
            )
            for name in SPACES:
                if repr(space_to_json(getattr(source, name))) != repr(space_to_json(getattr(self, name))):
                    raise ValueError(
                        f"The file's {name} is {getattr(source, name)}, not {getattr(self, name)}."
                    )
            parameters = source.get_parameters()
        names = {"learner", "policy"}
        if parameters.keys() - names or (exact_match and parameters.keys() != names):
            raise ValueError(
                f"The parameters are {sorted(names)}, not {list(parameters)}. Try exact_match=False."
            )
        if "policy" in parameters:
            self._publish()  # or it would later write over the new policy
            self.policy.load_state_dict(parameters["policy"], strict=exact_match)
        if "learner" in parameters:
            drawn = self.rng.bit_generator.state
            self._restore(copy.deepcopy(parameters["learner"]))
            self.rng.bit_generator.state = drawn

    def save(
        self, path: Location, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Write all that is needed to go on. `include=["replay_buffer"]` adds the agent's data."""
        checkpoints.save(self, path, with_data="replay_buffer" in {*(include or ())} - {*(exclude or ())})

    @classmethod
    def load(  # type: ignore[override]
        cls,
        path: Location,
        env: GymEnv | str | None = None,
        dataset: DatasetSource | None = None,
        *,
        custom_objects: dict[str, Any] | None = None,
        **overrides: Any,
    ) -> Self:
        """Read a saved agent. Keyword arguments replace its settings. `Agent.load` reads any agent."""
        return checkpoints.load(cls, path, env, dataset, custom_objects or {}, overrides)
