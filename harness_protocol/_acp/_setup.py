"""What the two sides tell each other when they meet, and when a session is opened."""

from typing import Any

import msgspec

from harness_protocol._acp._content import Unchecked, Wire

PROTOCOL_VERSION = 1
AUTH_REQUIRED = -32000
RESOURCE_NOT_FOUND = -32002


class AgentInfo(Wire, frozen=True):
    name: str | None = None
    version: str | None = None
    title: Unchecked = None


class AuthMethod(Wire, frozen=True):
    name: str = ""
    description: str | None = None


class PromptCapabilities(Wire, frozen=True):
    image: bool = False
    embedded_context: bool = False
    audio: Unchecked = False


class McpCapabilities(Wire, frozen=True):
    """The transports that an agent has for MCP servers, beside stdio."""

    http: bool = False
    sse: bool = False


class SessionCapabilities(Wire, frozen=True):
    """What the agent can do with sessions. An object, even an empty one, means that it can."""

    resume: dict[str, Any] | None = None
    delete: dict[str, Any] | None = None
    system_prompt: dict[str, Any] | None = None
    additional_directories: dict[str, Any] | None = None
    list: Unchecked = None
    close: Unchecked = None


class Capabilities(Wire, frozen=True):
    load_session: bool = False
    prompt_capabilities: PromptCapabilities = PromptCapabilities()
    session_capabilities: SessionCapabilities = SessionCapabilities()
    mcp_capabilities: Unchecked = None


class Greeting(Wire, frozen=True):
    """The reply to `initialize`."""

    protocol_version: int
    agent_capabilities: Capabilities = Capabilities()
    agent_info: AgentInfo | None = None
    auth_methods: tuple[AuthMethod, ...] = ()
    meta: Any = msgspec.field(default=None, name="_meta")

    @property
    def steers(self) -> bool:
        match self.meta:
            case {"steering": {"supported": True}}:
                return True
        return False

    @property
    def version(self) -> str | None:
        return self.agent_info.version if self.agent_info else None


class ClientCapabilities(Wire, frozen=True):
    """What a client can show or do. An object, even an empty one, means that it can."""

    session: dict[str, Any] | None = None
    plan: dict[str, Any] | None = None
    elicitation: dict[str, Any] | None = None

    @property
    def shows_notices(self) -> bool:
        return isinstance((self.session or {}).get("notices"), dict)

    @property
    def shows_compaction(self) -> bool:
        return isinstance((self.session or {}).get("compaction"), dict)


class NamedValue(Wire, frozen=True):
    """An environment variable or an HTTP header."""

    name: str
    value: str

    def __repr__(self) -> str:
        return f"NamedValue({self.name!r})"  # The value can be a secret.


class McpServer(Wire, frozen=True):
    """An MCP server that a client names for a session. One without a `type` uses stdio."""

    name: str
    type: str | None = None
    command: str = ""
    args: tuple[str, ...] = ()
    env: tuple[NamedValue, ...] = ()
    url: str = ""
    headers: tuple[NamedValue, ...] = ()

    def __repr__(self) -> str:
        return f"McpServer({self.name!r})"  # The other fields can hold secrets.


class OptionValue(Wire, frozen=True):
    """One value of a config option, or a group of them."""

    value: str | None = None
    options: tuple["OptionValue", ...] = ()
    name: Unchecked = None
    description: Unchecked = None
    group: Unchecked = None


class ConfigOption(Wire, frozen=True):
    id: str
    category: str | None = None
    current_value: Any = None
    options: tuple[OptionValue, ...] = ()
    name: Unchecked = None
    description: Unchecked = None
    type: Unchecked = None


class Model(Wire, frozen=True):
    model_id: str


class Models(Wire, frozen=True):
    """The choice of models from before config options. It has left the schema, but not agents."""

    current_model_id: str | None = None
    available_models: tuple[Model, ...] = ()


class Mode(Wire, frozen=True):
    id: str
    name: Unchecked = None
    description: Unchecked = None


class Modes(Wire, frozen=True):
    """The choice of modes from before config options."""

    current_mode_id: str | None = None
    available_modes: tuple[Mode, ...] = ()


class Setup(Wire, frozen=True):
    """What a client may choose in a session."""

    config_options: tuple[ConfigOption, ...] | None = None
    models: Models | None = None
    modes: Modes | None = None


class NewSession(Setup, frozen=True, kw_only=True):
    session_id: str
