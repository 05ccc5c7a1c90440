"""What a front end sends: the fields of AG-UI's `RunAgentInput` that the host reads.

Unknown fields are ignored, as the protocol asks. Some clients write null for an absent field.
"""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from harness_protocol import Record
from harness_protocol.errors import InputError

T = TypeVar("T")
Name = Annotated[str, Meta(min_length=1)]


class AgUiSource(Record, frozen=True):
    """Where an attachment's bytes are. The host takes base64 `data`, or a `data:` URL."""

    type: str
    value: str
    mime_type: str | None = None


class AgUiPart(Record, frozen=True):
    """A part of a message: `text`, or an attachment with a `source`.

    Before version 1.0, an attachment had the type `binary`, and the last four fields.
    """

    type: str
    text: str | None = None
    source: AgUiSource | None = None
    metadata: Any = None
    mime_type: str | None = None
    data: str | None = None
    url: str | None = None
    filename: str | None = None


class AgUiFunction(Record, frozen=True):
    """A tool's name, and the arguments of one call as JSON text."""

    name: str
    arguments: str


class AgUiToolCall(Record, frozen=True):
    """A call that an assistant message made."""

    id: str
    function: AgUiFunction


class AgUiMessage(Record, frozen=True):
    """One message of the front end's history."""

    id: str
    role: Literal["developer", "system", "assistant", "user", "tool", "activity", "reasoning"]
    content: str | tuple[AgUiPart, ...] | dict[str, Any] | None = None
    tool_calls: tuple[AgUiToolCall, ...] | None = None
    tool_call_id: str | None = None

    @property
    def parts(self) -> tuple[AgUiPart, ...]:
        if isinstance(self.content, str):
            return (AgUiPart("text", self.content),)
        return self.content if isinstance(self.content, tuple) else ()

    @property
    def text(self) -> str:
        return "\n\n".join(part.text for part in self.parts if part.type == "text" and part.text)


class AgUiTool(Record, frozen=True):
    """A tool of the front end's own. The model is not offered it."""

    name: str


class AgUiContext(Record, frozen=True):
    """Something that the application wants the model to know."""

    description: str
    value: str


class AgUiResumeEntry(Record, frozen=True):
    """The answer to an interrupt. Its `payload` is `{approved}` or `{answers}`."""

    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class RunAgentInput(Record, frozen=True):
    """A request for an AG-UI run. `forwardedProps` may hold the options of a turn."""

    thread_id: Name
    run_id: str
    messages: tuple[AgUiMessage, ...]
    tools: tuple[AgUiTool, ...] | None = None
    context: tuple[AgUiContext, ...] | None = None
    state: Any = None
    forwarded_props: Any = None
    resume: tuple[AgUiResumeEntry, ...] | None = None


def convert(value: object, kind: type[T], where: str) -> T:
    """Decode a part of the request that the protocol leaves open. `where` names it, for errors."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"`{where}` is not valid: {error}") from None
