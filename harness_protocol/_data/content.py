"""What a conversation is made of: media, tool calls, plans, questions and transcript entries."""

import binascii
from typing import Any, Literal

from msgspec import UNSET, UnsetType

from harness_protocol._data.changes import FileChange
from harness_protocol._data.record import Record

Phase = Literal["commentary", "final"]
ToolStatus = Literal["completed", "failed", "denied", "unknown"]
Answers = dict[str, list[str]]


class Media(Record, frozen=True):
    """An image, a sound or a file. On a wire, `data` is base64."""

    data: bytes
    mime_type: str
    name: str | None = None

    def __repr__(self) -> str:
        return f"Media(<{len(self.data)} bytes>, {self.mime_type!r}, name={self.name!r})"

    @property
    def is_image(self) -> bool:
        return self.mime_type.startswith("image/")

    @property
    def base64(self) -> str:
        return binascii.b2a_base64(self.data, newline=False).decode()

    @property
    def data_url(self) -> str:
        return f"data:{self.mime_type};base64,{self.base64}"


class ToolSpec(Record, frozen=True):
    """A host tool as the model sees it. `strict` says that OpenAI's strict mode accepts it."""

    name: str
    description: str
    input_schema: dict[str, Any]
    strict: bool = False


class ToolCall(Record, frozen=True):
    """One use of a tool. `id` is unique within the attempt.

    A harness sets `namespaced_name` when it asks to check a native tool that it keeps in a
    namespace. A rule of the tool policy may then use either name. It sets `subagent`, as in
    `ToolStarted`, on a call that a subagent makes. The `changes` that the call would make to files
    are shown to a person if a hook asks for approval.
    """

    id: str
    name: str
    arguments: dict[str, Any] = {}
    namespaced_name: str | UnsetType = UNSET
    subagent: str | UnsetType = UNSET
    changes: tuple[FileChange, ...] | UnsetType = UNSET


class ToolResult(Record, frozen=True):
    """What goes back to the model. The host, not the harness, delivers `media` to the user."""

    text: str = ""
    media: tuple[Media, ...] = ()
    is_error: bool = False


class Verdict(Record, frozen=True):
    """Whether a native tool may run. Tell the model the `reason` when it may not."""

    allowed: bool
    reason: str | None = None


class Approval(Record, frozen=True, kw_only=True):
    """An action that needs a person's consent.

    `item_id` names the tool call that waits, if none of it runs without this consent. The host
    then records that call as not run until the consent is given. `changes` say the same as `diff`,
    for a client that draws its own.
    """

    tool: str
    arguments: dict[str, Any] = {}
    command: str | None = None
    diff: str | None = None
    reason: str | None = None
    item_id: str | None = None
    changes: tuple[FileChange, ...] | UnsetType = UNSET


class Option(Record, frozen=True):
    """One choice that a question offers."""

    label: str
    description: str | None = None


class Question(Record, frozen=True, kw_only=True):
    """A question for a person. `is_other` accepts free text beside the options."""

    id: str
    question: str
    header: str | None = None
    options: tuple[Option, ...] = ()
    is_other: bool = False
    is_secret: bool = False
    multi_select: bool = False


class PlanStep(Record, frozen=True):
    """One line of a plan's checklist."""

    text: str
    status: Literal["pending", "in_progress", "completed"] = "pending"


class Entry(Record, frozen=True):
    """One item of a conversation.

    A `tool` entry holds a call together with its one result, so neither can go missing. The text
    of a `compaction` is the summary, where the runtime reveals it. `provider_data` is what the
    model's provider wants back with the entry, such as its reasoning. Only the harness that stored
    it can read it.
    """

    role: Literal["user", "assistant", "tool", "plan", "compaction"]
    text: str = ""
    media: tuple[Media, ...] = ()
    phase: Phase | None = None
    call: ToolCall | None = None
    status: ToolStatus | None = None
    steps: tuple[PlanStep, ...] = ()
    provider_data: dict[str, Any] | None = None
