"""What goes into a model file, and how an agent is rebuilt from it."""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from dualrl_agents import environments, migrations, settings
from dualrl_agents.options import IdleSetting
from dualrl_plugins.core import archive, registry
from dualrl_plugins.core.spaces import SPACES, space_from_json, space_to_json
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.data.replay import Transitions
from dualrl_plugins.data.schema import Schema

if TYPE_CHECKING:
    from dualrl_agents.base import Agent

ENV = ("env_id", "env_kwargs", "unstored_env_kwargs")
MALFORMED = (AssertionError, AttributeError, IndexError, KeyError, RuntimeError, TypeError)
INCIDENTAL = {"seed", "online", "learning_rate", "batch_size", "buffer_size"}  # these outdate no result
COUNTERS = ("num_timesteps", "_total_timesteps", "_episode_num", "_n_updates")


def stored_settings(agent: Agent) -> dict[str, Any]:
    return settings.encode_options(agent.options) | {"seed": agent.seed, "online": agent._online}


def save(agent: Agent, location: archive.Location, *, with_data: bool) -> None:
    registered = [part for part in registry.host().parts("agent") if part.factory is type(agent)]
    contents = {
        "class": type(agent).__name__,
        "agent": settings.encode_name("agent", registered[0].name) if registered else None,
        "policy_class": type(agent.policy).__name__,
        **_shareable_env(agent),
        "inferred_spaces": sorted(agent.inferred_spaces),
        "schema": agent.schema and agent.schema.to_json(),
        "masked": agent.masked or agent._last_masks is not None,
        "spaces": {name: space_to_json(getattr(agent, name)) for name in SPACES},
        "settings": stored_settings(agent),
        "counters": {name: getattr(agent, name) for name in COUNTERS},
        "episodes": [{"r": float(info["r"]), "l": int(info["l"])} for info in agent.ep_info_buffer or ()],
        "inherits": agent.inherits,
        "imprints": agent.imprints,
        "state": agent._state(),
        "policy": dict(agent.policy.state_dict()),
        "generators": {
            "numpy": agent.rng.bit_generator.state,
            "predict": agent.policy.rng.bit_generator.state,
            agent.device.type: agent.generator.get_state(),
        },
        "data": _data(agent) if with_data else {},
    }
    archive.write(location, contents)


def load[A: "Agent"](
    cls: type[A],
    location: archive.Location,
    env: Any,
    dataset: Any,
    custom_objects: dict[str, Any],
    overrides: dict[str, Any],
) -> A:
    saved = archive.read(location)
    with _blaming(location, MALFORMED):
        cls = _agent_class(cls, saved, location)
        if saved["format_version"] == 1:
            migrations.upgrade_settings(saved)
        stored, policy = saved["settings"], saved["policy_class"]
        known = {"seed", "online", *(field.name for field in dataclasses.fields(cls.options_class))}
        # RL Zoo passes placeholders for settings that only other algorithms have, and a zero learning rate.
        replaced = {name: value for name, value in custom_objects.items() if name in known}
        if replaced.get("learning_rate") == 0:
            del replaced["learning_rate"]
        overrides = replaced | {name: value for name, value in overrides.items() if name != "force_reset"}
        if overrides.get("policy_kwargs") and "net_arch" in (layers := stored["policy_kwargs"] or {}):
            overrides["policy_kwargs"] = {"net_arch": layers["net_arch"]} | overrides["policy_kwargs"]
        if dataset is not None:
            overrides["dataset"] = dataset
        spaces: dict[str, Any] = {name: space_from_json(saved["spaces"][name]) for name in SPACES}
        # A file from before this was recorded can have inferred its bounds only if it had no env.
        inferred = frozenset(saved.get("inferred_spaces", () if saved["env_id"] else SPACES))
        schema = Schema.from_json(saved["schema"]) if saved.get("schema") else None
        if unknown := stored.keys() - known:
            raise ValueError(f"{location} has settings that {cls.__name__} lacks: {sorted(unknown)}.")
        kept = {name: settings.decode(name, value) for name, value in stored.items() if name not in overrides}
        for name, fields in saved["data"].get("datasets", {}).items():
            if name not in overrides:
                kept[name] = Dataset(**fields, **{key: spaces[key] for key in spaces.keys() - inferred})
    agent = _build(
        cls, policy, env, kept | spaces | {"_inferred_spaces": inferred, "_schema": schema}, overrides
    )
    with _blaming(location, (*MALFORMED, ValueError)):
        if saved["format_version"] == 1:
            migrations.upgrade_state(saved, agent)
        _restore(agent, saved)
    now = stored_settings(agent)
    if any(now.get(name) != stored.get(name) for name in overrides.keys() - INCIDENTAL):
        agent._settings_changed()
    if overrides.get("seed") not in (None, stored.get("seed")):
        agent.set_random_seed(overrides["seed"])
    elif agent.seed is not None and agent.num_timesteps:
        agent.env.seed(agent.seed + agent.num_timesteps)  # or the first episodes would be played again
    return agent


