"""The messages that only an agent reads or writes. The others are in `harness_protocol._acp`."""

from datetime import datetime
from typing import Any, Literal

from harness_protocol import _acp as acp
from harness_protocol._acp import Wire


class Initialize(Wire, frozen=True):
    protocol_version: int
    client_capabilities: acp.ClientCapabilities | None = None


class NewSession(Wire, frozen=True):
    cwd: str
    mcp_servers: tuple[acp.McpServer, ...] | None = None


class OpenSession(NewSession, frozen=True, kw_only=True):
    session_id: str


class ListSessions(Wire, frozen=True):
    cwd: str | None = None
    cursor: str | None = None


class OfSession(Wire, frozen=True):
    session_id: str


class SetMode(OfSession, frozen=True):
    mode_id: str


class SetOption(OfSession, frozen=True):
    config_id: str
    value: str


class _Block(Wire, frozen=True, tag_field="type"):
    pass


class Text(_Block, frozen=True, tag="text"):
    text: str


class Image(_Block, frozen=True, tag="image"):
    data: bytes
    mime_type: str


class Link(_Block, frozen=True, tag="resource_link"):
    uri: str
    name: str


class Contents(Wire, frozen=True):
    uri: str
    text: str | None = None
    blob: bytes | None = None
    mime_type: str | None = None


class Embedded(_Block, frozen=True, tag="resource"):
    resource: Contents


Block = Text | Image | Link | Embedded


class Prompt(OfSession, frozen=True):
    prompt: tuple[Block, ...]


REQUESTS: dict[str, type[Wire]] = {
    "initialize": Initialize,
    "session/new": NewSession,
    "session/load": OpenSession,
    "session/resume": OpenSession,
    "session/list": ListSessions,
    "session/close": OfSession,
    "session/delete": OfSession,
    "session/set_mode": SetMode,
    "session/set_config_option": SetOption,
    "session/prompt": Prompt,
}
"""The params of each request that an editor may send."""


class SessionInfo(Wire, frozen=True):
    session_id: str
    cwd: str
    updated_at: datetime
    title: str | None = None


class Sessions(Wire, frozen=True):
    sessions: list[SessionInfo]
    next_cursor: str | None = None


class Titled(Wire, frozen=True, tag_field="sessionUpdate", tag="session_info_update"):
    title: str


class Command(Wire, frozen=True):
    name: str
    description: str


class Commands(Wire, frozen=True, tag_field="sessionUpdate", tag="available_commands_update"):
    available_commands: tuple[Command, ...]


Update = acp.Update | Titled | Commands


class Notification(OfSession, frozen=True):
    update: Update


class Outcome(Wire, frozen=True):
    outcome: str
    option_id: str | None = None


class PermissionReply(Wire, frozen=True):
    outcome: Outcome


class Elicitation(OfSession, frozen=True):
    mode: Literal["form"]
    message: str
    requested_schema: dict[str, Any]


class ElicitationReply(Wire, frozen=True):
    action: str
    content: dict[str, str | list[str] | None] | None = None
