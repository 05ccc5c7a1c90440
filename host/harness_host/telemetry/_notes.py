"""What a recording holds besides the wire: the host's own part in each attempt."""

from contextvars import ContextVar
from typing import Literal

from harness_protocol import Access, Answers, ErrorInfo, Record, Thinking, ToolResult, Verdict
from harness_protocol._contract.playback import ChildNote

current_attempt: ContextVar[str | None] = ContextVar("recorded attempt", default=None)
"""The id, in the recording, of the attempt for which this task works."""


class OfferedTool(Record, frozen=True):
    name: str
    needs_approval: bool = False
    replay_safe: bool = False


class AttemptBegan(Record, frozen=True, kw_only=True, omit_defaults=True, tag="attempt"):
    """What a replay needs to start the same attempt. It names no program, and holds no key.

    `kind` and `asks_first` are the harness's settings, and `limits` the numbers among its plugin's.
    `server` is the host and port of the route. `is_alone` says that no other turn was running.
    """

    id: str
    harness: str
    kind: str | None = None
    asks_first: bool = False
    limits: dict[str, int | float] = {}
    is_alone: bool = True
    session: str | None = None
    compacts: bool = False
    prompt: str = ""
    provider: str = "recorded"
    model: str = "model"
    api: str | None = None
    server: str | None = None
    workspace: str = ""
    writable: tuple[str, ...] = ()
    access: Access = "workspace-write"
    thinking: Thinking | None = None
    context_tokens: int | None = None
    output_schema: dict[str, object] | None = None
    tools: tuple[OfferedTool, ...] = ()
    check_tools: bool = False
    denied_tools: tuple[str, ...] = ()
    os_sandbox: bool = False
    max_tokens: int | None = None
    max_tool_calls: int | None = None
    has_approve: bool = True
    has_ask: bool = True

    @property
    def turn(self) -> str:
        return turn_of(self.id)

    @property
    def ref(self) -> str:
        return f"{self.provider}/{self.model}"


class Stopped(Record, frozen=True, tag="stopped"):
    """The turn was interrupted, or else stopped with an `error`, such as its timeout."""

    attempt: str
    error: ErrorInfo | None = None


class Steered(Record, frozen=True, tag="steered"):
    attempt: str
    text: str


Asked = Literal["tool", "check", "approval", "questions"]


class Answered(Record, frozen=True, omit_defaults=True, tag="answered"):
    """The host's answer to what the harness `asked` about the tool `name`, in the call `id`."""

    attempt: str
    asked: Asked
    name: str = ""
    id: str | None = None
    result: ToolResult = ToolResult()
    verdict: Verdict = Verdict(True)
    approved: bool = False
    answers: Answers = {}


Note = AttemptBegan | Stopped | Steered | Answered | ChildNote


def turn_of(attempt_id: str) -> str:
    return attempt_id.rpartition(".")[0]
