"""The interface between the host and a harness."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, Protocol

from harness_protocol._contract.context import HarnessContext
from harness_protocol._data.attempt import Access, Attempt, Binding, Route
from harness_protocol._data.content import (
    Answers,
    Approval,
    Entry,
    Question,
    ToolCall,
    ToolResult,
    Verdict,
)
from harness_protocol._data.record import Record
from harness_protocol._data.result import AttemptResult
from harness_protocol.errors import SelectionError
from harness_protocol.events import HarnessEvent


class Contract(Record, frozen=True, kw_only=True):
    """What a harness can do. The host refuses an attempt that needs more.

    With `history="harness"`, the harness keeps a native thread, and is given the entries that the
    thread missed. With `"host"`, it asks for the history when it needs it. `native_tools` says that
    it has tools of its own, and `native_tool_hooks` that it can ask `check_tool` before each call
    of one. `compaction` says whether it can compact, and whether it then reports only the events or
    the summary too. No host tool may take one of the `reserved_names`.

    Each field from `project_instructions` to `credentials` says that the harness honours the field
    of that name in an `Attempt`. For the two budgets, that means reporting usage after each model
    call, and reporting every tool call. `config` says that it passes its settings' `config` on to
    its program, and `branch` that it can go on from an attempt's `branch`.
    """

    loop: Literal["harness", "host"] = "harness"
    history: Literal["harness", "host"] = "host"
    access: tuple[Access, ...] = ("full",)
    host_tools: bool = False
    native_tools: bool = True
    native_tool_hooks: bool = False
    approvals: bool = False
    questions: bool = False
    context_engine: bool = True
    steering: bool = False
    images: bool = False
    output_schema: bool = False
    compaction: Literal["none", "events", "summary"] = "none"
    turns_per_child: int = 1
    reserved_names: tuple[str, ...] = ()
    unsupported: tuple[str, ...] = ()
    project_instructions: bool = False
    os_sandbox: bool = False
    network: bool = False
    writable: bool = False
    env: bool = False
    skills: bool = False
    files: bool = False
    max_tokens: bool = False
    max_tool_calls: bool = False
    credentials: bool = False
    config: bool = False
    branch: bool = False


class Support(Record, frozen=True):
    """A harness's answer to "can you run this route?".

    `missing` says that the program is not installed, and how to get it. The harness still claims
    the route, so that what is on PATH never changes which harness runs a turn.
    """

    supported: bool
    priority: int = 0
    reason: str = ""
    missing: str | None = None


class AuthState(Record, frozen=True):
    """Whether a turn could authenticate.

    `detail` says where the credential comes from, or else how to get one.
    """

    state: Literal["ready", "missing", "unknown"] = "unknown"
    detail: str = ""


class Report(Record, frozen=True, kw_only=True):
    """What a harness learnt by starting its program without running a turn.

    `sandbox_problem` says why a turn with `os_sandbox` would be refused here, and what to do.
    """

    program: str | None = None
    auth: AuthState = AuthState()
    models: tuple[str, ...] = ()
    sandbox_problem: str | None = None


class HostLink(Protocol):
    """The calls that a harness can make to the host during one attempt.

    Calls that are still waiting when the attempt ends are cancelled.
    """

    def emit(self, event: HarnessEvent, /) -> None:
        """Report an event. Never blocks. The host reports the calls of its own tools itself."""

    async def bind(self, binding: Binding, /) -> None:
        """Store the link to a native thread. Call it before sending the prompt."""

    async def history(self) -> Sequence[Entry]:
        """The conversation before this turn, repaired and within budget.

        A harness that owns its history calls this only to rebuild a thread that is gone.
        """

    async def call_tool(self, call: ToolCall, /) -> ToolResult:
        """Run a host tool. Its failure is a result, not an exception."""

    async def check_tool(self, call: ToolCall, /) -> Verdict:
        """Ask whether a native tool may run, by its name in `NATIVE_TOOLS` where one fits."""

    async def approve(self, approval: Approval, /) -> bool:
        """Ask a person for consent."""

    async def ask(self, questions: Sequence[Question], /) -> Answers:
        """Ask a person. Every question's id is a key; an unanswered one has an empty list."""


class Harness(ABC):
    """The base class of a runtime, which runs the attempts that the host prepares.

    A subclass needs only `id`, `supports` and `run`.
    """

    id: str
    label: str = ""
    aliases: tuple[str, ...] = ()
    contract: Contract = Contract()
    version: str | None = None
    placement: Literal["in-process", "child process"] = "in-process"

    @abstractmethod
    def supports(self, route: Route, *, pinned: bool) -> Support:
        """Say whether this harness can run the route. Starts no process."""

    @abstractmethod
    async def run(self, attempt: Attempt, host: HostLink) -> AttemptResult:
        """Run one attempt to its end. May be called for many sessions at once.

        An interrupt arrives as cancellation: stop the native work under a shield, within a few
        seconds. A raised `HostError` fails the attempt, which then counts as unsafe to replay
        unless the error's `info.never_began` is true.
        """

    async def open(self, context: HarnessContext) -> None:  # noqa: B027
        """Prepare for use. Called once, before any other coroutine. Starts no process."""

    async def aclose(self) -> None:  # noqa: B027
        """Stop every process, within a few seconds."""

    async def negotiate(self) -> None:  # noqa: B027
        """Set `contract`, if only the running program knows it. Called before each attempt."""

    async def inspect(self, route: Route | None) -> Report:
        """Start and greet the program as a turn on `route` would, and set `version`."""
        return Report()

    def binds_again(self, binding: Binding) -> bool:
        """Whether the thread is loaded, so that its next attempt will soon `bind` it unchanged.

        The host then stores the binding ahead, which spares the turn a commit. If it is killed
        before `bind`, the thread is on record as having a message that it was never sent. So return
        True only if you would notice that, and rebuild the thread. This may come before `open`.
        """
        return False

    async def steer(self, attempt_id: str, text: str) -> bool:
        """Add a user message to a running attempt. False if it will not be seen there."""
        return False

    async def compact(self, attempt: Attempt, host: HostLink) -> AttemptResult:
        """Like `run`, but shorten the history and emit `Compaction`. The prompt is empty."""
        raise SelectionError(f"runtime {self.id} cannot compact; reset the session instead")

    async def reset(self, session: str, binding: Binding | None) -> None:  # noqa: B027
        """Forget whatever is held for a session that was reset or deleted.

        Raise if it cannot be erased. The host then calls again, so this must be safe to repeat.
        """
