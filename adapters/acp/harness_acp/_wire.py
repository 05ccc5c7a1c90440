"""What an agent sends in ACP 1, as far as we read it. Enums stay open, since ACP keeps growing."""

from typing import Any, TypeVar

import msgspec

from harness_protocol import Record
from harness_protocol.errors import ProtocolError
from harness_protocol.forms import Form
from harness_protocol.transport import decode

T = TypeVar("T")

PROTOCOL_VERSION = 1
AUTH_REQUIRED = -32000
RESOURCE_NOT_FOUND = -32002
CANCELLED = {"outcome": {"outcome": "cancelled"}}
"""Our answer to a request for permission that has become moot."""
DISMISSED = {"action": "cancel"}
"""The same for an elicitation."""


class AgentInfo(Record, frozen=True):
    name: str | None = None
    version: str | None = None


class AuthMethod(Record, frozen=True):
    name: str = ""
    description: str | None = None


class PromptCapabilities(Record, frozen=True):
    image: bool = False
    embedded_context: bool = False


class SessionCapabilities(Record, frozen=True):
    """What the agent can do with sessions. An object, even an empty one, means that it can."""

    resume: dict[str, Any] | None = None
    delete: dict[str, Any] | None = None
    system_prompt: dict[str, Any] | None = None
    additional_directories: dict[str, Any] | None = None


class Capabilities(Record, frozen=True):
    load_session: bool = False
    prompt_capabilities: PromptCapabilities = PromptCapabilities()
    session_capabilities: SessionCapabilities = SessionCapabilities()


class Greeting(Record, frozen=True):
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


class OptionValue(Record, frozen=True):
    """One value of a config option, or a group of them."""

    value: str | None = None
    options: tuple["OptionValue", ...] = ()


class ConfigOption(Record, frozen=True):
    id: str
    category: str | None = None
    current_value: Any = None
    options: tuple[OptionValue, ...] = ()


class Model(Record, frozen=True):
    model_id: str


class Models(Record, frozen=True):
    """The choice of models from before config options. It has left the schema, but not agents."""

    current_model_id: str | None = None
    available_models: tuple[Model, ...] = ()


class Mode(Record, frozen=True):
    id: str


class Modes(Record, frozen=True):
    """The choice of modes from before config options."""

    current_mode_id: str | None = None
    available_modes: tuple[Mode, ...] = ()


class Setup(Record, frozen=True):
    config_options: tuple[ConfigOption, ...] | None = None
    models: Models | None = None
    modes: Modes | None = None


class NewSession(Setup, frozen=True, kw_only=True):
    session_id: str


class Tokens(Record, frozen=True):
    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    thought_tokens: int | None = None
    cached_read_tokens: int | None = None
    cached_write_tokens: int | None = None


class PromptReply(Record, frozen=True):
    """The end of a turn. `usage` is not yet in the stable protocol, so it may not fit `Tokens`."""

    stop_reason: str
    usage: Any = None


class SteerReply(Record, frozen=True):
    outcome: str = ""


class Resource(Record, frozen=True):
    uri: str = ""
    text: str | None = None


class Block(Record, frozen=True):
    """Content of any type: text, an image, a sound, a link or an embedded resource."""

    type: str
    text: str | None = None
    data: bytes | None = None
    mime_type: str | None = None
    uri: str | None = None
    resource: Resource | None = None

    @property
    def words(self) -> str:
        if self.resource is not None:
            return self.resource.text or self.resource.uri
        return self.text or self.uri or ""


class ToolContent(Record, frozen=True):
    """A block or a diff."""

    type: str
    content: Block | None = None
    path: str = ""
    old_text: str | None = None
    new_text: str = ""


class Location(Record, frozen=True):
    path: str


class CallFields(Record, frozen=True):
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


class PermissionOption(Record, frozen=True):
    option_id: str
    kind: str


class PermissionRequest(Record, frozen=True):
    session_id: str
    tool_call: CallFields
    options: tuple[PermissionOption, ...]


class Elicitation(Record, frozen=True):
    """A request for a person's input. It has no session if it belongs to a request of ours."""

    message: str
    session_id: str | None = None
    requested_schema: Form | None = None


