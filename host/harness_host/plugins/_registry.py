"""Everything that plugins register, checked as it comes in."""

import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, TypeVar, get_args

from msgspec import Struct

from harness_host.config import Config
from harness_host.plugins._discovery import discover, not_enabled, switched_off
from harness_host_bundled import BUNDLED
from harness_protocol import ContextEngine, Harness, HarnessSettings, Plugin, Provider, Tool
from harness_protocol.errors import ConfigError
from harness_protocol.hooks import Hook, HookName, Middleware

T = TypeVar("T")

EVERY_RUNTIME = "*"


class Handler(Struct, Generic[T], frozen=True):
    """A registered hook or middleware, with its plugin's id for error messages."""

    plugin: str
    function: T
    priority: int = 0
    runtimes: tuple[str, ...] = (EVERY_RUNTIME,)


class Registry:
    """Holds the harnesses, providers, tools, hooks and context engines that plugins register.

    Making it loads the enabled plugins. `engine` is the chosen context engine, or None for the
    default. `harness_plugins` gives the id of the plugin that registered each harness.
    """

    def __init__(self, config: Config, plugins: Sequence[Plugin] = ()) -> None:
        self.harnesses: dict[str, Harness] = {}
        self.harness_plugins: dict[str, str] = {}
        self.providers: dict[str, Provider] = {}
        self.tools: dict[str, Tool] = {}
        self.engines: dict[str, ContextEngine] = {}
        self.hooks: dict[HookName, list[Handler[Hook]]] = defaultdict(list)
        self.middleware: list[Handler[Middleware]] = []
        self._config = config
        self._loaded: set[str] = set()
        self._off = {id: why for id in config.harnesses if (why := switched_off(config, id))}
        for id, found in discover(config, plugins):
            if isinstance(found, str):
                self._off[id] = found
            else:
                self._register(found, config)
                self._loaded.add(id)
        self.engine = self._choose_engine(config.plugins.slots.context_engine)

    @cached_property
    def unavailable(self) -> dict[str, str]:
        """Why each other plugin, and each configured harness that is switched off, is missing."""
        installed = {each.point.name.lower() for each in self._config.installed_plugins}
        return {id: not_enabled(id) for id in installed - self._loaded} | self._off

    def add_hook(self, name: HookName, handler: Handler[Hook]) -> None:
        self.hooks[name].append(handler)
        self.hooks[name].sort(key=lambda each: -each.priority)

    def _register(self, plugin: Plugin, config: Config) -> None:
        try:
            if inspect.iscoroutinefunction(plugin.register):
                raise ConfigError("its register function is async; make it a plain one")
            if plugin.sections and plugin.id not in BUNDLED:
                raise ConfigError("only bundled plugins have sections; use api.config instead")
            plugin.register(_Api(self, plugin, config))
        except Exception as error:
            cause = error if isinstance(error, ConfigError) else repr(error)
            raise ConfigError(f"plugin {plugin.id} failed to register: {cause}") from error

    def _choose_engine(self, slot: str | None) -> ContextEngine | None:
        known = ", ".join(self.engines) or "none"
        if slot in (ContextEngine.id, "legacy"):
            return None
        if slot is not None and slot not in self.engines:
            raise ConfigError(f"plugins.slots.contextEngine is {slot}, but registered are: {known}")
        if slot is None and len(self.engines) > 1:
            raise ConfigError(f"set plugins.slots.contextEngine to one of: {known}")
        return self.engines[slot] if slot else next(iter(self.engines.values()), None)


class _Api:
    """One plugin's `PluginApi`."""

    def __init__(self, registry: Registry, plugin: Plugin, config: Config) -> None:
        self._registry, self._plugin, self._config = registry, plugin, config

    @property
    def config(self) -> Mapping[str, Any]:
        self._config.require("plugins", "entries", id := self._plugin.id.lower())
        entry = self._config.plugins.entries.get(id)
        return entry.config if entry else {}

    @property
    def harnesses(self) -> Mapping[str, HarnessSettings]:
        configured = self._config.harnesses.items()
        return {id: entry for id, entry in configured if not switched_off(self._config, id)}

    def register_harness(self, harness: Harness) -> None:
        _require(harness, Harness)
        id = getattr(harness, "id", "")
        if id != id.strip().lower() or id in ("auto", "default"):
            raise ConfigError(f"a harness cannot be called {id!r}; use another, in lower case")
        _add(self._registry.harnesses, id, harness, "harness")
        self._registry.harness_plugins[id] = self._plugin.id.lower()

    def register_provider(self, provider: Provider) -> None:
        _require(provider, Provider)
        _add(self._registry.providers, provider.id.lower(), provider, "provider")

    def register_tool(self, tool: Tool) -> None:
        _require(tool, Tool)
        _add(self._registry.tools, tool.name, tool, "tool")

    def register_context_engine(self, engine: ContextEngine) -> None:
        _require(engine, ContextEngine)
        id = self._plugin.id if engine.id == ContextEngine.id else engine.id
        _add(self._registry.engines, id.lower(), engine, "context engine")

    def register_hook(self, name: HookName, hook: Hook, *, priority: int = 0) -> None:
        if name not in get_args(HookName):
            raise ConfigError(f"there is no hook {name}; there are {', '.join(get_args(HookName))}")
        self._registry.add_hook(name, Handler(self._plugin.id, hook, priority))

    def register_middleware(
        self, middleware: Middleware, *, runtimes: Sequence[str] | None = None
    ) -> None:
        declared = _runtime_names(self._plugin.manifest.middleware_runtimes)
        wanted = declared if runtimes is None else _runtime_names(runtimes)
        if not wanted or not (EVERY_RUNTIME in declared or set(wanted) <= set(declared)):
            raise ConfigError(
                f"its middleware targets {', '.join(wanted) or 'no runtime'}; "
                "list each runtime in the manifest's middleware_runtimes"
            )
        self._registry.middleware.append(Handler(self._plugin.id, middleware, runtimes=wanted))


def _runtime_names(names: Sequence[str]) -> tuple[str, ...]:
    if isinstance(names, str):
        raise ConfigError(f"its runtimes are the string {names!r}; write [{names!r}]")
    return tuple(name.strip().lower() for name in names)


def _require(value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise ConfigError(f"expected a {kind.__name__}, not {type(value).__name__}")


def _add(table: dict[str, T], id: str, value: T, what: str) -> None:
    if not id:
        raise ConfigError(f"a {what} needs an id")
    if id in table:
        raise ConfigError(f"there is already a {what} called {id}")
    table[id] = value
