"""The shape of the config file. Keys that are not here belong to OpenClaw, or are mistakes."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from harness_protocol import Access, HarnessSettings, Record, Thinking

Id = Annotated[str, Meta(extra={"id": True})]
"""A name that is trimmed and lower-cased when it is read."""

Count = Annotated[int, Meta(ge=1)]
Fallback = Literal["embedded", "none", "openclaw", "pi"]


class Section(Record, frozen=True, kw_only=True):
    def __repr__(self) -> str:
        return f"{type(self).__name__}(...)"  # Any section may hold a secret.


class RuntimePin(Section, frozen=True, kw_only=True):
    """The runtime that must run a model, or `auto`."""

    id: Id = ""
    fallback: Fallback | None = None


class EmbeddedHarness(Section, frozen=True, kw_only=True):
    """The older, whole-agent form of a pin."""

    runtime: Id = ""
    fallback: Fallback | None = None


class Endpoint(Section, frozen=True, kw_only=True):
    """The settings that a provider and each of its models can both have."""

    base_url: str | None = None
    api: Id | None = None
    headers: dict[str, str] = {}
    params: dict[str, Any] = {}
    agent_runtime: RuntimePin | None = None


class ModelRow(Endpoint, frozen=True, kw_only=True):
    """One of a provider's models. What it sets overrides the provider's."""

    id: str


class ProviderEntry(Endpoint, frozen=True, kw_only=True):
    """Who serves a family of models, and how to reach them."""

    api_key: str | None = None
    models: tuple[ModelRow, ...] = ()


class Models(Section, frozen=True, kw_only=True):
    """The providers, by id."""

    providers: dict[Id, ProviderEntry] = {}


class ToolRules(Section, frozen=True, kw_only=True):
    """The tools to allow and to deny, by name or glob.

    `deny` wins, and an empty `allow` permits all.
    """

    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()


class ToolSearch(Section, frozen=True, kw_only=True):
    """Hide the tools in a catalog that the model searches."""

    enabled: bool = True
    mode: Literal["tools", "directory", "code"] = "tools"
    search_default_limit: Count | None = None
    max_search_limit: Count | None = None


class CodeMode(Section, frozen=True, kw_only=True):
    """Let the model call tools from code. `auto` is OpenClaw's default, and means off here."""

    enabled: bool | Literal["auto"] = True
    timeout_ms: Count = 10_000
    memory_limit_bytes: Count = 64 * 2**20
    max_output_bytes: Count = 65_536
    max_tool_calls: Count = 100


class Tools(ToolRules, frozen=True, kw_only=True):
    """Which tools may run, and how the model sees them."""

    tool_search: bool | ToolSearch | None = None
    code_mode: bool | Literal["auto"] | CodeMode | None = None


class ModelChain(Section, frozen=True, kw_only=True):
    """A model, and those to try when it fails."""

    primary: str | None = None
    fallbacks: tuple[str, ...] | None = None


class ModelEntry(Section, frozen=True, kw_only=True):
    """An agent's settings for one model, or for `provider/*`."""

    alias: Id | None = None
    params: dict[str, Any] = {}
    agent_runtime: RuntimePin | None = None


class Experimental(Section, frozen=True, kw_only=True):
    """Settings that may still change."""

    local_model_lean: bool | None = None


class AgentSettings(Section, frozen=True, kw_only=True):
    """What an agent sets. What it leaves out comes from `agents.defaults`."""

    model: str | ModelChain | None = None
    models: dict[str, ModelEntry] = {}
    params: dict[str, Any] = {}
    workspace: str | None = None
    access: Access | None = None
    instructions: str | None = None
    thinking_default: Literal[Thinking, "adaptive", "ultra"] | None = None
    context_tokens: Count | None = None
    timeout_seconds: Annotated[float, Meta(ge=0)] | None = None
    park_seconds: Annotated[float, Meta(ge=0)] | None = None
    project_instructions: bool | None = None
    os_sandbox: bool | None = None
    network: bool | None = None
    writable: tuple[str, ...] | None = None
    env: dict[str, str] = {}
    skills: tuple[str, ...] | None = None
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    max_tool_calls: Annotated[int, Meta(ge=0)] | None = None
    tools: Tools = Tools()
    experimental: Experimental = Experimental()
    agent_runtime: RuntimePin | None = None
    embedded_harness: EmbeddedHarness | None = None


