"""The CLI's stream-json: its control envelope, and the fields that we read from its frames."""

from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct, field

from harness_protocol.transport import INTERNAL_ERROR, Dialect, Envelope, Fault, RequestId

Json = dict[str, Any]


class _Reply(Struct):
    request_id: str
    subtype: str
    response: Raw = Raw(b"{}")
    error: str = ""


class _Head(Struct, gc=False):
    type: str
    subtype: Any = None
    request_id: str | None = None
    request: Raw = Raw(b"{}")
    response: Raw = Raw(b"{}")


class _Subtyped(Struct):
    subtype: str


_decode_head = msgspec.json.Decoder(_Head).decode


def _parse(line: bytes) -> Envelope:
    head = _decode_head(line)
    if head.type == "control_request":
        subtype = msgspec.json.decode(head.request, type=_Subtyped).subtype
        return Envelope(subtype, head.request_id, head.request)
    if head.type == "control_response":
        reply = msgspec.json.decode(head.response, type=_Reply)
        fault = None if reply.subtype == "success" else Fault(INTERNAL_ERROR, reply.error)
        return Envelope(id=int(reply.request_id), result=reply.response, error=fault)
    kind = f"system/{head.subtype}" if head.type == "system" else head.type
    return Envelope(kind, params=Raw(line))


class ControlDialect(Dialect):
    """Control requests are requests. Other frames are notifications: `user`, `system/init`..."""

    def __init__(self) -> None:
        self.parse = _parse  # type: ignore[assignment]

    def request(self, id: int, method: str, params: Any) -> object:
        request = {"subtype": method, **params}
        return {"type": "control_request", "request_id": str(id), "request": request}

    def notification(self, method: str, params: Any) -> object:
        return {"type": method, **params}

    def response(self, id: RequestId, result: object) -> object:
        reply = {"subtype": "success", "request_id": id, "response": result}
        return {"type": "control_response", "response": reply}

    def error(self, id: RequestId | None, fault: Fault) -> object:
        reply = {"subtype": "error", "request_id": id, "error": fault.message}
        return {"type": "control_response", "response": reply}


class SignIn(Struct, rename="camel"):
    """How the CLI would authenticate. A subscription's login has no `token_source`."""

    token_source: str | None = None
    api_key_source: str = "none"
    api_provider: str = "firstParty"
    email: str | None = None

    @property
    def is_missing(self) -> bool:
        sources = (self.token_source, self.api_key_source, self.api_provider)
        return sources == ("none", "none", "firstParty")


class Model(Struct, rename="camel"):
    value: str
    resolved_model: str | None = None
    supports_thinking_off: bool = True


class Greeting(Struct):
    """The reply to `initialize`."""

    claude_code_version: str | None = None
    hook_on_failure_supported: bool = False
    hooks_applied: bool = True
    session_state: str | None = None
    sandbox_enabled: bool = True
    account: SignIn = msgspec.field(default_factory=SignIn)
    models: list[Model] = []


class Applied(Struct):
    model: str = ""
    effort: Any = None


class SettingsError(Struct):
    message: str
    path: str = ""
    file: str = ""


class Settings(Struct):
    """The reply to `get_settings`: what the CLI has made of its flags and settings."""

    effective: Json = {}
    applied: Applied = msgspec.field(default_factory=Applied)
    errors: list[SettingsError] = []


class ToolRequest(Struct):
    """A `can_use_tool` request, or the input of a hook. A subagent's has an `agent_id`."""

    tool_name: str = ""
    agent_id: str | None = None
    tool_use_id: str = ""
    input: Json = {}
    tool_input: Json = {}
    tool_response: Any = None
    cwd: str = ""
    decision_reason: str | None = None
    decision_reason_type: str | None = None
    decision_reason_code: str | None = None
    matched_ask_rule: Any = None
    description: str | None = None


class HookCallback(Struct):
    input: ToolRequest
    callback_id: str = ""


