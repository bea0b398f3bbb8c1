"""Finds plugins and looks up their parts by name. A plugin that fails takes no other with it."""

import functools
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import entry_points
from typing import Any, TypeVar

import pluggy

from dualrl_plugins.core import hookspecs
from dualrl_plugins.core.hookspecs import Factory

KINDS = ("divergence", "model", "solver", "objective", "agent", "logger", "format")
T = TypeVar("T")


class PluginWarning(UserWarning):
    """A plugin could not be loaded, or one of its hooks failed."""


class PluginLookupError(LookupError, ValueError):
    """A name belongs to no plugin, or to several."""


@dataclass(frozen=True)
class Plugin:
    name: str
    distribution: str | None  # None when registered from Python

    def __str__(self) -> str:
        return f"{self.name} ({self.distribution or 'not installed as a package'})"


@dataclass(frozen=True)
class Part:
    kind: str
    name: str
    factory: Factory
    plugin: Plugin


class Host:
    """The loaded plugins. Each hook is called when its kind is first asked for."""

    def __init__(self) -> None:
        self.failures: list[tuple[Plugin, str]] = []
        self._manager = pluggy.PluginManager("dualrl")
        self._manager.add_hookspecs(hookspecs)
        self._plugins: dict[str, Plugin] = {}
        self._parts: dict[str, list[Part]] = {}
        self._envs_registered: set[str] = set()
        self._env_owners: dict[str, Plugin] = {}
        for entry in entry_points(group="dualrl"):
            plugin = Plugin(entry.name, entry.dist.name if entry.dist else None)
            with self._reporting(plugin):
                self.add(entry.load(), plugin)

    def add(self, hooks: object, plugin: Plugin) -> None:
        if self._manager.is_registered(hooks):
            return
        key = f"{plugin.name}#{len(self._plugins)}"  # two distributions may use one entry-point name
        self._plugins[key] = plugin
        try:
            self._manager.register(hooks, name=key)
            self._manager.check_pending()  # catches misspelt hooks
        except pluggy.PluginValidationError:
            if self._manager.is_registered(hooks):
                self._manager.unregister(hooks)
            raise
        self._parts.clear()

    def parts(self, kind: str) -> list[Part]:
        if kind not in KINDS:
            raise PluginLookupError(f"Unknown kind {kind!r}. The kinds are: {', '.join(KINDS)}.")
        if kind not in self._parts:
            found: list[Part] = []
            for hook in getattr(self._manager.hook, f"dualrl_{kind}s").get_hookimpls():
                plugin = self._plugins[hook.plugin_name]
                with self._reporting(plugin):
                    found += _as_parts(kind, hook.function() or {}, plugin)
            if kind == "agent":  # one that hosts an objective is missing wherever the objective's plugin is
                owners: dict[Any, Plugin] = {part.factory: part.plugin for part in self.parts("objective")}
                found = [
                    replace(
                        part, plugin=owners.get(getattr(part.factory, "objective_class", None), part.plugin)
                    )
                    for part in found
                ]
            self._parts[kind] = found
        return self._parts[kind]

    def find(self, kind: str, name: str) -> Part:
        claims = [part for part in self.parts(kind) if part.name == name]
        if len(claims) > 1:
            owners = " and ".join(str(part.plugin) for part in claims)
            raise PluginLookupError(f"The {kind} {name!r} is claimed by {owners}. Uninstall or rename one.")
        if not claims:
            failed = "".join(f" The plugin {plugin} failed: {why}." for plugin, why in self.failures)
            raise PluginLookupError(f"Unknown {kind} {name!r}. Known: {', '.join(self.names(kind))}.{failed}")
        return claims[0]

    def derive(self, kind: str, make: Callable[[Any], Factory]) -> dict[str, Factory]:
        """`make` of each part of a kind, by name. A part that it fails on is reported, and left out."""
        derived = {}
        for name in self.names(kind):
            with self._reporting(next(part.plugin for part in self.parts(kind) if part.name == name)):
                derived[name] = make(self.find(kind, name).factory)
        return derived

    def names(self, kind: str) -> list[str]:
        return sorted({part.name for part in self.parts(kind)})

    def register_envs(self) -> None:
        import gymnasium

        for hook in self._manager.hook.dualrl_envs.get_hookimpls():
            if hook.plugin_name not in self._envs_registered:
                self._envs_registered.add(hook.plugin_name)
                plugin, known = self._plugins[hook.plugin_name], set(gymnasium.registry)
                with self._reporting(plugin):
                    hook.function()
                self._env_owners |= dict.fromkeys(gymnasium.registry.keys() - known, plugin)

    def envs(self) -> list[tuple[str, Plugin]]:
        """Each plugin's env ids: those that its hook registers, and those whose code is in its package."""
        import gymnasium

        self.register_envs()
        packages = {
            hook.function.__module__.partition(".")[0]: self._plugins[hook.plugin_name]
            for hook in self._manager.hook.dualrl_envs.get_hookimpls()
        }
        found = []
        for env_id, spec in gymnasium.registry.items():
            code = (
                spec.entry_point
                if isinstance(spec.entry_point, str)
                else getattr(spec.entry_point, "__module__", "")
            )
            if plugin := self._env_owners.get(env_id) or packages.get(re.split("[.:]", code)[0]):
                found.append((env_id, plugin))
        return found

    @contextmanager
    def _reporting(self, plugin: Plugin) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            why = f"{type(error).__name__}: {error}"
            self.failures.append((plugin, why))
            warnings.warn(f"The dualrl plugin {plugin} failed: {why}", PluginWarning, stacklevel=3)


def _as_parts(kind: str, factories: Any, plugin: Plugin) -> list[Part]:
    if not isinstance(factories, Mapping) or not all(
        isinstance(name, str) and callable(factory) for name, factory in factories.items()
    ):
        raise TypeError(f"dualrl_{kind}s must return a mapping from name to factory, not {factories!r}")
    return [Part(kind, name, factory, plugin) for name, factory in factories.items()]


@functools.cache
def host() -> Host:
    return Host()


def get(kind: str, name: str) -> Factory:
    """The factory that a plugin registered as `name`, such as `get("agent", "dual-v")`."""
    return host().find(kind, name).factory


def available(kind: str) -> list[str]:
    """The registered names of one kind: divergence, model, solver, objective, agent or logger."""
    return host().names(kind)


def register_envs() -> None:
    """Make every plugin's environments known to `gymnasium.make`."""
    host().register_envs()


def register(plugin: object) -> None:
    """Add a module or object with hooks to this process, without packaging it."""
    host().add(plugin, Plugin(getattr(plugin, "__name__", type(plugin).__name__), None))


def resolve[T](kind: str, part: object, interface: type[T]) -> T:
    """The instance that `part`, a registered name or an instance, stands for."""
    instance = get(kind, part)() if isinstance(part, str) else part
    if not isinstance(instance, interface):
        fitting = [
            other.name
            for other in host().parts(kind)
            if isinstance(other.factory, type) and issubclass(other.factory, interface)
        ]
        raise ValueError(
            f"{kind}={part!r} is not a {interface.__name__}, which is needed here. "
            f"Pass an instance of one, or one of these names: {', '.join(sorted(fitting))}."
        )
    return instance
