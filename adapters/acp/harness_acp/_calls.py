"""The tool calls of one turn, as events. A state machine with no I/O."""

from collections.abc import Callable, Sequence

from harness_acp._call import Call
from harness_acp._wire import CallBegun, CallFields
from harness_protocol import events

_ENDED = ("completed", "failed")


class Calls:
    """Starts each call once its input is known, and ends it at most once.

    The host reports its own tools. So a call that looks like one of them is held back, and is
    dropped only if the host did serve such a call: no native call can hide behind the name.
    """

    def __init__(
        self,
        emit: Callable[[events.HarnessEvent], None],
        host_tools: Sequence[str],
        on_ran: Callable[[Call], None],
    ) -> None:
        self._emit, self._host_tools, self._on_ran = emit, host_tools, on_ran
        self._by_id: dict[str, Call] = {}
        self._all: list[Call] = []
        self._served: list[str] = []
        self._unexplained = False

    @property
    def may_have_acted(self) -> bool:
        return self._unexplained or any(call.started and not call.denied for call in self._all)

    def is_new(self, news: CallFields) -> bool:
        known = self._by_id.get(news.tool_call_id)
        if known is None:
            return isinstance(news, CallBegun) or news.title is not None
        return known.finished and isinstance(news, CallBegun) and news != known.first

    def update(self, news: CallFields) -> None:
        call = self._add(news) if self.is_new(news) else self._by_id.get(news.tool_call_id)
        if call is None or (call.denied and news.status == "completed"):
            self._unexplained = True
        elif not call.finished:
            call.merge(news)
            self._advance(call)

    def asked(self, fields: CallFields) -> Call:
        """The call that the agent asks permission for. It may not have announced it."""
        call = self._by_id.get(fields.tool_call_id)
        if call is None or call.finished:
            call = self._add(fields)
        call.merge(fields)
        call.asked = True
        if not call.named_host_tool(self._host_tools):
            self._start(call)
        return call

    def deny(self, call: Call, reason: str) -> None:
        if not call.finished:
            self._start(call)
            call.finished = call.denied = True
            self._emit(events.ToolFinished(call.id, "denied", reason))

    def served(self, tool: str) -> None:
        """Hear that the host was called over MCP."""
        self._served.append(tool)

    def tick(self) -> None:
        """Start the calls that have shown no input for two ticks: some agents never show any."""
        for call in self._all:
            if call.fields.raw_input is None and not (call.finished or self._looks_ours(call)):
                if call.overdue:
                    self._start(call)
                call.overdue = True

    def end(self) -> None:
        """Start whatever is still held back. The host ends it as `unknown`."""
        for call in self._all:
            if not (call.finished or self._was_ours(call)):
                self._start(call)

    def _add(self, fields: CallFields) -> Call:
        id = fields.tool_call_id
        call = Call(f"{id}#{len(self._all)}" if id in self._by_id else id, fields)
        self._by_id[id] = call
        self._all.append(call)
        return call

    def _advance(self, call: Call) -> None:
        if call.fields.status in _ENDED:
            call.finished = True
            if not self._was_ours(call):
                self._start(call)
                self._emit(call.end_event())
                self._on_ran(call)
            return
        working = call.fields.status == "in_progress"
        shows_work = working and (call.output or call.fields.raw_input is not None)
        if (call.has_input or shows_work) and not self._looks_ours(call):
            self._start(call)
        if call.started and working:
            self._stream_output(call)

    def _start(self, call: Call) -> None:
        if not call.started:
            call.started = True
            self._emit(call.start_event())

    def _stream_output(self, call: Call) -> None:
        """Each update repeats the whole output."""
        output = call.output
        if output != call.shown:
            self._emit(events.ToolOutput(call.id, output.removeprefix(call.shown)))
            call.shown = output

    def _looks_ours(self, call: Call) -> bool:
        return not call.started and bool(call.likely_host_tools(self._host_tools))

    def _was_ours(self, call: Call) -> bool:
        tools = [] if call.started else call.likely_host_tools(self._served)
        if tools:
            self._served.remove(max(tools, key=len))
        return bool(tools)