class AgentEntry(AgentSettings, frozen=True, kw_only=True):
    """A named agent. In `agents.entries` its key is its id."""

    id: Id = ""
    default: bool = False


class Agents(Section, frozen=True, kw_only=True):
    """The defaults, and the named agents as a list or by id."""

    defaults: AgentSettings = AgentSettings()
    list: tuple[AgentEntry, ...] = ()
    entries: dict[Id, AgentEntry] = {}


class PluginEntry(Section, frozen=True, kw_only=True):
    """One plugin's switch, and the settings that it reads itself."""

    enabled: bool | None = None
    config: dict[str, Any] = {}


class Slots(Section, frozen=True, kw_only=True):
    """The roles that only one plugin can fill, each with the id of the one chosen."""

    context_engine: Id | None = None


class Plugins(Section, frozen=True, kw_only=True):
    """Which plugins load. `deny` wins, and a non-empty `allow` is exclusive."""

    allow: tuple[Id, ...] = ()
    deny: tuple[Id, ...] = ()
    entries: dict[Id, PluginEntry] = {}
    slots: Slots = Slots()


class McpServer(Section, frozen=True, kw_only=True):
    """A server of tools: a `command` to start, or a `url` to reach.

    `needsApproval` is true for all of its tools, or lists some. If a server that is not `required`
    does not start, turns run without it.
    """

    enabled: bool = True
    required: bool = True
    needs_approval: bool | tuple[str, ...] = False
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    transport: Literal["stdio", "streamable-http", "sse"] | None = None
    timeout_seconds: Annotated[float, Meta(gt=0)] = 90


class EditorServers(Section, frozen=True, kw_only=True):
    """The rules for the MCP servers that an editor names for a session of `harness-host acp`."""

    enabled: bool = True
    needs_approval: bool = False


class Mcp(Section, frozen=True, kw_only=True):
    """The MCP servers, by name."""

    servers: dict[str, McpServer] = {}
    from_editor: EditorServers = EditorServers()


class StoreSettings(Section, frozen=True, kw_only=True):
    """Where sessions are kept: in the PostgreSQL database at `url`, or else in SQLite.

    A host that has not reached PostgreSQL for `leaseSeconds` counts as dead.
    """

    url: str | None = None
    lease_seconds: Annotated[float, Meta(ge=2, le=3600)] = 10


class Tls(Section, frozen=True, kw_only=True):
    """PEM files: the authority to trust, and a client's certificate with its private key."""

    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    server_name: str | None = None


class TemporalSettings(Section, frozen=True, kw_only=True):
    """A Temporal server. An `apiKey` turns TLS on, unless `tls` is false."""

    address: str = "localhost:7233"
    namespace: str = "default"
    task_queue: str = "harness-host"
    api_key: str | None = None
    tls: bool | Tls | None = None


class Engine(Section, frozen=True, kw_only=True):
    """What hands submitted turns to workers. Without one, workers take them from the store."""

    temporal: TemporalSettings | None = None


class ConfigFile(Section, frozen=True, kw_only=True):
    """The config of harness-host."""

    models: Models = Models()
    agents: Agents = Agents()
    harnesses: dict[Id, HarnessSettings] = {}
    tools: Tools = Tools()
    plugins: Plugins = Plugins()
    mcp: Mcp = Mcp()
    store: StoreSettings = StoreSettings()
    engine: Engine = Engine()
    research_capture: str | None = None
    runtime_selection: Literal["model", "session"] = "model"
