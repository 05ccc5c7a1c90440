"""The parts of the app-server's messages that we read. Codex adds fields freely: we skip them."""

from typing import Any, Literal

import msgspec
from msgspec import Raw, field

from harness_protocol import Option
from harness_protocol.forms import Form

Json = dict[str, Any]

OUTPUT_TYPES = ("function_call_output", "custom_tool_call_output")
"""The types of the items that hold a call's output in a thread's history."""

MUTED = (
    "account/rateLimits/updated",
    "hook/started",
    "item/fileChange/outputDelta",
    "item/plan/delta",
    "thread/settings/updated",
    "thread/started",
    "thread/status/changed",
    "turn/diff/updated",
)
"""The frequent notifications that we have no use for. Codex is asked not to send them."""

ROUTINE_PREFIXES = (
    *MUTED,
    "account/",
    "app/",
    "autoApprovalReview/",
    "command/exec/",
    "deprecationNotice",
    "externalAgentConfig/",
    "fs/",
    "fuzzyFileSearch/",
    "item/autoApprovalReview/",
    "item/commandExecution/terminalInteraction",
    "item/fileChange/patchUpdated",
    "item/mcpToolCall/progress",
    "mcpServer/",
    "model/safetyBuffering/",
    "model/verification",
    "modelProvider/",
    "process/",
    "project/",
    "remoteControl/",
    "skills/",
    "thread/archived",
    "thread/attachment/",
    "thread/closed",
    "thread/compacted",
    "thread/deleted",
    "thread/environment/",
    "thread/goal/",
    "thread/name/",
    "thread/prediction/",
    "thread/project/",
    "thread/queue/",
    "thread/readState/",
    "thread/realtime/",
    "thread/reverted",
    "thread/sample/",
    "thread/search/",
    "thread/section/",
    "thread/unarchived",
    "turn/moderationMetadata",
    "windows",
)
"""How the notifications begin that we know, and that say nothing a caller needs."""

ECHOES = ("userMessage", "hookPrompt", "functionCallOutput")
"""The types of item that repeat an input, and do not come from the model."""


class Wire(msgspec.Struct, rename="camel"):
    pass


class Address(Wire):
    """The thread and the turn that a message is about. Some name the turn in `turn` instead."""

    thread_id: str | None = None
    turn_id: str | None = None
    turn: "Named | None" = None


class Named(Wire):
    id: str


class Kind(Wire):
    type: str


class Delta(Wire, gc=False):
    item_id: str
    delta: str


class MessageDelta(Delta, gc=False):
    thread_id: str = ""
    turn_id: str = ""


class MessageDeltaLine(Wire, gc=False, kw_only=True):
    """The whole notification of a `MessageDelta`. Any other line fails at its `id` or `method`."""

    id: None = None
    method: Literal["item/agentMessage/delta"]
    params: MessageDelta


class ItemPart(Wire):
    item_id: str


class Greeting(Wire):
    user_agent: str | None = None


class AccountReply(Wire):
    account: Kind | None = None
    requires_openai_auth: bool = False


class Hook(Wire):
    key: str
    command: str | None = None
    current_hash: str | None = None


class HookGroup(Wire):
    hooks: list[Hook]


class HookList(Wire):
    data: list[HookGroup]


class HookRun(Wire):
    event_name: str
    status: str
    source: str | None = None


class HookEnd(Wire):
    run: HookRun


class HookInput(msgspec.Struct):
    """What Codex writes to a hook's stdin. `session_id` is the thread's id.

    For a subagent's call that is the topmost thread, and `agent_id` is the subagent's own.
    """

    hook_event_name: str
    session_id: str
    turn_id: str
    tool_name: str
    tool_use_id: str
    tool_input: Any = None
    tool_response: Any = None
    agent_id: str | None = None
    cwd: str = ""


class CommandEnd(Wire):
    exit_code: int
    stderr: str = ""


class ThreadState(Wire):
    id: str
    status: Kind | None = None
    path: str | None = None
    source: Any = None


class ThreadReply(Wire):
    thread: ThreadState


class Failure(Wire):
    message: str = ""
    codex_error_info: str | Json | None = None
    additional_details: str | None = None


class ErrorReport(Wire):
    error: Failure
    will_retry: bool = False


class ChangeKind(msgspec.Struct):
    type: str
    move_path: str | None = None


class Change(Wire):
    path: str
    kind: ChangeKind
    diff: str = ""


class AsyncQuestion(Wire):
    title: str
    options: list[str] | None = None


class Item(Wire):
    """Any item of a thread. Each type has a few of these fields."""

    type: str
    id: str
    status: str | None = None
    text: str = ""
    phase: str | None = None
    delivery: str | None = None
    questions: list[AsyncQuestion] | None = None
    summary: list[str] = []
    content: Raw = Raw(b"[]")
    command: str = ""
    cwd: str | None = None
    aggregated_output: str | None = None
    exit_code: int | None = None
    changes: list[Change] = []
    server: str = ""
    tool: str = ""
    arguments: Any = None
    result: Any = None
    error: Failure | None = None
    query: str = ""
    path: str = ""
    prompt: str | None = None
    revised_prompt: str | None = None
    kind: Any = None
    agent_path: str = ""
    subagent: str | None = field(default=None, name="harness-host/subagent")
    """The thread of the subagent that the item belongs to. We set it, and Codex does not."""


class ItemReport(Wire):
    item: Item


class ItemLinks(Wire):
    """What an item says that later requests refer to."""

    type: str
    id: str
    changes: list[Change] = []
    receiver_thread_ids: list[str] = []
    agent_thread_id: str | None = None
    error: object = None


class ItemLinksReport(Wire):
    item: ItemLinks


class TurnState(Wire):
    id: str
    status: str = "inProgress"
    error: Failure | None = None
    items: list[Item] = []


class TurnReport(Wire):
    turn: TurnState


class TurnPage(Wire):
    data: list[TurnState]


class Step(Wire):
    step: str
    status: str


class PlanReport(Wire):
    plan: list[Step]
    explanation: str | None = None


class Tokens(Wire):
    input_tokens: int
    output_tokens: int
    cached_input_tokens: int | None = None
    reasoning_output_tokens: int | None = None


class TokenCounts(Wire):
    """Token counts: `total` for the thread's whole life, and `last` for one model call."""

    total: Tokens
    last: Tokens


class UsageReport(Wire):
    token_usage: TokenCounts


class Reroute(Wire):
    from_model: str
    to_model: str


class Words(Wire):
    message: str


class Resolved(Wire):
    request_id: int | str


class ToolRequest(Wire):
    call_id: str
    tool: str
    arguments: Any = None
    thread_id: str = ""


class ApprovalRequest(Wire):
    """For a command, a file change or further permissions."""

    item_id: str
    thread_id: str | None = None
    turn_id: str | None = None
    reason: str | None = None
    command: str | None = None
    cwd: str | None = None
    grant_root: str | None = None
    permissions: Json | None = None
    additional_permissions: Json | None = None
    network_approval_context: Json | None = None

    @property
    def asks_for_more(self) -> bool:
        """Whether it names files or a network that the sandbox does not have."""
        return bool(self.additional_permissions or self.network_approval_context)


class AskedQuestion(Wire):
    id: str
    question: str
    header: str | None = None
    options: tuple[Option, ...] | None = None
    is_other: bool = False
    is_secret: bool = False


class InputRequest(Wire):
    questions: list[AskedQuestion]


class Elicitation(Wire):
    server_name: str
    message: str
    requested_schema: Form | None = None
    url: str | None = None
    meta: Json | None = field(default=None, name="_meta")
