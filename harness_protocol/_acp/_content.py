"""What messages and tool calls are made of."""

from typing import Any, TypeAlias

import msgspec

from harness_protocol._data.record import Record

Unchecked: TypeAlias = Any
"""A field that we write as an agent, and never read from one.

It takes any value, so that an agent's mistake there does not cost us the whole message.
"""


class Wire(Record, frozen=True, omit_defaults=True):
    """Part of an ACP message. A field at its default is left out, since few may be null."""


class Resource(Wire, frozen=True):
    """The content of a file or an address: `text`, or a `blob` in base64."""

    uri: str = ""
    text: str | None = None
    blob: Unchecked = None
    mime_type: Unchecked = None


class Block(Wire, frozen=True):
    """Content of any type: text, an image, a sound, a link or an embedded resource."""

    type: str
    text: str | None = None
    data: bytes | None = None
    mime_type: str | None = None
    uri: str | None = None
    resource: Resource | None = None
    name: Unchecked = None

    @property
    def words(self) -> str:
        if self.resource is not None:
            return self.resource.text or self.resource.uri
        return self.text or self.uri or ""


class ToolContent(Wire, frozen=True):
    """A block or a diff. The diff of a new file has no `old_text`."""

    type: str
    content: Block | None = None
    path: str = ""
    old_text: str | None = None
    new_text: str | None = None
    meta: Unchecked = msgspec.field(default=None, name="_meta")


class Location(Wire, frozen=True):
    path: str
    line: Unchecked = None


class CallFields(Wire, frozen=True):
    """A partial update of a tool call. A field that is None has not changed."""

    tool_call_id: str
    title: str | None = None
    name: str | None = None
    kind: str | None = None
    status: str | None = None
    content: tuple[ToolContent, ...] | None = None
    locations: tuple[Location, ...] | None = None
    raw_input: Any = None
    raw_output: Any = None
    meta: dict[str, Any] | None = msgspec.field(default=None, name="_meta")


class PermissionOption(Wire, frozen=True):
    option_id: str
    kind: str
    name: Unchecked = None


class PermissionRequest(Wire, frozen=True):
    session_id: str
    tool_call: CallFields
    options: tuple[PermissionOption, ...]


class CancelRequest(Wire, frozen=True):
    request_id: int | str | None = None


class PromptReply(Wire, frozen=True):
    """The end of a turn. `usage` is not yet in the stable protocol, so it may have any shape."""

    stop_reason: str
    usage: Any = None