class CancelRequest(Record, frozen=True):
    request_id: int | str | None = None


class PlanEntry(Record, frozen=True):
    content: str
    status: str = "pending"


class PlanBody(Record, frozen=True):
    entries: tuple[PlanEntry, ...] = ()
    content: str = ""


class _Update(Record, frozen=True, tag_field="sessionUpdate"):
    pass


class MessageChunk(_Update, frozen=True, tag="agent_message_chunk"):
    content: Block
    message_id: str | None = None


class UserChunk(_Update, frozen=True, tag="user_message_chunk"):
    """Part of a user's message, which matters only in the replay of a loaded session."""


class ThoughtChunk(_Update, frozen=True, tag="agent_thought_chunk"):
    content: Block


class CallBegun(CallFields, frozen=True, tag_field="sessionUpdate", tag="tool_call"):
    pass


class CallChanged(CallFields, frozen=True, tag_field="sessionUpdate", tag="tool_call_update"):
    pass


class Plan(_Update, frozen=True, tag="plan"):
    entries: tuple[PlanEntry, ...]


class PlanReplaced(_Update, frozen=True, tag="plan_update"):
    plan: PlanBody


class PlanRemoved(_Update, frozen=True, tag="plan_removed"):
    pass


class OptionsChanged(_Update, frozen=True, tag="config_option_update"):
    config_options: tuple[ConfigOption, ...]


class ModeChanged(_Update, frozen=True, tag="current_mode_update"):
    current_mode_id: str


class Failing(Record, frozen=True):
    """The turn has failed, and the text that follows says why.

    This is the only sign of it from codex-acp, which then ends the turn as if it had completed.
    """


class Working(Record, frozen=True):
    """codex-acp's word that it has begun or ended a turn, whether we prompted it or not."""

    is_active: bool


class Spent(Record, frozen=True):
    """What the session has cost in all, from its first turn on."""

    usd: float


class Advice(_Update, frozen=True, tag="notice"):
    title: str
    description: str | None = None


class Compacting(_Update, frozen=True, tag="compaction_update"):
    compaction_id: str
    status: str
    summary: tuple[Block, ...] | None = None
    error: str | None = None


class SummaryChunk(_Update, frozen=True, tag="compaction_summary_chunk"):
    content: Block


class Unknown(Record, frozen=True):
    """An update of a kind or a shape that we do not know."""

    params: Any


Known = (
    MessageChunk
    | UserChunk
    | ThoughtChunk
    | CallBegun
    | CallChanged
    | Plan
    | PlanReplaced
    | PlanRemoved
    | OptionsChanged
    | ModeChanged
    | Advice
    | Compacting
    | SummaryChunk
)
Update = Known | Failing | Working | Spent | Unknown

# These are for an editor's own display. `usage_update` has the context's size, not a turn's tokens.
_FOR_EDITORS = ("available_commands_update", "session_info_update", "usage_update")


class _Notification(Record, frozen=True):
    session_id: str
    update: Known


def read_update(params: msgspec.Raw | bytes, session_id: str | None) -> Update | None:
    """The update in a `session/update`, or None if it is another session's or of no use to us."""
    try:
        known = decode(params, _Notification, what="session/update")
    except ProtocolError:
        match other := decode(params, object, what="session/update"):
            case {"sessionId": id} if id != session_id:
                return None
            case {"update": {"_meta": {"codex": {"threadStatus": {"type": status}}}}}:
                return Failing() if status == "systemError" else Working(status == "active")
            case {"update": {"sessionUpdate": "usage_update", "cost": cost}}:
                return _spent(cost)
            case {"update": {"sessionUpdate": kind}} if kind in _FOR_EDITORS:
                return None
        return Unknown(other)
    return known.update if known.session_id == session_id else None


def _spent(cost: object) -> Spent | None:
    match cost:
        case {"amount": int(amount) | float(amount), "currency": "USD"} if 0 <= amount < 1e15:
            return Spent(amount)
    return None


def read_reply(reply: object, type: type[T], *, what: str) -> T:
    """Decode a reply. The schema reads a null in an optional field as that field's default."""
    return decode(msgspec.json.encode(_without_nulls(reply or {})), type, what=what)


def _without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