class McpMessage(Struct):
    message: Raw


class CancelRequest(Struct):
    request_id: str


class Tokens(Struct):
    """Token counts as in the Messages API, where `input_tokens` leaves out cached tokens."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    thinking_tokens: int | None = None


class ModelTokens(Tokens, rename="camel"):
    """What one model used, side requests such as a compaction included.

    For a model whose price it does not know, the CLI makes up a cost, with the basis `unknown`.
    """

    cost_usd: float | None = field(default=None, name="costUSD")
    cost_basis: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    thinking_tokens: int | None = None


class ThreadTotals(Struct):
    model_usage: dict[str, ModelTokens] = {}


class Spending(Struct):
    """The reply to `get_usage`. It counts a model call as soon as that has ended."""

    session: ThreadTotals = msgspec.field(default_factory=ThreadTotals)


class Block(Struct, omit_defaults=True):
    """A content block of any type. A tool that the provider runs has an object as `content`."""

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: "str | list[Block] | Json | None" = None
    is_error: bool | None = None


class ApiMessage(Struct):
    id: str = ""
    model: str = ""
    content: str | list[Block] = []
    usage: Tokens | None = None


def blocks(content: str | list[Block] | Json | None) -> list[Block]:
    if isinstance(content, str):
        return [Block("text", content)]
    return content if isinstance(content, list) else []


def text_of(content: str | list[Block] | Json | None) -> str:
    return "\n".join(block.text for block in blocks(content) if block.text)


class Delta(Struct, gc=False):
    text: str = ""
    thinking: str = ""


class ApiEvent(Struct):
    type: str
    index: int = 0
    delta: Delta | None = None
    message: ApiMessage | None = None
    usage: Tokens | None = None


class Frame(Struct, kw_only=True):
    """A message of the CLI outside the control protocol. A subagent's has `parent_tool_use_id`."""

    uuid: str = ""
    parent_tool_use_id: str | None = None
    agent_id: str | None = None


class StreamEvent(Frame):
    event: ApiEvent


class Assistant(Frame):
    """One finished block. With `error` or `local_command_run`, the CLI wrote it itself."""

    message: ApiMessage
    error: str | None = None
    api_error_type: str | None = None
    local_command_run: Json | None = None
    local_command_outcome: Json = {}
    aborted: bool = False


class CallDetails(Struct):
    id: str = ""
    permission_decision: Json = {}


class User(Frame):
    message: ApiMessage
    is_synthetic: bool = msgspec.field(default=False, name="isSynthetic")
    tool_use_result: Any = None
    tool_result_meta: list[CallDetails] = []


class Status(Frame):
    status: str | None = None
    compact_error: str | None = None


class Retry(Frame):
    attempt: int = 0
    max_retries: int = 0
    retry_delay_ms: float = 0
    error_status: int | None = None
    error: Any = None


class Limit(Struct):
    status: str = ""


class RateLimitEvent(Frame):
    rate_limit_info: Limit


class Result(Frame):
    """The end of one of the CLI's turns.

    If it has an `origin` and names no prompt of ours, the CLI started that turn by itself.
    """

    is_error: bool = False
    result: str | None = None
    errors: list[str] = []
    terminal_reason: str | None = None
    stop_reason: str | None = None
    api_error_status: int | None = None
    usage: Tokens | None = None
    model_usage_since_last_result: dict[str, ModelTokens] = {}
    model_usage: dict[str, ModelTokens] = field(default={}, name="modelUsage")
    user_message_uuids: list[str] = []
    origin: Any = None
    startup_failure_reason: str | None = None


class Todo(Struct):
    content: str
    status: Literal["pending", "in_progress", "completed"]


class Todos(Struct):
    todos: list[Todo]


class Choice(Struct):
    label: str
    description: str | None = None


class Asked(Struct, rename="camel"):
    question: str
    header: str | None = None
    options: list[Choice] = []
    multi_select: bool = False


class Questions(Struct):
    questions: list[Asked]
