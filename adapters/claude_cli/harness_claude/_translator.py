"""One attempt's frames, as our events and its one result. A state machine with no I/O."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Raw, UnsetType

from harness_claude import _wire as wire
from harness_claude._failures import classify
from harness_claude._tools import PLAN_TOOL, SUBAGENT_TOOL, is_native, our_name, tool_started
from harness_claude._usage import UsageCounter
from harness_protocol import AttemptResult, FileChange, HostError, PlanStep, ToolStatus, events
from harness_protocol.transport import decode

# For all the retries of one request, so that a limit is reported within 10 s.
LONGEST_RETRY_WAIT_SECONDS = 8

_QUIET_FRAMES = frozenset(
    {"command_lifecycle", "keep_alive", "tool_progress"}
    | {"system/init", "system/session_state_changed", "system/thinking_tokens"}
    | {f"system/task_{step}" for step in ("started", "progress", "updated", "notification")}
)
_KNOWN_BLOCKS = frozenset({"text", "thinking", "redacted_thinking", "tool_use"})
_EXIT_CODE = re.compile(r"Exit code (\d{1,3})\b")
# The CLI wraps the summary in advice to its model, which names a file of its own.
_SUMMARY = re.compile(
    r"\n\n(?:<system-reminder>.*?</system-reminder>\n)?(?:Summary:\n)?"
    r"(.*)\n\nIf you need specific details",
    re.DOTALL,
)
# What Bedrock and Vertex put around the id under which a model answers.
_CLOUD_AFFIXES = re.compile(r"^arn:.*|^.*anthropic\.|(-v\d+)?(:\d+|@.*)?(\[.*)?$")
# The CLI's advice after a status of 500 or more, which is wrong for a refusal of the content.
_ADVICE = re.compile(r"\.? This is a server-side issue.*", re.DOTALL)
_CUT_SHORT = {
    "max_tokens": "the answer was cut off at the model's output limit",
    "refusal": "the model refused to go on",
}


class Translator:
    """Translates one attempt, which lasts until the CLI has answered its prompt and each steer.

    `result` is set once, and nothing is emitted after that. `tip` is the id of the thread's last
    message, if we know that message to be the model's answer. `messages` are the ids of those that
    the CLI has added to the thread. `stopping` says that we have interrupted the turn.
    """

    def __init__(
        self, emit: Callable[[events.HarnessEvent], None], model: str, denied: Collection[str] = ()
    ) -> None:
        self.result: AttemptResult | None = None
        self.prompts: set[str] = set()
        """The ids of the user messages that are sent and not yet answered."""
        self.changes: dict[str, tuple[FileChange, ...] | UnsetType] = {}
        """What each edit that has passed our hook is to change, by the id of its call."""
        self.tip: str | None = None
        self.messages: list[str] = []
        self.stopping = self.has_subagents = False
        self._emit, self._model, self._denied_names = emit, model, denied
        self._rerouted: str | None = None
        self.usage = UsageCounter()
        self._seen: set[str] = set()
        self._last_event = ""
        self._message_id = ""
        self._open_text: str | None = None
        self._streamed_thought = False
        self._open_tools: dict[str, str] = {}
        self._finished: set[str] = set()
        self._allowed: dict[str, bool] = {}
        self._undecided: set[str] = set()
        self._calls_without_result: set[str] = set()
        self._codes: set[str | None] = set()
        self._retry_wait = 0.0
        self._compaction: Literal["running", "awaiting its summary"] | None = None

    @property
    def has_loose_ends(self) -> bool:
        """Whether some text or call was shown that the CLI has not finished in its thread."""
        return bool(self._open_text or self._calls_without_result)

    def feed(self, kind: str, frame: Raw) -> None:
        """Take one frame. Raises `ProtocolError` if a frame of a known kind is malformed."""
        if self.result is not None or kind in _QUIET_FRAMES:
            return
        if kind not in _HANDLERS:
            self._emit(events.Native(kind, decode(frame, object, what=kind)))
            return
        shape, handle = _HANDLERS[kind]
        decoded = decode(frame, shape, what=f"the frame {kind!r}")
        if not self._is_repeat(decoded):
            (Translator._on_subagent if decoded.parent_tool_use_id else handle)(self, decoded)

    def start_tool(self, id: str, tool: str, input: object, subagent: str | None = None) -> None:
        """Report a native call, unless it is known already."""
        if id in self._open_tools or id in self._finished or self.result is not None:
            return
        name, arguments = our_name(tool), input if isinstance(input, dict) else {}
        self._open_tools[id] = name
        if name in self._denied_names:
            self.decided(id, allowed=False)
        self.has_subagents |= name == our_name(SUBAGENT_TOOL)
        self._emit(tool_started(id, tool, arguments, subagent))

    def decided(self, tool_use_id: str, *, allowed: bool) -> None:
        """Note our answer about a native call."""
        self._allowed[tool_use_id] = allowed

    def undecided(self, tool_use_id: str) -> None:
        del self._allowed[tool_use_id]
        self._undecided.add(tool_use_id)

    def close(self) -> None:
        """End the open calls that cannot have run. The host ends the others as `unknown`."""
        for id in filter(self._is_denied, self._open_tools):
            self._emit(events.ToolFinished(id, "denied"))

    def _is_denied(self, id: str) -> bool:
        # No call runs without our hook's answer, and after an interrupt that is always no.
        return not self._allowed.get(id, not self.stopping)

    def end_unannounced(self) -> None:
        """End a turn that the CLI has finished without sending its result."""
        if self.result is None:
            self._emit(events.Notice("the Claude CLI finished the turn without saying so"))
            self._end()

    def _is_repeat(self, frame: wire.Frame) -> bool:
        if not frame.uuid:
            return False
        if isinstance(frame, wire.StreamEvent):  # Too many to remember them all.
            last, self._last_event = self._last_event, frame.uuid
            return last == frame.uuid
        repeat = frame.uuid in self._seen
        self._seen.add(frame.uuid)
        return repeat

    def _end(self, error: HostError | None = None) -> None:
        self._finish_compaction()
        self.result = AttemptResult(
            status="failed" if error else "completed",
            error=error.info if error else None,
            replay_safe=all(
                map(self._is_denied, (*self._open_tools, *self._finished, *self._allowed))
            ),
            model=self._rerouted,
        )

    def _on_stream_event(self, frame: wire.StreamEvent) -> None:
        event = frame.event
        if event.type == "content_block_delta" and event.delta:
            item_id = f"{self._message_id}:{event.index}"
            if event.delta.text:
                self._open_text = item_id
                self._emit(events.TextDelta(item_id, event.delta.text))
            elif event.delta.thinking:
                self._streamed_thought = True
                self._emit(events.ReasoningDelta(item_id, event.delta.thinking))
        elif event.type == "message_start" and event.message:
            self._finish_compaction()
            self._discard_open_text()
            self._message_id, self._streamed_thought, self.tip = event.message.id, False, None
            self.usage.count(self._message_id, event.message.usage or wire.Tokens())
        elif event.type == "message_delta" and event.usage:
            self.usage.count(self._message_id, event.usage)
            self._emit(self.usage.reading())

    def _discard_open_text(self) -> None:
        if self._open_text is not None:
            self._emit(events.MessageDiscarded(self._open_text))
            self._open_text = None

    def _on_assistant(self, frame: wire.Assistant) -> None:
        message, self.tip = frame.message, None
        if frame.error:
            self._codes |= {frame.error, frame.api_error_type}
        elif frame.local_command_run:
            self._on_compact_refused(frame)
        elif frame.aborted:
            self.messages.append(frame.uuid)
            self._open_text = None
        else:
            self.messages.append(frame.uuid)
            if message.id != self._message_id:  # After a broken stream, the CLI asks for it whole.
                self._discard_open_text()
                self._streamed_thought = False
            self._note_model(message.model)
            for block in wire.blocks(message.content):
                self._on_block(block, frame.uuid)

    def _on_compact_refused(self, frame: wire.Assistant) -> None:
        reason = wire.text_of(frame.message.content)
        if frame.local_command_outcome.get("kind") == "failed":
            self._end(classify(f"compaction failed: {reason}", self._codes, None))
        else:
            self._emit(events.Notice(reason))

    def _note_model(self, model: str) -> None:
        # An alias such as `opus` or `claude-opus-4-8[1m]` is answered under a longer id.
        asked = _CLOUD_AFFIXES.sub("", self._model)
        if asked not in model and model not in ("", "<synthetic>", self._rerouted):
            self._rerouted = model
            self._emit(events.Notice(f"{model} answered in place of {self._model}", "reroute"))

    def _on_block(self, block: wire.Block, uuid: str) -> None:
        if block.type == "tool_use":
            self._calls_without_result.add(block.id)
        if block.type == "text" and block.text:
            self._emit(events.Message(self._open_text or uuid, block.text))
            self._open_text, self.tip = None, uuid
        elif block.type == "thinking" and block.thinking and not self._streamed_thought:
            self._emit(events.ReasoningDelta(uuid, block.thinking))
        elif block.type == "tool_use" and block.name == PLAN_TOOL:
            with suppress(msgspec.ValidationError):  # The CLI tells the model what is wrong.
                todos = msgspec.convert(block.input, wire.Todos).todos
                self._emit(events.PlanUpdated(tuple(PlanStep(t.content, t.status) for t in todos)))
        elif block.type == "tool_use" and is_native(block.name):
            self.start_tool(block.id, block.name, block.input)
        elif block.type not in _KNOWN_BLOCKS:
            self._emit(events.Native(f"assistant/{block.type}", msgspec.to_builtins(block)))

    def _on_subagent(self, frame: wire.Frame) -> None:
        """Show only a subagent's calls. What it says is the result of the call that runs it."""
        if isinstance(frame, wire.User):
            self._on_results(frame)
        elif isinstance(frame, wire.Assistant):
            subagent = frame.agent_id or frame.parent_tool_use_id
            for block in wire.blocks(frame.message.content):
                if block.type == "tool_use" and is_native(block.name):
                    self.start_tool(block.id, block.name, block.input, subagent)

    def _on_user(self, frame: wire.User) -> None:
        self.tip = None
        self.messages.append(frame.uuid)
        if frame.is_synthetic:
            self._finish_compaction(wire.text_of(frame.message.content))
        self._on_results(frame)

    def _on_results(self, frame: wire.User) -> None:
        for call in frame.tool_result_meta:  # A rule or a hook of the user's may overrule our yes.
            is_rejected = call.permission_decision.get("decision") == "reject"
            if is_rejected and not self.stopping and call.id not in self._undecided:
                self.decided(call.id, allowed=False)
        for block in wire.blocks(frame.message.content):
            self._calls_without_result.discard(block.tool_use_id)
            if block.tool_use_id in self._open_tools:
                self._finish_tool(block, frame.tool_use_result)

    def _finish_tool(self, block: wire.Block, details: object) -> None:
        id, output = block.tool_use_id, wire.text_of(block.content)
        name = self._open_tools.pop(id)
        self._finished.add(id)
        status: ToolStatus = "completed"
        if block.is_error and self.stopping:
            # The CLI calls a command that it has just killed "rejected", as if it had never run.
            status, output = "denied" if self._is_denied(id) else "unknown", ""
        elif block.is_error:
            status = "denied" if self._is_denied(id) else "failed"
        exit_code = _exit_code(status, output, details) if name == "exec" else None
        planned = self.changes.pop(id, UNSET)
        changes = planned if status == "completed" else UNSET
        self._emit(events.ToolFinished(id, status, output, exit_code, changes=changes))

    def _on_status(self, frame: wire.Status) -> None:
        if frame.status == "compacting":
            self._start_compaction()
        elif frame.compact_error is not None:
            self._compaction = None
            self._emit(events.Notice(f"the Claude CLI did not compact: {frame.compact_error}"))

    def _on_compact_boundary(self, frame: wire.Frame) -> None:
        self._start_compaction()
        self._compaction, self.tip = "awaiting its summary", None

    def _start_compaction(self) -> None:
        self._finish_compaction()
        if self._compaction is None:
            self._compaction = "running"
            self._emit(events.Compaction("started"))

    def _finish_compaction(self, message: str = "") -> None:
        if self._compaction == "awaiting its summary":
            self._compaction = None
            found = _SUMMARY.search(message)
            self._emit(events.Compaction("finished", found[1] if found else message))

    def _on_retry(self, frame: wire.Retry) -> None:
        self._discard_open_text()
        delay, status = frame.retry_delay_ms / 1000, frame.error_status
        cause = (
            f"the request failed ({status} {frame.error})" if status else "the connection failed"
        )
        error = classify(cause, self._codes | {str(frame.error)}, status, delay)
        self._retry_wait = delay + (self._retry_wait if frame.attempt > 1 else 0)
        if self._retry_wait > LONGEST_RETRY_WAIT_SECONDS or error.kind == "usage_limit":
            self._end(error)
        else:
            count = f"{frame.attempt} of {frame.max_retries}"
            self._emit(events.Notice(f"{cause}; retry {count} in {delay:.1f} s", "retry"))

    def _on_rate_limit(self, frame: wire.RateLimitEvent) -> None:
        self._codes.discard("rejected")
        self._codes.add(frame.rate_limit_info.status)

    def _on_result(self, frame: wire.Result) -> None:
        answered = self.prompts.intersection(frame.user_message_uuids)
        if not answered and (frame.user_message_uuids or frame.origin):
            return
        self.prompts -= answered or set(self.prompts)
        self.usage.settle(frame)
        self._emit(self.usage.reading())
        if frame.is_error:
            said = _ADVICE.sub("", frame.result or "; ".join(frame.errors) or "the turn failed")
            self._end(classify(said, self._codes | {frame.terminal_reason}, frame.api_error_status))
            return
        if frame.stop_reason in _CUT_SHORT:
            self._emit(events.Notice(_CUT_SHORT[frame.stop_reason]))
        if frame.terminal_reason == "hook_stopped":
            self._emit(events.Notice("a hook in the Claude CLI's settings ended the turn"))
        if not self.prompts:
            self._end()


def _exit_code(status: ToolStatus, output: str, details: object) -> int | None:
    if status != "completed":
        return int(stated[1]) if (stated := _EXIT_CODE.match(output)) else None
    # The CLI counts some other codes as success, such as grep's 1, and does not give them.
    return None if isinstance(details, dict) and "returnCodeInterpretation" in details else 0


_HANDLERS: dict[str, tuple[type[wire.Frame], Callable[[Translator, Any], None]]] = {
    "stream_event": (wire.StreamEvent, Translator._on_stream_event),
    "assistant": (wire.Assistant, Translator._on_assistant),
    "user": (wire.User, Translator._on_user),
    "system/status": (wire.Status, Translator._on_status),
    "system/compact_boundary": (wire.Frame, Translator._on_compact_boundary),
    "system/api_retry": (wire.Retry, Translator._on_retry),
    "rate_limit_event": (wire.RateLimitEvent, Translator._on_rate_limit),
    "result": (wire.Result, Translator._on_result),
}
