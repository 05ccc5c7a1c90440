"""Plugins, and the things that they register."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec import Struct

from harness_protocol._contract.context import HarnessSettings
from harness_protocol._contract.harness import AuthState, Harness
from harness_protocol._contract.section import HarnessSection
from harness_protocol._data.content import Entry, ToolResult
from harness_protocol._data.record import Record
from harness_protocol._data.result import TurnResult
from harness_protocol.hooks import Hook, HookName, Middleware, TurnContext


@dataclass(frozen=True, kw_only=True)
class Tool:
    """A host tool. `harness_host.tool` makes one from a function.

    Before `run`, the host validates the arguments against `input_schema`. If `checks_arguments` is
    given, the host calls that instead, and it raises `ValueError` for bad arguments. `timeout` is
    in seconds and starts after any approval; 0 means no limit. `instructions` join the system
    prompt when the tool is offered, once for all the tools that have the same.
    """

    name: str
    description: str
    input_schema: dict[str, Any]
    run: Callable[[dict[str, Any], TurnContext], Awaitable[ToolResult]]
    timeout: float = 90
    needs_approval: bool = False
    replay_safe: bool = False
    checks_arguments: Callable[[dict[str, Any]], object] | None = None
    instructions: str = ""


class Provider(Struct, frozen=True, kw_only=True):
    """The defaults of a provider's route, which the config can override.

    A legacy provider names its successor in `replaced_by`, and in `runtime` the runtime that its
    model refs imply. `doctor --fix` uses both to rewrite those refs.
    """

    id: str
    api: str | None = None
    base_url: str | None = None
    base_url_env: str | None = None
    key_env: str | None = None
    models: tuple[str, ...] = ()
    auth: Callable[[], AuthState] | None = None
    replaced_by: str | None = None
    runtime: str | None = None


class Assembled(Record, frozen=True):
    """The history to give the runtime, oldest first, and text to add to its instructions."""

    history: Sequence[Entry]
    instructions: str = ""


class ContextEngine:
    """Decides which history a runtime is given. This base class passes it on unchanged."""

    id = "default"

    async def assemble(self, turn: TurnContext, history: Sequence[Entry], tokens: int) -> Assembled:
        """Choose the history for an attempt, before it starts.

        `history` holds the newest of the entries that the runtime lacks, within a budget of
        `tokens`.
        """
        return Assembled(history)

    async def ingest(self, turn: TurnContext, entries: Sequence[Entry]) -> None:
        """Called with the entries of each completed turn."""

    async def after_turn(self, turn: TurnContext, result: TurnResult) -> None:
        """Called after each turn, however it ended."""

    async def compacted(self, turn: TurnContext, summary: str) -> None:
        """Called after a turn in which the runtime compacted its history."""


class Manifest(Record, frozen=True, kw_only=True):
    """What a plugin declares about itself.

    The plugin may register middleware only for `middleware_runtimes`; `"*"` means every runtime. A
    bundled plugin that is `essential` loads even if `plugins.allow` leaves it out.
    """

    description: str = ""
    middleware_runtimes: tuple[str, ...] = ()
    essential: bool = False


class PluginApi(Protocol):
    """What a plugin's `register` function uses to read its config and add things to the host.

    An invalid registration raises a `ConfigError` that names the plugin.
    """

    @property
    def config(self) -> Mapping[str, Any]:
        """The config's `plugins.entries.<id>.config`."""

    @property
    def harnesses(self) -> Mapping[str, HarnessSettings]:
        """The config's `harnesses`, by id."""

    def register_harness(self, harness: Harness) -> None: ...

    def register_provider(self, provider: Provider) -> None: ...

    def register_tool(self, tool: Tool) -> None: ...

    def register_hook(self, name: HookName, hook: Hook, *, priority: int = 0) -> None:
        """Add a sync or async function. Higher priorities run first."""

    def register_middleware(
        self, middleware: Middleware, *, runtimes: Sequence[str] | None = None
    ) -> None:
        """Add a step that may replace a host tool's result. `runtimes` narrows the manifest's."""

    def register_context_engine(self, engine: ContextEngine) -> None: ...


class Plugin(Struct, frozen=True):
    """Trusted code that adds harnesses, providers, tools or hooks to a host.

    It is an entry point of the group `harness_host.plugins`, or is passed to `Host(plugins=)`. Only
    a bundled plugin's `sections` are read, because the config decides which other plugins load.
    """

    id: str
    manifest: Manifest
    register: Callable[[PluginApi], None]
    sections: tuple[type[HarnessSection], ...] = ()