def twin[A: "Agent"](agent: A, dataset: Dataset) -> A:
    """An agent like `agent` that has learned nothing, with `dataset` for its own."""
    kept = {field.name: getattr(agent.options, field.name) for field in dataclasses.fields(agent.options)}
    kept |= {name: data for name, data in agent._datasets().items() if data is not None}
    kept |= {name: getattr(agent, name) for name in (*SPACES, "seed", "device")}
    kept |= {"dataset": dataset, "_inferred_spaces": agent.inferred_spaces}
    return _build(type(agent), type(agent.policy).__name__, agent.env if agent.has_env else None, kept, {})


def _build[A: "Agent"](cls: type[A], policy: str, env: Any, kept: dict[str, Any], given: dict[str, Any]) -> A:
    """A setting with no effect is refused if the caller gave it, and dropped if it is the file's."""
    return without_idle(functools.partial(cls, policy, env, **given), kept)


def without_idle[A](build: Callable[..., A], kept: dict[str, Any]) -> A:
    """`build(**kept)`, less those settings that it refuses for having no effect."""
    while True:
        try:
            return build(**kept)
        except IdleSetting as error:
            if error.name not in kept:
                raise
            del kept[error.name]


@contextmanager
def _blaming(location: archive.Location, errors: tuple[type[Exception], ...]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        raise ValueError(f"{location} is damaged, or does not fit the settings given: {error}") from error


def _agent_class[A: "Agent"](cls: type[A], saved: dict[str, Any], location: archive.Location) -> type[A]:
    """The class to build: `cls` if the file is its own or an ancestor's, else a registered subclass."""
    if saved["class"] in (ancestor.__name__ for ancestor in cls.__mro__):
        return cls
    found = registry.get("agent", settings.decode("agent", saved["agent"])) if saved["agent"] else None
    if not (isinstance(found, type) and issubclass(found, cls)):
        raise ValueError(
            f"{location} holds a {saved['class']}, not a {cls.__name__}. Use {saved['class']}.load."
        )
    return found


def _shareable_env(agent: Agent) -> dict[str, Any]:
    """An older file may have brought text along, which must not pass on into the new one."""
    shared, withheld = agent.env_kwargs, list[str]()
    if agent._env_unchecked:
        shared, withheld = environments.shareable(agent.env_id, shared)
    return dict(zip(ENV, (agent.env_id, shared, agent.unstored_env_kwargs + withheld), strict=True))


def _data(agent: Agent) -> dict[str, Any]:
    collected = agent.replay.collected()
    datasets = {name: _fields(data) for name, data in agent._datasets().items() if data is not None}
    return {"collected": collected and collected._asdict(), "datasets": datasets}


def _fields(dataset: Dataset) -> dict[str, Any]:
    dataset = getattr(dataset, "source", dataset)  # without its history, which loading adds again
    fields = Transitions.of(dataset)._asdict() | {"initial_observations": dataset.initial_observations}
    if dataset.next_observations is None:  # with flags, unrelated rows would be read as an episode
        del fields["terminations"], fields["truncations"]
    return fields


def _restore(agent: Agent, saved: dict[str, Any]) -> None:
    if agent.env_id is None:
        for name in ENV:
            setattr(agent, name, saved[name])
        agent._env_unchecked = "inferred_spaces" not in saved
    agent.masked |= saved.get("masked", False)
    agent.inherits = saved.get("inherits", False)
    for name in COUNTERS:
        setattr(agent, name, saved["counters"][name])
    agent.ep_info_buffer = deque(saved["episodes"], maxlen=agent._stats_window_size)
    known = [*saved.get("imprints", ()), *agent.imprints]
    agent.imprints = list({one.tobytes(): one for one in known}.values())
    agent.ep_success_buffer = deque(maxlen=agent._stats_window_size)
    if saved["data"].get("collected"):
        agent.replay.add(Transitions(**saved["data"]["collected"]))
    agent.policy.load_state_dict(saved["policy"])
    agent._restore(saved["state"])
    generators = saved["generators"]
    agent.rng.bit_generator.state = generators["numpy"]
    agent.policy.rng.bit_generator.state = generators["predict"]
    if agent.device.type in generators:  # each kind of device has its own kind of generator
        agent.generator.set_state(generators[agent.device.type])
